"""Files of (image, label, score) triplets, the official form of FGVC-Aircraft results."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike, as_spreadsheet_text, write_text
from aircraft_torch.utils.text_table import TextTable, vocabulary

_SPELLINGS = {
    "image": "images imageid imagename imagepath img id file filename path",
    "label": "labels class classname category variant family manufacturer",
    "score": "scores confidence conf probability prob logit",
}


class Triplets(NamedTuple):
    """Three columns, and the line of each row."""

    images: Sequence[str]
    labels: Sequence[str]
    scores: NDArray[np.float64]
    lines: Sequence[int]


def read_triplets(path: PathLike) -> Triplets:
    """Read a CSV, TSV or space-separated file. Without a header, the order is image, label, score."""
    table = TextTable(Path(path), 3, vocabulary(_SPELLINGS))
    if not table.rows:
        raise InputError(f"{path} holds no triplets")
    columns = table.columns(table.header or list(_SPELLINGS), phrase="label")
    return Triplets(columns.cells["image"], columns.cells["label"], columns.numbers("score")[0], columns.lines)


def write_triplets(path: PathLike, images: Sequence[str], labels: Sequence[str], scores: Tensor) -> None:
    """Write `[images, labels]` float32 scores as CSV, with the nine digits that keep their order and their ties."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    labels = [as_spreadsheet_text(label) for label in labels]
    writer.writerow(_SPELLINGS)
    for image, row in zip(images, scores.tolist(), strict=True):
        writer.writerows((image, label, f"{score:.9g}") for label, score in zip(labels, row, strict=True))
    write_text(path, text.getvalue())
