"""Match names as people type them to the real ones."""

import difflib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from aircraft_torch.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".jp2", ".mpo", ".ppm", ".pgm")

_AMBIGUOUS = -1
_NUMBER = re.compile(r"([0-9]+)(?:[.,]0+)?")
# These say nothing about which image is meant. YOLO keeps images/val/1.jpg beside labels/val/1.txt.
_NEUTRAL_FOLDERS = ("", ".", "images", "labels")

Key = TypeVar("Key")
ImageKey = tuple[str, ...]


def loose_name(name: str) -> str:
    """A class name, whatever its letter case, spacing, quotes and Unicode form."""
    return " ".join(unicodedata.normalize("NFC", name).strip().strip("'\"").casefold().split())


def file_stem(name: str) -> str:
    """An image's name without folders or suffix."""
    name = name.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def loose_image_name(name: str) -> str:
    """An image's name, whatever its folder and suffix, and even if a spreadsheet took it for a number."""
    return image_key(name)[0]


def image_key(name: str) -> ImageKey:
    """An image's loose name, followed by its folders from the innermost outwards."""
    if name.isascii() and name.isdigit():  # COCO's image ids
        return (name.lstrip("0"),)
    *folders, file = loose_name(name).replace("\\", "/").split("/")
    stem = file_stem(file_stem(file))  # the label file of a.png.jpg gives its name as a.png
    number = _NUMBER.fullmatch(stem)
    stem = number[1].lstrip("0") if number else stem
    if not folders:
        return (stem,)
    return (stem, *[folder for folder in reversed(folders) if folder not in _NEUTRAL_FOLDERS])


def names_or_numbers(values: Any, what: str) -> list[str | int]:
    """One or several names or whole numbers, of Python, NumPy or PyTorch, as a plain list. `what` starts an error."""
    values = _as_python(values)
    is_single = isinstance(values, str) or not isinstance(values, Iterable)
    keys: list[str | int] = []
    for value in map(_as_python, [values] if is_single else values):
        while isinstance(value, list) and len(value) == 1:  # such as a row of `nonzero()`
            value = value[0]
        if isinstance(value, str | os.PathLike):
            keys.append(os.fspath(value))
        elif isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
            keys.append(int(value))
        else:
            remedy = ": pass what the mask selects" if isinstance(value, bool) else ""
            raise InputError(f"{what} must be names or whole numbers, not {value!r}{remedy}")
    return keys


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class Lookup:
    """Finds a name's position in a list: as it is spelt, or failing that by a looser form that only one name has."""

    def __init__(self, names: Iterable[str], loosen: Callable[[str], str] = loose_name) -> None:
        self._names = list(names)
        self._loosen = loosen
        self._exact = _index(self._names)
        self._loose: dict[str, int] | None = None

    def _position(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        if self._loose is None:
            self._loose = _index(map(self._loosen, self._names))
        return self._loose.get(self._loosen(name))

    def find(self, name: str) -> int | None:
        """The position, or None if the name is unknown or could be either of two."""
        position = self._position(name)
        return None if position == _AMBIGUOUS else position

    def __contains__(self, name: str) -> bool:
        return self._position(name) is not None

    def why_not_found(self, kind: str, name: str) -> str:
        """Why `find` gave None."""
        if name in self:
            return f"more than one {kind} is called {name!r}"
        spellings = {self._loosen(known): known for known in self._names[:20_000]}
        nearest = difflib.get_close_matches(self._loosen(name)[:200], spellings, n=1, cutoff=0)
        return f"unknown {kind} {name[:200]!r}" + (f"; the nearest is {spellings[nearest[0]]!r}" if nearest else "")


class _PathIndex(NamedTuple):
    whole: dict[ImageKey, int]
    partial: dict[ImageKey, int]  # every start of a key: the name alone, the name with one folder, and so on
    folders: set[tuple[int, str]]  # each folder, with its place in the key
    namesakes: set[str]  # the names of several images, of which at least one is in a folder


class ImageLookup(Lookup):
    """A `Lookup` of images. Of several with one name, it finds the one that shares the most folders with the query."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(names, loose_image_name)

    @cached_property
    def _has_folders(self) -> bool:
        return any("/" in name or "\\" in name for name in self._names)

    @cached_property
    def _paths(self) -> _PathIndex:
        keys = [image_key(name) for name in self._names]
        whole = _index(keys)
        nested = [key for key in keys if len(key) > 1]
        if not nested:
            return _PathIndex(whole, whole, set(), set())
        partial: dict[ImageKey, int] = {}
        for position, key in enumerate(keys):
            for length in range(1, len(key) + 1):
                start = key[:length]
                partial[start] = _AMBIGUOUS if start in partial else position
        folders = {folder for key in nested for folder in enumerate(key[1:], 1)}
        namesakes = {key[0] for key in nested if partial[key[:1]] == _AMBIGUOUS}
        return _PathIndex(whole, partial, folders, namesakes)

    def _position(self, name: str) -> int | None:
        if name in self._exact:
            return self._exact[name]
        key = image_key(name)
        shared = len(key)
        while shared and key[:shared] not in self._paths.partial:
            shared -= 1
        if not shared:
            return None
        if shared < len(key) and (shared, key[shared]) in self._paths.folders:
            # The list has this folder but not this image in it, so the same name elsewhere is another image.
            return None
        return self._paths.whole.get(key[:shared], self._paths.partial[key[:shared]])

    def has_namesakes(self, name: str) -> bool:
        """Whether several images have this name, and not all of them are in the top folder."""
        return self._has_folders and bool(self._paths.namesakes) and loose_image_name(name) in self._paths.namesakes

    def find_file(self, folder: str, name: str) -> int | None:
        """`find` for a file in a folder, whose own path may tell namesakes apart."""
        return self.find(name if name in self._exact else f"{folder}/{name}")


def _index(names: Iterable[Key]) -> dict[Key, int]:
    index: dict[Key, int] = {}
    for position, name in enumerate(names):
        index[name] = _AMBIGUOUS if name in index else position
    return index
