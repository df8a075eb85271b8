"""Whole files, read within a limit and written so that a reader never sees half of one."""

import codecs
import gzip
import io
import os
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from aircraft_torch.errors import InputError, LimitError

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 4 << 30
MAX_SMALL_FILE_BYTES = 64 << 20  # files about one image, and class lists
MAX_UNPACKED_BYTES = 1 << 30  # of a gzip file, whose size is not known until it has been unpacked
GZIP = ".gz"

_READ_BINARY = os.O_RDONLY | getattr(os, "O_BINARY", 0)  # Windows has a text mode
_UNREADABLE = {
    **dict.fromkeys((".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz", ".7z"), "is compressed: unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".parquet"), "is a table in a binary format: save it as CSV"),
    **dict.fromkeys((".pkl", ".pt", ".pth", ".npy", ".npz"), "holds Python objects: save them as JSON or CSV"),
}


def is_gzip(path: PathLike) -> bool:
    """Whether a file's name says that it is compressed with gzip."""
    return str(path).lower().endswith(GZIP)


def without_gzip(path: Path) -> Path:
    """The path that a file has once it is unpacked. Its suffix and stem say what the file holds."""
    return path.with_suffix("") if is_gzip(path) else path


def split_name(name: str) -> tuple[str, str]:
    """The stem and the suffix that a file's name has once it is unpacked. The suffix is in lower case.

    >>> split_name("a.b.TXT.gz")
    ('a.b', '.txt')
    """
    stem, _, suffix = name.rpartition(".")
    if not stem or not suffix:
        return name, ""
    suffix = f".{suffix.lower()}"
    return split_name(stem) if suffix == GZIP and not stem.lower().endswith(GZIP) else (stem, suffix)


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """A file's content, unpacked if its name ends in `.gz`."""
    if not is_gzip(path):
        with io.FileIO(str(path)) as file:  # setting up a buffer would take longer than reading a small file
            _check_length(path, os.fstat(file.fileno()).st_size, limit)
            return file.readall()
    check_size(path, limit)
    limit = min(limit, MAX_UNPACKED_BYTES)
    content = io.BytesIO()
    with _open_gzip(path) as stream:
        while block := stream.read(1 << 20):
            content.write(block)
            if content.tell() > limit:
                raise LimitError(f"{path} unpacks to more than the limit of {limit:,} bytes")
    return content.getvalue()


def read_first_bytes(path: str, count: int) -> bytes:
    """Up to `count` bytes as they are stored. For a few kilobytes, this takes half the time of a file object."""
    descriptor = os.open(path, _READ_BINARY)
    try:
        content = b""
        while len(content) < count and (block := os.read(descriptor, count - len(content))):
            content += block
        return content
    finally:
        os.close(descriptor)


def read_start(path: Path) -> bytes:
    """The first 4 kB of `read_bytes`, without a byte-order mark and leading white space."""
    with _open_gzip(path) if is_gzip(path) else path.open("rb") as stream:
        return stream.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()


@contextmanager
def _open_gzip(path: Path) -> Iterator[gzip.GzipFile]:
    try:
        with gzip.open(path) as stream:
            yield stream
    except EOFError:
        raise InputError(f"{path} is cut short: copy or download it again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is not a valid gzip file: {error}") from None


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    """A UTF-8 file, without its byte-order mark and with accents in their composed form. Lines end in a line feed."""
    if problem := _UNREADABLE.get(split_name(path.name)[1]):
        raise InputError(f"{path} {problem}")
    try:
        return decode_text(read_bytes(path, limit))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}): save it as UTF-8") from None


def decode_text(content: bytes) -> str:
    """`read_text` for a file that has been read."""
    text = content.removeprefix(codecs.BOM_UTF8).decode()
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def check_size(path: Path, limit: int) -> None:
    """Refuse a file that is too large, before any of it is read."""
    _check_length(path, path.stat().st_size, limit)


def _check_length(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(f"{path} holds {size:,} bytes, past the limit of {limit:,}")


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
    """Write UTF-8 text as `replacing` does, making the folder if needed."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as file:
        file.write(text.encode(errors="replace"))


def as_spreadsheet_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
