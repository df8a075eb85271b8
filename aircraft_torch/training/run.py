"""One baseline run from the command line: configure, train, test once, and write the results."""

import json
import logging
import os
import signal
import sys
import warnings
from argparse import ArgumentError
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import lightning
from jsonargparse import Namespace
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from aircraft_torch.classification.evaluate import evaluate_triplet_file
from aircraft_torch.classification.report import SYNTHETIC_NOTE, ClassificationReport
from aircraft_torch.classification.triplet_files import write_triplets
from aircraft_torch.errors import InputError
from aircraft_torch.rendering.page import versions
from aircraft_torch.rendering.table import plain
from aircraft_torch.training import run_folder
from aircraft_torch.training.evaluation import evaluate_network
from aircraft_torch.training.settings import (
    as_input_errors,
    as_yaml,
    check_same_run,
    create_model,
    create_parser,
    parse_settings,
    training_settings,
)
from aircraft_torch.utils.files import write_text

_DEMO_PIXELS = [16, 64, 256, 1024, 4096]
_HARMLESS_WARNINGS = (
    ".*does not have many workers",
    "Total length of `list` across ranks is zero",
    ".*isinstance.treespec, LeafSpec",
    ".*Checkpoint directory .* is not empty",
    "Found .* module.s. in eval mode",  # a frozen backbone
)


