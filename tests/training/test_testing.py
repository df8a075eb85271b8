"""`aircraft-torch test`, and the accuracy by pixel count of a run."""

import json
import shutil

import pytest
import torch

from aircraft_torch import Predictor, evaluate_triplet_file
from aircraft_torch.cli.main import main
from aircraft_torch.datasets.hierarchy import LEVELS
from aircraft_torch.training import data
from aircraft_torch.training.evaluation import ImageClassifier
from aircraft_torch.training.run import train
from tests.released.write import FOLDER
from tests.training.test_run import tiny


@pytest.fixture(scope="module")
def checkpoint(demo, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main(tiny(demo, "--out", out, "--pixels", 1024, 16)) == 0
    return out / "last.ckpt"


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("arch", ["test_vit", "test_convnext"])
def test_a_checkpoint_gives_what_its_run_printed(arch, frozen, demo, tmp_path, cli):
    options = "--data.resize=[36,54] --data.crop=[32,48] --optimizer=AdamW --optimizer.lr=1e-3 --trainer.max_steps=3"
    printed = cli(
        *tiny(demo, "--out", tmp_path, f"--model.arch={arch}", f"--model.freeze_backbone={frozen}", *options.split())
    )
    assert cli("test", tmp_path / "last.ckpt", "--root", demo) == printed
    scores = Predictor(tmp_path / "last.ckpt").evaluate(demo).scores
    assert torch.allclose(scores, evaluate_triplet_file(tmp_path / "predictions.csv", demo).scores.float(), atol=1e-5)


def test_json_and_the_page(checkpoint, demo, tmp_path, cli):
    metrics = json.loads(checkpoint.with_name("metrics.json").read_text())
    line = ["test", checkpoint, "--root", demo, "--json"]
    assert json.loads(cli(*line)) == {key: metrics[key] for key in (*LEVELS, "split", "synthetic")}
    printed = json.loads(cli(*line, "--pixels", 1024, 16, "--report", tmp_path / "report.html"))
    assert printed["by_pixels"] == metrics["by_pixels"]
    assert [row["pixels"] for row in printed["by_pixels"]] == [1024, 16]
    assert all(row.keys() >= {*LEVELS} for row in printed["by_pixels"])
    assert "Accuracy by pixel count" in (tmp_path / "report.html").read_text("utf-8")


def test_a_run_with_pixels_scores_the_full_size_images_once(demo, tmp_path, monkeypatch):
    batch_sizes = []
    forward = ImageClassifier.forward

    def counting_forward(self, images):
        batch_sizes.append(len(images))
        return forward(self, images)

    monkeypatch.setattr(ImageClassifier, "forward", counting_forward)
    _, *arguments = tiny(demo, "--out", tmp_path, "--pixels", 1024, 16)
    report = train(arguments)
    assert sum(batch_sizes) == 2 * len(report.scores)  # once for each area
    assert report.by_pixels.table()[-1]["variant"] == pytest.approx(report.mean_class_accuracy)
    again = Predictor(tmp_path / "last.ckpt").evaluate(demo, "test", [1024, 16])
    assert repr(report.by_pixels) == repr(again.by_pixels)


def test_the_demo_shows_the_pixel_curve_and_needs_no_root(demo, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(data, "user_cache", lambda: tmp_path)
    shutil.copytree(demo, tmp_path / "demo-1")
    printed = cli(*tiny("null", "--out", tmp_path / "out", "--trainer.max_steps=1"))
    assert "by box area in pixels" in printed
    assert "Accuracy by pixel count" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert printed.startswith(cli("test", tmp_path / "out" / "last.ckpt").partition("\n\n")[0])
    assert "by box area" not in cli("train", "--out", tmp_path / "out", "--resume", "--pixels")


def test_a_split_that_was_trained_on_is_named(checkpoint, demo, capsys):
    assert main(["test", str(checkpoint), "--root", str(demo), "--split", "val"]) == 0
    printed = capsys.readouterr()
    assert "on the synthetic val split" in printed.out
    assert "trained on the trainval split, so val is not a held-out split" in printed.err


def test_other_classes_are_refused(checkpoint, own_demo, cli):
    variants = (own_demo / "variants.txt").read_text().splitlines()
    (own_demo / "variants.txt").write_text("\n".join(reversed(variants)) + "\n")
    assert "other variant classes" in cli("test", checkpoint, "--root", own_demo, fails=True)


def test_refusals(checkpoint, demo, tmp_path, cli):
    (tmp_path / "mine.html").write_text("mine")
    line = ["test", checkpoint, "--root", demo]
    assert "is not a report" in cli(*line, "--report", tmp_path / "mine.html", fails=True)
    assert "positive" in cli(*line, "--pixels", 0, fails=True)
    assert "not a whole checkpoint" in cli("test", tmp_path / "mine.html", "--root", demo, fails=True)

    stored = torch.load(checkpoint, weights_only=True)
    stored["aircraft_torch"]["synthetic"] = False
    torch.save(stored, tmp_path / "real.ckpt")
    assert "pass --root" in cli("test", tmp_path / "real.ckpt", fails=True)


def test_a_run_and_its_checkpoint_both_mention_box_crops(demo, tmp_path, cli):
    printed = cli(*tiny(demo, "--out", tmp_path, "--data.crop_to_box=true", "--trainer.max_steps=1"))
    assert "cropped to the aircraft's box" in printed
    assert cli("test", tmp_path / "last.ckpt", "--root", demo) == printed


def test_a_folder_is_not_a_checkpoint(checkpoint, cli):
    assert f"such as {checkpoint}" in cli("test", checkpoint.parent, fails=True)


def test_a_checkpoint_without_its_training_split_warns_on_val(demo):
    with pytest.warns(UserWarning, match="val may not be a held-out split"):
        Predictor(FOLDER / "run" / "last.ckpt").evaluate(demo, "val")
