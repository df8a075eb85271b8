"""One baseline run from the command line: configure, train, test once, and write the results."""

import logging
import os
import signal
import sys
import warnings
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from aircraft_torch.classification.evaluate import evaluate_triplet_file
from aircraft_torch.classification.report import SYNTHETIC_NOTE, ClassificationReport
from aircraft_torch.classification.triplet_files import write_triplets
from aircraft_torch.errors import InputError
from aircraft_torch.rendering.page import versions
from aircraft_torch.training import run_folder
from aircraft_torch.training.classifier import AircraftClassifier
from aircraft_torch.training.data import AircraftDataModule
from aircraft_torch.utils.files import write_text

_TRAINER_DEFAULTS = {
    "max_epochs": 12,
    "devices": 1,
    "logger": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
    "use_distributed_sampler": False,
}
_MAY_CHANGE = {"root", "cache", "download", "weights", "compile", "compile_mode"}
_NOISE = (
    ".*does not have many workers",
    "Total length of `list` across ranks is zero",
    ".*isinstance.treespec, LeafSpec",
    ".*Checkpoint directory .* is not empty",
)


def train(args: Sequence[str] = ()) -> ClassificationReport | None:
    """Do what `aircraft-torch train ARGS` does, and return the test split's report (None if no test ran here)."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    with warnings.catch_warnings(), _settings_faults(), ExitStack() as cleanup:
        for message in (*_NOISE, "LightningCLI's args parameter"):
            warnings.filterwarnings("ignore", message)
        cli = _Baseline(
            cleanup,
            AircraftClassifier,
            AircraftDataModule,
            save_config_callback=None,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"prog": "aircraft-torch train", "exit_on_error": False},
            args=_with_saved_config(list(args)),
            run=False,
            load_from_checkpoint_support=False,
            auto_configure_optimizers=False,
        )
        try:
            with redirect_stdout(sys.stderr):  # progress bars
                return cli.run_baseline()
        except SIGTERMException:  # Lightning would exit with status 0, though the run is not finished
            raise SystemExit(128 + signal.SIGTERM) from None


@contextmanager
def _settings_faults(*kinds: type[Exception]) -> Iterator[None]:
    faults: tuple[type[Exception], ...] = (ArgumentError, MisconfigurationException, *kinds)
    try:
        yield
    except faults as error:
        raise InputError(" ".join(str(error).split())) from error


def _with_saved_config(args: list[str]) -> list[str]:
    """A resumed run starts from its own settings, whatever the command leaves out."""
    words = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--out=") else [arg])]
    if "--resume" not in words:
        return args
    if "--out" not in words[:-1] or "--overwrite" in words:
        raise InputError("--resume needs the --out of the run to continue, and no --overwrite")
    folders = [value for option, value in pairwise(words) if option == "--out"]
    config = Path(folders[-1]) / run_folder.CONFIG  # as with every setting, the last one counts
    return ["--config", str(config), *args] if config.is_file() else args


class _Baseline(LightningCLI):
    def __init__(self, cleanup: ExitStack, *args: Any, **kwargs: Any) -> None:
        self._cleanup = cleanup  # holds the folder's lock until the run ends
        super().__init__(*args, **kwargs)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--out", type=str | None, help="The folder for the results; by default a new one under runs."
        )
        parser.add_argument("--resume", action="store_true", help="Continue the run in --out from its last checkpoint.")
        parser.add_argument("--overwrite", action="store_true", help="Replace the run in --out.")
        parser.link_arguments("seed_everything", "data.seed")

    def before_instantiate_classes(self) -> None:
        config = self.config
        if 0 in (config.trainer.max_epochs, config.trainer.max_steps, config.trainer.limit_train_batches):
            raise InputError("a run needs at least one training step")
        if config.trainer.precision is None:
            config.trainer.precision = mixed_precision(config.trainer.accelerator)
        if config.trainer.devices == 1 and "LOCAL_WORLD_SIZE" in os.environ:  # torchrun has started the processes
            config.trainer.devices = int(os.environ["LOCAL_WORLD_SIZE"])
        # Only rank 0 writes. The others learn the folder from it when Lightning sets up the checkpoints.
        self.out = Path(config.out or "runs")
        if _is_first_process():
            resumable = config.resume and (self.out / run_folder.CONFIG).is_file()
            claim = run_folder.claim_folder(self.out if config.out else None, config.overwrite or resumable)
            self.out = self._cleanup.enter_context(claim)
            if resumable:
                self._check_same_run()

    def _check_same_run(self) -> None:
        """The checkpoint decides the optimiser and has seen the data, so other settings would be misreported."""
        saved = yaml.safe_load((self.out / run_folder.CONFIG).read_text("utf-8"))
        now = yaml.safe_load(self._dump())
        if not isinstance(saved, dict) or not saved.keys() >= {"seed_everything", "model", "data"}:
            raise InputError(f"{self.out / run_folder.CONFIG} is not the whole configuration of a run to resume")
        changed = [] if saved["seed_everything"] == now["seed_everything"] else ["seed_everything"]
        for group in ("model", "data"):
            changed += [
                f"{group}.{key}" for key in now[group].keys() - _MAY_CHANGE if saved[group].get(key) != now[group][key]
            ]
        if changed:
            raise InputError(f"a resumed run cannot change {', '.join(sorted(changed))}: start a new run for that")

    @_settings_faults(ValueError)
    def _set_seed(self) -> None:
        super()._set_seed()

    @_settings_faults(ValueError)
    def instantiate_classes(self) -> None:
        # The inherited method calls the parser by a name that jsonargparse 5 lacks.
        self.config_init = self.parser.instantiate(self.config)
        self.model = self.config_init.model
        self.datamodule = self.config_init.data
        self.config.data.train_split = self.datamodule.train_split  # the results name the split that was used
        self.trainer = self.instantiate_trainer()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = vars(self.config_init.trainer)
        self.log = run_folder.EpochLog(self.out / run_folder.LOG)
        start = LambdaCallback(on_train_start=lambda *_: self._start_folder())
        callbacks = [start, self.log, *_listed(given.get("callbacks"))]
        if given.get("enable_progress_bar") is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(_TidyProgressBar(refresh_rate=10))
        if given.get("enable_checkpointing") is not False:
            name = Path(run_folder.CHECKPOINT).stem
            callbacks.append(_LastEpoch(self.out, name, save_on_train_epoch_end=True, enable_version_counter=False))
        plugins = [*_listed(given.get("plugins")), run_folder.WholeCheckpoints()]
        return self._instantiate_trainer(
            {**given, "callbacks": callbacks, "plugins": plugins, "default_root_dir": self.out}, []
        )

    def run_baseline(self) -> ClassificationReport | None:
        trainer, model, data, out = self.trainer, self.model, self.datamodule, self.out
        checkpoint = (
            out / run_folder.CHECKPOINT if self.config.resume and (out / run_folder.CHECKPOINT).is_file() else None
        )
        if _is_first_process():
            data.prepare_data()  # before the other ranks start
            print(SYNTHETIC_NOTE if data.annotations().synthetic else f"Training on {data.root}.", f"Writing to {out}.")
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        trainer.test(model, datamodule=data, verbose=False)
        return self._write_results() if trainer.is_global_zero and len(model.test_indices) else None

    def _start_folder(self) -> None:
        """An earlier run is given up only now, when the model and the data have loaded."""
        if self.trainer.is_global_zero:
            run_folder.clear_run(self.out, keep_progress=self.config.resume)
            note = f"# {SYNTHETIC_NOTE}\n" if self.datamodule.annotations().synthetic else ""
            write_text(self.out / run_folder.CONFIG, note + self._dump())

    def _dump(self) -> str:
        """The settings as YAML, without what belongs to one invocation, so that they can start another run."""
        settings = self.config.clone()
        settings.update(False, "resume").update(False, "overwrite").update(None, "out")
        return str(self.parser.dump(settings, skip_unset=False))

    def _write_results(self) -> ClassificationReport:
        """The score is read back from the file, so the two cannot disagree. `metrics.json` comes last."""
        out, config, model, annotations = self.out, self.config, self.model, self.datamodule.annotations()
        if not model.test_scores.isfinite().all():
            raise InputError("the trained network gives scores that are not finite: lower the learning rate")
        split = list(annotations.labels("variant", "test"))
        names = [split[index] for index in model.test_indices.tolist()]
        write_triplets(out / run_folder.PREDICTIONS, names, annotations.classes("variant"), model.test_scores)
        report, used = (
            evaluate_triplet_file(out / run_folder.PREDICTIONS, annotations.folder),
            versions("lightning", "timm"),
        )

        settings = {f"{group}.{key}": v for group in ("model", "data") for key, v in vars(config[group]).items()}
        settings |= {
            "epochs": len(self.log.rows),
            "precision": config.trainer.precision,
            "devices": self.trainer.world_size,
        }
        settings |= {name: used[name] for name in ("lightning", "timm")}
        report.save_html(out / run_folder.REPORT, settings, self.log.table())

        if len(names) < len(split):
            print(f"Only {len(names):,} of {len(split):,} test images were run, so there is no {run_folder.METRICS}.")
            return report
        accuracy = {row["level"]: row["accuracy"] for row in report.levels()}
        about = {"split": "test", "seed": config.seed_everything, "synthetic": annotations.synthetic, "versions": used}
        run_folder.write_json(out / run_folder.METRICS, accuracy | about)
        return report


class _TidyProgressBar(TQDMProgressBar):
    def on_exception(self, *_: Any) -> None:
        for bar in (self._test_progress_bar, self._val_progress_bar, self._train_progress_bar):
            if bar is not None:
                bar.close()  # so that the error is the last line


class _LastEpoch(ModelCheckpoint):
    """A class of its own, so that a user's `ModelCheckpoint` can run beside it."""


def _is_first_process() -> bool:
    """Known from the launcher's environment, before there is a trainer to ask."""
    # When Lightning is the launcher, the first process of every node starts with a DDP rank of 0.
    return getattr(rank_zero_only, "rank", 0) == 0 and ("RANK" in os.environ or os.environ.get("NODE_RANK", "0") == "0")


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def mixed_precision(accelerator: Any) -> Literal["bf16-mixed", "16-mixed", "32-true"]:
    """bfloat16 on GPUs and CPUs that have it in hardware, float16 on older GPUs, and otherwise full precision."""
    if accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available():
        return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    return (
        "bf16-mixed"
        if accelerator in ("auto", "cpu") and torch.cpu.get_capabilities().get("avx512_bf16")
        else "32-true"
    )
