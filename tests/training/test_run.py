import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch
import yaml
from PIL import ExifTags, Image

from aircraft_torch import FGVCAircraft, InputError, Predictor, evaluate_triplet_file
from aircraft_torch.cli.main import main
from aircraft_torch.training.classifier import AircraftClassifier
from aircraft_torch.training.network import create_network
from aircraft_torch.training.run import _is_first_process
from aircraft_torch.training.run_folder import claim_folder
from tests.conftest import REPOSITORY, run_python


def tiny(root, *more):
    settings = "--model.arch test_resnet --model.lr 0.02 --data.batch_size 5 --data.resize 36 --data.crop 32"
    return [
        "train",
        *settings.split(),
        "--trainer.max_epochs=3",
        "--trainer.accelerator=cpu",
        f"--data.root={root}",
        *map(str, more),
    ]


@pytest.fixture(scope="module")
def run(demo, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    assert main(tiny(demo, "--out", out)) == 0
    return out


def test_the_files_and_what_is_printed_agree_and_the_seed_repeats_them(run, demo, tmp_path, cli):
    printed = cli("train", "--config", run / "config.yaml", "--out", tmp_path)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {
        "config.yaml",
        "last.ckpt",
        "log.csv",
        "predictions.csv",
        "metrics.json",
        "report.html",
    }
    assert (tmp_path / "predictions.csv").read_text() == (run / "predictions.csv").read_text()
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["split"], metrics["seed"], metrics["synthetic"], "torch" in metrics["versions"]) == (
        "test",
        0,
        True,
        True,
    )
    for level in ("variant", "family", "manufacturer"):
        scored = json.loads(cli("score", tmp_path / "predictions.csv", "--root", demo, "--level", level, "--json"))
        assert scored["mean_class_accuracy"] == metrics[level]
    assert printed.startswith(cli("score", tmp_path / "predictions.csv", "--root", demo))
    assert "Synthetic data" in printed


def test_predict_repeats_the_runs_preprocessing(run, demo, tmp_path, cli):
    checkpoint = shutil.copy(run / "last.ckpt", tmp_path)
    report = evaluate_triplet_file(run / "predictions.csv", demo)
    paths = [report.annotations.image_path(name) for name in report.images]
    assert torch.allclose(Predictor(checkpoint).probabilities(paths), report.scores.float(), atol=1e-5)
    first, _ = json.loads(cli("predict", checkpoint, *paths[:2], "--json", "--top", 6))
    assert next(iter(first["variant"])) == report.classes[report.predicted[0]]
    assert sum(first["family"].values()) == pytest.approx(1, abs=1e-5)
    assert "synthetic" in cli("predict", checkpoint, paths[0])
    assert "not a whole checkpoint" in cli("predict", paths[0], paths[0], fails=True)
    assert "cannot be read as an image" in cli("predict", checkpoint, checkpoint, fails=True)

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.open(paths[0]).rotate(180).save(tmp_path / "turned.png", exif=exif)
    Image.open(paths[0]).save(tmp_path / "upright.png")
    assert torch.allclose(*Predictor(checkpoint).probabilities([tmp_path / "turned.png", tmp_path / "upright.png"]))


def test_the_checkpoint_loads_in_lightning(run):
    model = AircraftClassifier.load_from_checkpoint(run / "last.ckpt", map_location="cpu", weights_only=True).eval()
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(model(images), Predictor(run / "last.ckpt").network(images))


def test_an_existing_out_is_never_overwritten_unasked(run, demo, tmp_path, cli):
    out = shutil.copytree(run, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in out.glob("[!.]*")}
    assert "--resume" in cli(*tiny(demo, "--out", out), fails=True)
    assert "do not fill" in cli(*tiny(demo, "--out", out, "--overwrite", "--data.batch_size=999"), fails=True)
    assert "timm could not make" in cli(*tiny(demo, "--out", out, "--overwrite", "--model.arch=resnot"), fails=True)
    assert {path: path.read_bytes() for path in out.glob("[!.]*")} == before
    cli(*tiny(demo, "--out", out, "--overwrite", "--seed_everything=1"))
    assert [path.name for path, content in before.items() if path.read_bytes() == content] == ["notes.txt"]


