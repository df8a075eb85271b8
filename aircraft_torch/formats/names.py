"""Match names as people type them to the real ones."""

import difflib
import re
from collections.abc import Callable, Iterable

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")

_AMBIGUOUS = -1


def loose_name(name: str) -> str:
    """A class name, whatever its letter case, spacing and quotes."""
    return " ".join(name.strip().strip("'\"").casefold().split())


def file_stem(name: str) -> str:
    """An image's name without folders or suffix."""
    name = re.split(r"[/\\]", name)[-1]
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def loose_image_name(name: str) -> str:
    """An image's name, whatever its folder and suffix, and even if a spreadsheet took it for a number."""
    stem = file_stem(loose_name(name))
    number = re.fullmatch(r"([0-9]+)(?:[.,]0+)?", stem)
    return number[1].lstrip("0") if number else stem


class Lookup:
    """Finds a name's position in a list: as it is spelt, or failing that by a looser form that only one name has."""

    def __init__(self, names: Iterable[str], loosen: Callable[[str], str] = loose_name) -> None:
        self._names, self._loosen = list(names), loosen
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

    def complaint(self, kind: str, name: str) -> str:
        """Why `find` gave None."""
        if name in self:
            return f"more than one {kind} is called {name!r}"
        spellings = {self._loosen(known): known for known in self._names[:20_000]}
        nearest = difflib.get_close_matches(self._loosen(name)[:200], spellings, n=1, cutoff=0)
        return f"unknown {kind} {name[:200]!r}" + (f"; the nearest is {spellings[nearest[0]]!r}" if nearest else "")


def _index(names: Iterable[str]) -> dict[str, int]:
    index: dict[str, int] = {}
    for position, name in enumerate(names):
        index[name] = _AMBIGUOUS if name in index else position
    return index
