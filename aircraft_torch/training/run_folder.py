"""The folder that a training run writes, and the Lightning parts that write it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from aircraft_torch.errors import InputError
from aircraft_torch.rendering.table import Table
from aircraft_torch.training.checkpoint import read_checkpoint
from aircraft_torch.utils.files import replacing

CONFIG = "config.yaml"
CHECKPOINT = "last.ckpt"
LOG = "log.csv"
PREDICTIONS = "predictions.csv"
METRICS = "metrics.json"
REPORT = "report.html"
LOCK = ".aircraft-torch-run.lock"


@contextmanager
def claim_folder(out: Path | None, overwrite: bool) -> Iterator[Path]:
    """Hold a folder for one run: `out` if it is new or empty, or the next free one under `runs`.

    The operating system releases the lock when the process ends, so a killed run does not block the next.
    """
    folder = _new_numbered_folder() if out is None else out
    folder.mkdir(parents=True, exist_ok=True)
    if not overwrite and not (folder / LOCK).exists():
        _check_empty(folder)  # a folder of other files is refused before it gains a lock file
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another run is writing to {folder}: wait for it to end, or pass another --out") from None
    with lock:
        if not overwrite:
            _check_empty(folder)
        yield folder


def _check_empty(folder: Path) -> None:
    if any(path.name != LOCK for path in folder.iterdir()):
        raise InputError(
            f"{folder} is not empty: pass --resume to continue its run, --overwrite to replace it, or another --out"
        )


def _new_numbered_folder() -> Path:
    """`mkdir` fails if the folder exists, so two runs that start at once get different folders."""
    folder = Path("runs/1")
    while True:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder
        folder = folder.with_name(str(int(folder.name) + 1))


def clear_run(out: Path, *, keep_progress: bool) -> None:
    """Remove an earlier run's results, so that they cannot be mistaken for this run's. Other files stay."""
    for name in (METRICS, PREDICTIONS, REPORT, *(() if keep_progress else (CHECKPOINT, LOG))):
        (out / name).unlink(missing_ok=True)


class AtomicCheckpointIO(TorchCheckpointIO):
    """A checkpoint replaces the one before it only once it is whole, and is checked when it is read."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Write beside `path`, and rename."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """Read the checkpoint of `--resume` onto the CPU, as Lightning does."""
        return read_checkpoint(path)


class EpochLog(Callback):
    """Keeps one row for each epoch, in a CSV file and in the checkpoint, so that a resumed run's log has no gap."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last_validated_epoch = -1
        self.rows: list[dict[str, float]] = []

    def table(self) -> Table:
        """The log so far."""
        columns = dict.fromkeys(["epoch", *(name for row in self.rows for name in row)])
        return Table("Training", {name: [row.get(name) for row in self.rows] for name in columns})

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Remember which epoch was validated."""
        self._last_validated_epoch = trainer.current_epoch

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Add the epoch's row. Lightning keeps an earlier validation's figures, which are not this epoch's."""
        logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
        if self._last_validated_epoch != trainer.current_epoch:
            logged = {name: value for name, value in logged.items() if not name.startswith("val_")}
        self.rows.append({"epoch": trainer.current_epoch + 1, **logged})
        if trainer.is_global_zero:
            self.table().to_csv(self.path)

    def state_dict(self) -> dict[str, Any]:
        """The rows, to be saved in the checkpoint."""
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the rows from the checkpoint."""
        self.rows = list(state_dict["rows"])