@pytest.mark.parametrize("option", [[], ["--overwrite"], ["--resume"]])
def test_a_folder_takes_one_run_at_a_time(option, demo, tmp_path, cli):
    with claim_folder(tmp_path, overwrite=False):  # a run that has not written anything yet
        assert "another run is writing" in cli(*tiny(demo, "--out", tmp_path, *option), fails=True)
    assert not list(tmp_path.glob("[!.]*"))


class ClaimDuringTest(lightning.Callback):
    def on_test_end(self, trainer, _):
        with claim_folder(Path(trainer.default_root_dir), overwrite=True):
            pass


def test_a_run_holds_its_folder_to_the_end_and_releases_it_after_an_error(demo, tmp_path, cli):
    line = tiny(demo, "--out", tmp_path, f"--trainer.callbacks+={__name__}.ClaimDuringTest")
    assert "another run is writing" in cli(*line, fails=True)
    assert (tmp_path / "last.ckpt").is_file()
    cli(*tiny(demo, "--out", tmp_path, "--overwrite"))


class FailDuringTraining(lightning.Callback):
    def on_train_batch_end(self, *_):
        raise InputError("stopped")


def test_an_error_gets_a_line_of_its_own_after_the_progress_bar(demo, tmp_path, cli):
    line = tiny(demo, "--out", tmp_path, f"--trainer.callbacks+={__name__}.FailDuringTraining")
    assert cli(*line, fails=True) == "aircraft-torch train: stopped"