def train(args: Sequence[str] = ()) -> ClassificationReport | None:
    """Do what `aircraft-torch train ARGS` does, and return the test split's report (None if no test ran here)."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    with warnings.catch_warnings(), as_input_errors(ArgumentError, MisconfigurationException):
        warnings.filterwarnings("ignore", "|".join(_HARMLESS_WARNINGS))
        parser = create_parser()
        config = parse_settings(parser, list(args))
        out = Path(config.out or "runs")
        resumable = config.resume and (out / run_folder.CONFIG).is_file()
        claim = run_folder.claim_folder(out if config.out else None, config.overwrite or resumable)
        # Only DDP rank 0 writes. The others learn the folder from it when Lightning sets up the checkpoints.
        with claim if _is_first_process() else nullcontext(out) as out, redirect_stdout(sys.stderr):
            if resumable and _is_first_process():
                check_same_run(parser, out / run_folder.CONFIG, config)
            try:
                return _Run(parser, config, out).train_and_test()
            except SIGTERMException:  # Lightning would exit with status 0, though the run is not finished
                raise SystemExit(128 + signal.SIGTERM) from None


class _Run:
    """The model, the data and the trainer that the settings describe, and the folder that they write to."""

    def __init__(self, parser: LightningArgumentParser, config: Namespace, out: Path) -> None:
        self.config = config
        self.out = out
        self.log = run_folder.EpochLog(out / run_folder.LOG)
        with as_input_errors(ValueError):
            parts = parser.instantiate(config)
            self.model = create_model(parts)
            self.trainer = self._create_trainer(vars(parts.trainer).copy())
        self.data = parts.data
        self.pixels = _DEMO_PIXELS if config.pixels is None and self.data.is_demo else config.pixels
        config.data.train_split = self.data.train_split  # the results name the split that was used
        self.config_text = as_yaml(parser, config)
        self.settings = training_settings(parser, config)

    def _create_trainer(self, options: dict[str, Any]) -> lightning.Trainer:
        start = LambdaCallback(on_train_start=lambda *_: self._start_folder())
        callbacks = [start, self.log, *_as_list(options["callbacks"])]
        if options["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(_ClosingProgressBar(refresh_rate=10))
        if options["enable_checkpointing"] is not False:
            name = Path(run_folder.CHECKPOINT).stem
            callbacks.append(_LastEpoch(self.out, name, save_on_train_epoch_end=True, enable_version_counter=False))
        plugins = [*_as_list(options["plugins"]), run_folder.AtomicCheckpointIO()]
        options.update(callbacks=callbacks, plugins=plugins, default_root_dir=self.out)
        return lightning.Trainer(**options)

    def train_and_test(self) -> ClassificationReport | None:
        checkpoint = self.out / run_folder.CHECKPOINT
        resume_from = checkpoint if self.config.resume and checkpoint.is_file() else None
        if _is_first_process():
            self.data.prepare_data()  # before the other DDP ranks start
            if self.pixels:
                self.data.annotations().boxes()  # a missing file must fail now, and not after training
            about_data = SYNTHETIC_NOTE if self.data.annotations().synthetic else f"Training on {self.data.root}."
            print(f"{about_data} Writing to {self.out}.")
        self.trainer.fit(self.model, datamodule=self.data, ckpt_path=resume_from, weights_only=True)
        if not self.config.test:
            self.trainer.print(f"The test split was not scored. Each epoch's figures are in {self.log.path}.")
            return None
        self.trainer.test(self.model, datamodule=self.data, verbose=False)
        return self._write_results() if self.trainer.is_global_zero and len(self.model.test_indices) else None

    def _start_folder(self) -> None:
        """Remove an earlier run's files only now, when the model and the data have loaded without an error."""
        if self.trainer.is_global_zero:
            run_folder.clear_run(self.out, keep_progress=self.config.resume)
            note = f"# {SYNTHETIC_NOTE}\n" if self.data.annotations().synthetic else ""
            write_text(self.out / run_folder.CONFIG, note + self.config_text)

    def _write_results(self) -> ClassificationReport:
        """The score is computed from `predictions.csv`, so the two cannot disagree. `metrics.json` comes last."""
        if not self.model.test_scores.isfinite().all():
            raise InputError("the trained network gives scores that are not finite: lower the learning rate")
        annotations = self.data.annotations()
        level = self.data.level
        split = list(annotations.labels(level, "test"))
        names = [split[index] for index in self.model.test_indices.tolist()]
        write_triplets(self.out / run_folder.PREDICTIONS, names, annotations.classes(level), self.model.test_scores)
        report = evaluate_triplet_file(self.out / run_folder.PREDICTIONS, annotations.folder, level=level)
        report.crop_to_box = self.data.crop_to_box
        is_whole = len(names) == len(split)
        if self.pixels and is_whole:
            network = self.model.network.float()
            device = self.trainer.strategy.root_device
            scores = self.model.test_scores
            reduced = evaluate_network(network, self.model.about, self.data.root, "test", self.pixels, device, scores)
            report.by_pixels = reduced.by_pixels

        used = versions("lightning", "timm")
        settings = dict(self.settings)
        settings["epochs"] = len(self.log.rows)
        settings["precision"] = self.config.trainer.precision
        settings["devices"] = self.trainer.world_size
        settings |= {name: used[name] for name in ("lightning", "timm")}
        report.save_html(self.out / run_folder.REPORT, settings, self.log.table())

        if not is_whole:
            print(f"Only {len(names):,} of {len(split):,} test images were run, so there is no {run_folder.METRICS}.")
            return report
        metrics = report.summary()
        metrics.update(split="test", seed=self.config.seed_everything, synthetic=annotations.synthetic, versions=used)
        write_text(self.out / run_folder.METRICS, json.dumps(plain(metrics), indent=2) + "\n")
        return report


class _ClosingProgressBar(TQDMProgressBar):
    """Closes its bars when a run fails, so that the error message is the last line."""

    def on_exception(self, *_: Any) -> None:
        for name in ("test_progress_bar", "val_progress_bar", "train_progress_bar"):
            with suppress(TypeError):  # Lightning raises this for a bar that has not started
                getattr(self, name).close()


class _LastEpoch(ModelCheckpoint):
    """A class of its own, so that a user's `ModelCheckpoint` can run beside it. Checkpoints store this name."""


def _is_first_process() -> bool:
    """Whether this is DDP rank 0. It is read from the launcher's environment, since there is no trainer yet."""
    # When Lightning is the launcher, the first process of every node starts with a DDP rank of 0.
    return getattr(rank_zero_only, "rank", 0) == 0 and ("RANK" in os.environ or os.environ.get("NODE_RANK", "0") == "0")


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
