"""The package as a whole: its imports and its wheel."""

import ast
import graphlib
import os
import shutil
import zipfile

import aircraft_torch
from aircraft_torch.datasets.demo import draw_demo_dataset
from tests.conftest import REPOSITORY, run_python
from tests.training.test_run import tiny

FOLDERS = ["errors", "utils", "rendering", "detection", "datasets", "classification", "training", "cli", "__main__"]


def imports():
    """Each module's imports of other modules of the package, also those inside functions and for type checking."""
    paths = {*(REPOSITORY / "aircraft_torch").rglob("*.py")}
    modules = {".".join(p.relative_to(REPOSITORY).with_suffix("").parts): p for p in paths if p.stem != "__init__"}
    graph = {}
    for module, path in modules.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = {
            name for node in nodes for alias in node.names for name in (node.module, f"{node.module}.{alias.name}")
        }
        graph[module] = names & modules.keys()
    return graph


def test_folders_import_only_from_those_before_them():
    def height(module):
        return FOLDERS.index(module.split(".")[1])

    assert [(a, b) for a, imported in imports().items() for b in imported if height(b) > height(a)] == []


def test_there_is_no_import_cycle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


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