def test_print_config_lists_the_settings(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--model.lr=0.5", "--print_config"])
    settings = yaml.safe_load(capsys.readouterr().out)
    assert settings["model"]["lr"] == 0.5
    assert settings["trainer"]["max_epochs"] == 12


def test_only_the_first_node_claims_the_folder(monkeypatch):
    assert _is_first_process()
    monkeypatch.setenv("NODE_RANK", "1")
    assert not _is_first_process()


def test_a_folder_of_other_files_is_left_as_it_is(demo, tmp_path, cli):
    (tmp_path / "config.yaml").write_text("model: {lr: 0.5}")
    assert "not empty" in cli(*tiny(demo, "--out", tmp_path), fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]
    assert "not the whole configuration" in cli(*tiny(demo, "--out", tmp_path, "--resume"), fails=True)


def test_resume_takes_the_settings_of_the_last_out(run, tmp_path, cli):
    out = shutil.copytree(run, tmp_path / "out")
    cli("train", "--out", tmp_path / "other", "--out", out, "--resume")
    assert (out / "predictions.csv").read_text() == (run / "predictions.csv").read_text()


class Terminate(lightning.Callback):
    def on_train_batch_end(self, *_):
        signal.raise_signal(signal.SIGTERM)


def test_a_terminated_run_does_not_report_success(demo, tmp_path):
    line = tiny(demo, "--out", tmp_path, f"--trainer.callbacks+={__name__}.Terminate")
    ended = subprocess.run([sys.executable, "-m", "aircraft_torch", *line], cwd=REPOSITORY, capture_output=True)
    assert ended.returncode == 128 + signal.SIGTERM, ended.stderr


def zero_a_tensor(path):
    """Damage that `torch.load` does not notice."""
    with zipfile.ZipFile(path) as archive:
        tensors = [member for member in archive.infolist() if "/data/" in member.filename]
        values = archive.read(max(tensors, key=lambda member: member.file_size))
    path.write_bytes(path.read_bytes().replace(values, bytes(len(values))))
    torch.load(path, weights_only=True)


DAMAGE = {
    "zeroed": zero_a_tensor,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "of another program": lambda path: torch.save({"state_dict": {}}, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused_wherever_it_is_read(damage, run, demo, tmp_path, cli):
    out = shutil.copytree(run, tmp_path / "out")
    DAMAGE[damage](out / "last.ckpt")
    with pytest.raises(InputError, match="not a whole checkpoint"):
        Predictor(out / "last.ckpt")
    assert "not a whole checkpoint" in cli("predict", out / "last.ckpt", next(demo.rglob("*.jpg")), fails=True)
    assert "not a whole checkpoint" in cli("train", "--out", out, "--resume", fails=True)
    assert (out / "metrics.json").is_file()


def test_damaged_pretrained_weights_are_refused(tmp_path):
    torch.save(create_network("test_resnet", 1000).state_dict(), tmp_path / "weights.pth")
    zero_a_tensor(tmp_path / "weights.pth")
    with pytest.raises(InputError, match="is damaged"):
        create_network("test_resnet", 12, weights=str(tmp_path / "weights.pth"))


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "meta", "hpu", *([] if torch.cuda.is_available() else ["cuda"])])
def test_predict_on_a_device_that_cannot_be_used(name, run, demo, cli):
    line = cli("predict", run / "last.ckpt", next(demo.rglob("*.jpg")), "--device", name, fails=True)
    assert f"the device '{name}' cannot be used" in line


def test_a_model_with_a_fixed_input_size_takes_the_crop(demo, tmp_path, cli):
    torch.save(create_network("test_vit", 1000).state_dict(), tmp_path / "160x160.pth")
    out = tmp_path / "out"
    settings = ["--model.arch=test_vit", "--data.resize=[36,54]", "--data.crop=[32,48]"]
    cli(*tiny(demo, "--out", out, "--model.weights", tmp_path / "160x160.pth", *settings))
    cli("train", "--out", out, "--resume", "--trainer.max_epochs=4")
    report = evaluate_triplet_file(out / "predictions.csv", demo)
    paths = [report.annotations.image_path(name) for name in report.images]
    assert torch.allclose(Predictor(out / "last.ckpt").probabilities(paths), report.scores.float(), atol=1e-5)
    model = AircraftClassifier.load_from_checkpoint(out / "last.ckpt", map_location="cpu", weights_only=True)
    assert model(torch.rand(2, 3, 32, 48)).shape == (2, 12)


def test_a_checkpoint_of_a_newer_format_is_refused(run, tmp_path, cli):
    out = shutil.copytree(run, tmp_path / "out")
    stored = torch.load(out / "last.ckpt", weights_only=True)
    stored["aircraft_torch"]["format"] += 1
    torch.save(stored, out / "last.ckpt")
    assert "newer aircraft_torch" in cli("train", "--out", out, "--resume", fails=True)


def test_a_validation_split_is_left_out_of_training(demo, tmp_path, cli):
    cli(*tiny(demo, "--out", tmp_path, "--data.val_split=val"))
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["data"]["train_split"] == "train"
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == 3 * (24 // 5)


class DieWhileSaving(lightning.Callback):
    def on_train_epoch_start(self, trainer, _):
        if trainer.current_epoch == 1 and os.environ.get("DIE"):
            torch.save = lambda _, file: (file.write(b"half"), file.flush(), os.kill(os.getpid(), signal.SIGKILL))


def test_a_killed_run_resumes_to_the_same_result(run, demo, tmp_path, cli):
    line = tiny(demo, "--out", tmp_path, f"--trainer.callbacks+={__name__}.DieWhileSaving")
    killed = subprocess.run(
        [sys.executable, "-m", "aircraft_torch", *line],
        env=os.environ | {"DIE": "1"},
        cwd=REPOSITORY,
        capture_output=True,
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["epoch"] == 0
    assert not (tmp_path / "metrics.json").exists()
    cli("train", "--out", tmp_path, "--resume")
    for name in ("predictions.csv", "log.csv"):
        assert (tmp_path / name).read_text() == (run / name).read_text()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--data.train_split=trainval --data.val_split=val", "trainval and val overlap"),
        ("--data.train_split=train --data.val_split=test", "test split is scored once"),
        ("--data.train_split=test", "test split is scored once"),
        ("--data.crop=40", "must fit"),
        ("--model.lr=1e30", "finite"),
        ("--model.weights=nowhere.pt", "does not exist"),
        ("--model.arch=inception_v3", "inception_v3 cannot take a crop of 32×32: set data.crop to its own size of 299"),
        ("--trainer.devices=0", "devices"),
        ("--model.colour=red", "colour"),
        ("--model.lr=-1", "negative"),
        ("--model.compile_mode=fast", "compile_mode"),
        ("--trainer.accelerator=gpuu", "accelerator"),
        ("--trainer.max_epochs=0", "at least one"),
        ("--trainer.max_epochs=-1", "needs a length"),
        ("--seed_everything=-1", "bounds"),
        (f"--model.weights={__file__}", "timm could not"),
    ],
)
def test_refusals(more, message, demo, tmp_path, cli):
    assert message in cli(*tiny(demo, "--out", tmp_path, *more.split()), fails=True)
    assert not (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize("option", ["--trainer.limit_test_batches=0.2", "--trainer.fast_dev_run=true"])
def test_images_that_a_trial_run_skips_are_unclassified(option, demo, tmp_path, cli):
    assert "24 images, 19 unclassified" in cli(*tiny(demo, "--out", tmp_path, option))
    assert not (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize("change", ["--model.lr=0.001", "--data.train_split=train", "--seed_everything=7"])
def test_a_resumed_run_cannot_change_what_it_is(change, run, tmp_path, cli):
    out = shutil.copytree(run, tmp_path / "out")
    assert f"cannot change {change[2:].partition('=')[0]}" in cli("train", "--out", out, "--resume", change, fails=True)
    cli("train", "--out", out, "--resume", "--trainer.max_epochs=4")
    assert len((out / "log.csv").read_text().splitlines()) == 1 + 4


def test_clipping_and_occasional_validation(demo, tmp_path, cli):
    more = "--trainer.precision=bf16-mixed --trainer.gradient_clip_val=1 --trainer.check_val_every_n_epoch=2"
    cli(*tiny(demo, "--out", tmp_path, "--data.train_split=train", "--data.val_split=val", *more.split()))
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [bool(row["val_variant"]) for row in rows] == [False, True, False]


def test_an_overflow_in_the_first_float16_step_leaves_the_momentum_sound():
    model = AircraftClassifier(lr=0.1, weight_decay=0, warmup=0)
    scaler = torch.amp.GradScaler("cpu")
    model.weight = torch.nn.Parameter(torch.ones(1000))
    model.trainer = SimpleNamespace(estimated_stepping_batches=10, gradient_clip_val=None)
    (optimizer,), _ = model.configure_optimizers()
    for slope in (torch.inf, 0.25):
        optimizer.zero_grad()
        scaler.scale((model.weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model.weight.tolist() == pytest.approx([0.975] * 1000)


def test_lists_that_overlap_are_refused(own_demo, tmp_path, cli):
    with (own_demo / "images_variant_trainval.txt").open("a") as file:
        file.write((own_demo / "images_variant_test.txt").read_text().splitlines()[0])
    assert "trainval and test overlap" in cli(*tiny(own_demo, "--out", tmp_path / "out"), fails=True)


def test_weights_from_a_local_file(tmp_path):
    source = create_network("resnet10t", 1000)
    torch.save(source.state_dict(), tmp_path / "weights.pth")
    network = create_network("resnet10t", 12, weights=str(tmp_path / "weights.pth"))
    assert (torch.equal(network.conv1[0].weight, source.conv1[0].weight), network.fc.out_features) == (True, 12)


@pytest.mark.parametrize("launcher", ["lightning", "torchrun"])
def test_two_ranks_score_as_one_process_does(launcher, demo, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    start, more = (torchrun, []) if launcher == "torchrun" else ([], ["--trainer.devices=2"])
    printed = run_python(
        *start,
        "-m",
        "aircraft_torch",
        *tiny(demo, "--data.train_split=train", "--data.val_split=val", *more),
        cwd=tmp_path,
    )
    (out,) = (tmp_path / "runs").iterdir()
    assert printed.count("Mean variant accuracy") == 1
    assert torch.load(out / "last.ckpt", weights_only=True)["global_step"] == 3 * (24 // 10)

    predictor = Predictor(out / "last.ckpt")
    report = evaluate_triplet_file(out / "predictions.csv", demo)
    val = FGVCAircraft(demo, "val")
    test_scores, val_scores = (
        predictor.probabilities([val.annotations.image_path(n) for n in names]) for names in (report.images, val.names)
    )
    assert torch.allclose(test_scores, report.scores.float(), atol=1e-5)
    header, *_, last = (line.split(",") for line in (out / "log.csv").read_text().splitlines())
    assert float(last[header.index("val_variant")]) == pytest.approx(
        (val_scores.argmax(1) == torch.tensor(val.targets)).double().mean()
    )


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_the_real_configs_run(name, demo, tmp_path, cli):
    config = REPOSITORY / "configs" / f"{name}.yaml"
    small = "--model.pretrained=false --model.compile=false --data.resize=40 --data.crop=32"
    small += " --data.batch_size=8 --model.lr=1e-4 --trainer.max_steps=2"
    cli("train", "--config", config, "--data.root", demo, "--out", tmp_path, *small.split())
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["model"]["arch"].startswith(name)
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["global_step"] == 2
