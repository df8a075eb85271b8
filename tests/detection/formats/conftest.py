import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.detection.formats import samples
from tests.detection.formats.expectations import PREDICTIONS, TRUTHS


@pytest.fixture
def run(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(samples.write_all(tmp_path))

    def run(truth="truth.json", predictions="found.json", more="", fails=False):
        line = f"--truth {truth} {TRUTHS.get(truth, '')} "
        line += f"--predictions {predictions} {PREDICTIONS.get(predictions, '')} {more}"
        output = cli("map", *line.split(), "--json", fails=fails)
        return output if fails else json.loads(output)

    return run


@pytest.fixture
def maps(run):
    """Each object fills the top row of its box."""

    def write(convert=Image.fromarray, size=(100, 200), suffix="png"):
        Path("maps").mkdir()
        for name in "ac":
            values = np.zeros(size, np.uint8)
            for value, (_, x, y, right, _) in enumerate(samples.TRUTH[name], 1):
                values[y, x : int(right)] = value
            convert(values).save(f"maps/{name}.{suffix}")

    return write
