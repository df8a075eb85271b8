"""Whole files, read within a limit and written so that a reader never sees half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from aircraft_torch.errors import InputError, LimitError

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 4 << 30
MAX_SMALL_FILE_BYTES = 64 << 20  # files about one image, and class lists


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """A UTF-8 file, without its byte-order mark."""
    check_size(path, limit)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}): save it as UTF-8") from None


def check_size(path: Path, limit: int) -> None:
    """Refuse a file that is too large, before any of it is read."""
    size = path.stat().st_size
    if size > limit:
        raise LimitError(f"{path} holds {size:,} bytes, past the limit of {limit:,}")


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """A folder's visible files with one of some suffixes in any letter case, in order of their stems."""
    found = (path for path in folder.iterdir() if path.suffix.lower() in suffixes and not path.name.startswith("."))
    return sorted(found, key=lambda path: (path.stem, path.suffix))


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears at `path` only once it is whole and on disk. One writer at a time."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text as `replacing` does, making the folder if need be."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as file:
        file.write(text.encode(errors="replace"))


def as_spreadsheet_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
