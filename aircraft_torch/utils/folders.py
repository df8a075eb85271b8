"""List and read the files of a folder, which may hold one for each of a million images."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, overload

from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import MAX_FILE_BYTES, PathLike, is_gzip, read_bytes, read_first_bytes, split_name

_SMALL_FILE_BYTES = 1 << 16


@dataclass(frozen=True)
class FileList(Sequence[Path]):
    """Files by their paths from a folder, with forward slashes.

    Making a `Path` takes about as long as reading a small file. So work on all files uses the strings, and
    a `Path` is made only for a file that is asked for.
    """

    folder: Path
    names: list[str]

    @classmethod
    def of_file(cls, file: Path) -> "FileList":
        """A list of one."""
        return cls(file.parent, [file.name])

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, index: int) -> Path: ...

    @overload
    def __getitem__(self, index: slice) -> "FileList": ...

    def __getitem__(self, index: int | slice) -> "Path | FileList":
        if isinstance(index, slice):
            return self.with_names(self.names[index])
        return self.folder / self.names[index]

    def with_names(self, names: Iterable[str]) -> "FileList":
        """Other files in the same folder."""
        return FileList(self.folder, list(names))

    def paths(self) -> list[str]:
        """What `Path.as_posix` gives for each file."""
        prefix = prefix_of(self.folder)
        return [prefix + name for name in self.names]

    def stems(self) -> list[str]:
        """The names without their suffixes."""
        return [_without_suffixes(name) for name in self.names]

    def contents(self, limit: int = MAX_FILE_BYTES) -> Iterator[bytes]:
        """What `read_bytes` gives for each file."""
        small = min(_SMALL_FILE_BYTES, limit)
        for path in self.paths():
            try:
                start = read_first_bytes(path, small)
            except FileNotFoundError:
                raise InputError(f"{path} is a link that leads nowhere, or has just been removed") from None
            yield start if len(start) < small and not is_gzip(path) else read_bytes(Path(path), limit)


def prefix_of(folder: Path) -> str:
    """What comes before a file's name in its path.

    >>> prefix_of(Path("a/b")), prefix_of(Path())
    ('a/b/', '')
    """
    return (folder / "name").as_posix().removesuffix("name")


def _without_suffixes(name: str) -> str:
    folders, slash, own = name.rpartition("/")
    return folders + slash + split_name(own)[0]


def files_in(folder: Path, suffixes: tuple[str, ...], skip: PathLike | None = None) -> FileList:
    """The files with one of some suffixes in any letter case, at any depth, in order of folder and stem.

    Hidden files and folders, `__MACOSX` and the subfolder `skip` are skipped.
    """
    return FileList(folder, _walk(folder, suffixes, set() if skip is None else {Path(skip).resolve()}))


def _walk(folder: Path, suffixes: tuple[str, ...], excluded: set[Path]) -> list[str]:
    """Links to folders are followed. `excluded` holds the folders above, so that a link cannot loop."""
    excluded = excluded | {folder.resolve()}
    listing = list_folder(folder)
    names = [name for name in listing.files if name.lower().endswith(suffixes) and name[0] != "."]
    for subfolder in listing.subfolders:
        if subfolder[0] != "." and subfolder != "__MACOSX" and (folder / subfolder).resolve() not in excluded:
            names += [f"{subfolder}/{name}" for name in _walk(folder / subfolder, suffixes, excluded)]
    return names


class Listing(NamedTuple):
    """The names in a folder."""

    files: list[str]  # in order of stem
    subfolders: list[str]  # in order of name


_listings: ContextVar[dict[Path, Listing]] = ContextVar("listings")


@contextmanager
def listing_folders_once() -> Iterator[None]:
    """Inside this block, `list_folder` remembers its results. Recognising a layout looks into a folder many times."""
    token = _listings.set({})
    try:
        yield
    finally:
        _listings.reset(token)


def list_folder(folder: Path) -> Listing:
    """A link to a folder counts as a folder. The caller must not change the lists."""
    known = _listings.get({})
    if folder not in known:
        listing = Listing([], [])
        with os.scandir(folder) as entries:
            for entry in entries:
                (listing.subfolders if entry.is_dir() else listing.files).append(entry.name)
        listing.subfolders.sort()
        listing.files.sort()  # files with one stem keep this order
        listing.files.sort(key=lambda name: split_name(name)[0])
        known[folder] = listing
    return known[folder]


def name_in(folder: Path, file: Path) -> str:
    """A file's path from a folder above it, with forward slashes. If both are the same file, its name."""
    return "/".join(file.parts[len(folder.parts) :]) or file.name
