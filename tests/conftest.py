import os
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import HealthCheck, settings

from aircraft_torch.cli.main import main
from aircraft_torch.datasets.demo import draw_demo_dataset
from tests.stand_in import build_stand_in

REPOSITORY = Path(__file__).parent.parent

matplotlib.use("agg")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_user_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(scope="session")
def real_data():
    """Public annotations and results that are not ours to ship; see docs/architecture.md."""
    folder = os.environ.get("AIRCRAFT_TORCH_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("AIRCRAFT_TORCH_TEST_DATA does not name a folder")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def stand_in(real_data, tmp_path_factory):
    """The real annotation files, with plain photographs."""
    return build_stand_in(real_data / "fgvc-aircraft-2013b" / "data", tmp_path_factory.mktemp("stand_in"))


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A drawn set of 24 images a split. Tests must not change it."""
    return draw_demo_dataset(tmp_path_factory.mktemp("demo"), per_variant=2)


@pytest.fixture
def own_demo(demo, tmp_path):
    """The `data` folder of a copy that a test may change."""
    return shutil.copytree(demo, tmp_path / "root") / "fgvc-aircraft-2013b" / "data"


@pytest.fixture
def cli(capsys):
    """Runs `aircraft-torch` in this process: standard output, or with `fails=True` the one line of the error."""

    def run(*args, fails=False):
        status = main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        assert not fails or err.splitlines()[-1].startswith(f"aircraft-torch {args[0]}: ")
        return err.splitlines()[-1] if fails else out

    return run


def run_python(*args, timeout=300, **options):
    """Runs another interpreter, which must succeed, and returns its standard output."""
    options.setdefault("cwd", REPOSITORY)
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
