"""The package as a whole: its imports and its wheel."""

import ast
import os
import shutil
import zipfile

import aircraft_torch
from aircraft_torch.datasets.demo import draw_demo_dataset
from tests.conftest import REPOSITORY, run_python
from tests.training.test_run import tiny

LAYERS = [
    {"errors"},
    {"functional"},
    {"formats"},
    {"reports"},
    {"datasets", "metrics"},
    {"evaluation"},
    {"training"},
    {"cli"},
    {"__main__"},
]


def test_imports_point_one_way():
    height = {name: level for level, names in enumerate(LAYERS) for name in names}
    package, upward = REPOSITORY / "aircraft_torch", []
    for path in {*package.rglob("*.py")} - {package / "__init__.py"}:
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("aircraft_torch."):
                other = node.module.split(".")[1]
                upward += [(path.name, other)] if other != own and height[other] >= height[own] else []
    assert upward == []


def test_every_public_name_imports_and_is_documented():
    assert all(getattr(aircraft_torch, name).__doc__ for name in aircraft_torch.__all__)


def test_the_core_works_without_the_extras(demo):
    code = f"""
import sys, torch, torchmetrics  # which imports matplotlib if it is installed
sys.modules.update(dict.fromkeys(["lightning", "timm", "matplotlib.figure", "jsonargparse"]))
from aircraft_torch import FGVCAircraft, MeanClassAccuracy, PixelLevelMAP
from aircraft_torch.cli.main import main
image, target = FGVCAircraft({str(demo)!r}, target_keys="all")[0]
print(MeanClassAccuracy(12)(target["labels"], target["labels"]).item())
print(PixelLevelMAP()([target | dict(scores=torch.ones(1))], [target])["map"].item())
sys.stderr = sys.stdout
main(["train"]), main(["predict", "a", "b"]), main(["score", "a", "--root", "b", "--report", "c.html"])
"""
    accuracy, mean_ap, *errors = run_python("-c", code).splitlines()
    assert (accuracy, mean_ap) == ("1.0", "1.0")
    assert [error.rpartition("run ")[2] for error in errors] == ['pip install ".[train]"'] * 2 + [
        'pip install ".[plot]"'
    ]


def test_the_wheel_trains_and_scores_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "data", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(REPOSITORY, tmp_path / "source", ignore=ignored)
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {"aircraft_torch/py.typed", "aircraft_torch/datasets/annotations.sha256"} <= {*wheel.namelist()}
    away = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert run_python("-c", "import aircraft_torch; print(aircraft_torch.__file__)", **away).startswith(
        str(tmp_path / "site")
    )
    root = draw_demo_dataset(tmp_path / "data", 1)
    trained = run_python("-m", "aircraft_torch", *tiny(root, "--out", "out"), **away)
    assert trained.startswith(
        run_python("-m", "aircraft_torch", "score", "out/predictions.csv", "--root", root, **away)
    )
