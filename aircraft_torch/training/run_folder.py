"""The folder that a training run writes, and the Lightning parts that write it."""

import json
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from aircraft_torch.errors import InputError
from aircraft_torch.formats.files import replacing, write_text
from aircraft_torch.reports.table import Table, plain

CONFIG, CHECKPOINT, LOG = "config.yaml", "last.ckpt", "log.csv"
PREDICTIONS, METRICS, REPORT = "predictions.csv", "metrics.json", "report.html"


def claim_folder(out: Path | None, overwrite: bool) -> Path:
    """A folder for a new run: `out` if it is new or empty, or the next free one under `runs`."""
    if out is None:
        return _new_numbered_folder()
    if out.exists() and any(out.iterdir()) and not overwrite:
        raise InputError(
            f"{out} is not empty: pass --resume to continue its run, --overwrite to replace it, or another --out"
        )
    out.mkdir(parents=True, exist_ok=True)
    return out


def _new_numbered_folder() -> Path:
    """Making the folder is the claim, so two runs that start at once get different ones."""
    number = 1
    while True:
        try:
            Path(f"runs/{number}").mkdir(parents=True)
        except FileExistsError:
            number += 1
        else:
            return Path(f"runs/{number}")


def clear_run(out: Path, *, keep_progress: bool) -> None:
    """Remove an earlier run's results, so that they cannot pass for this one's. Other files stay."""
    for name in (METRICS, PREDICTIONS, REPORT, *(() if keep_progress else (CHECKPOINT, LOG))):
        (out / name).unlink(missing_ok=True)


def write_json(path: Path, data: Any) -> None:
    """Write plain data for people and programs to read."""
    write_text(path, json.dumps(plain(data), indent=2) + "\n")


class WholeCheckpoints(TorchCheckpointIO):
    """A checkpoint replaces the one before it only once it is whole."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Write beside `path`, and rename."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)


class EpochLog(Callback):
    """Keeps one row for each epoch, in a CSV file and in the checkpoint, so that a resumed run's log has no gap."""

    def __init__(self, path: Path) -> None:
        self.path, self._validated = path, -1
        self.rows: list[dict[str, float]] = []

    def table(self) -> Table:
        """The log so far."""
        columns = dict.fromkeys(["epoch", *(name for row in self.rows for name in row)])
        return Table("Training", {name: [row.get(name) for row in self.rows] for name in columns})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Note the epoch."""
        self._validated = trainer.current_epoch

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Add the epoch's row. Lightning keeps an earlier validation's figures, which are not this epoch's."""
        fresh = self._validated == trainer.current_epoch
        logged = {
            name: v.item() for name, v in trainer.callback_metrics.items() if fresh or not name.startswith("val_")
        }
        self.rows.append({"epoch": trainer.current_epoch + 1, **logged})
        if trainer.is_global_zero:
            self.table().to_csv(self.path)

    def state_dict(self) -> dict[str, Any]:
        """For the checkpoint."""
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """From the checkpoint."""
        self.rows = list(state_dict["rows"])
