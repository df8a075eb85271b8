"""Read a training checkpoint, and refuse one that is damaged."""

import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch

from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike

CHECKPOINT_KEY = "aircraft_torch"
CHECKPOINT_FORMAT = 2  # format 1 is the same without `img_size`

# What `zipfile` and `torch.load` raise depends on which bytes are wrong.
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, OSError, RuntimeError, ValueError)


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """A checkpoint of `aircraft-torch train`, with its tensors on the CPU."""
    with Path(path).open("rb") as file:
        try:
            _check_crc(file)
            file.seek(0)
            checkpoint: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
            is_newer = checkpoint[CHECKPOINT_KEY]["format"] > CHECKPOINT_FORMAT
        except (*_READ_ERRORS, LookupError, TypeError) as error:
            raise InputError(
                f"{path} is not a whole checkpoint of aircraft-torch train: "
                "it is damaged, truncated, or another kind of file"
            ) from error
    if is_newer:
        raise InputError(f"{path} was written by a newer aircraft_torch: upgrade to read it")
    return checkpoint


def check_weights_file(path: PathLike) -> None:
    """Raise if a file that another library will load is a damaged zip archive. Other formats have no checksums."""
    if zipfile.is_zipfile(path):
        try:
            _check_crc(path)
        except _READ_ERRORS as error:
            raise InputError(f"{path} is damaged: {error}") from error


def _check_crc(file: PathLike | BinaryIO) -> None:
    """`torch.save` writes a zip archive with a CRC for each tensor, which `torch.load` does not check."""
    with zipfile.ZipFile(file) as archive:
        damaged = archive.testzip()
    if damaged is not None:
        raise zipfile.BadZipFile(f"the CRC of {damaged} does not match")
