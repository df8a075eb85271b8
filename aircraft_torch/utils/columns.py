"""The columns of a table: as text, as numbers, or as codes for a few distinct words."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.errors import InputError

Key = TypeVar("Key", bound=Hashable)

_THOUSANDS = re.compile(r"\s*[-+]?[1-9][0-9]{0,2},[0-9]{3}\s*")


def factorise(values: Sequence[Key]) -> tuple[list[Key], NDArray[np.int64]]:
    """The distinct values in order of first sight, and each value's position among them."""
    codes: dict[Key, int] = defaultdict(count().__next__)
    positions = np.fromiter(map(codes.__getitem__, values), np.int64, len(values))
    return list(codes), positions


@dataclass(frozen=True, eq=False)
class CodedCells(Sequence[str]):
    """A column of text in the form that `factorise` gives, so that work is done once for each distinct word."""

    words: list[str]
    codes: NDArray[np.int64]

    @classmethod
    def of(cls, *parts: Sequence[str]) -> "CodedCells":
        """The cells of some parts, one after another."""
        if len(parts) == 1 and isinstance(parts[0], CodedCells):
            return parts[0]
        coded = [part for part in parts if isinstance(part, CodedCells)]
        if not parts or len(coded) < len(parts):
            return cls(*factorise(list(chain.from_iterable(parts))))
        words, codes = factorise([word for part in coded for word in part.words])
        codes_of_parts = np.split(codes, np.cumsum([len(part.words) for part in coded[:-1]]))
        return cls(words, np.concatenate([own[part.codes] for own, part in zip(codes_of_parts, coded, strict=True)]))

    def map(self, function: Callable[[str], str]) -> "CodedCells":
        """A function of each cell."""
        words, new_codes = factorise([function(word) for word in self.words])
        return CodedCells(words, self.codes if len(words) == len(self.words) else new_codes[self.codes])

    def __len__(self) -> int:
        return len(self.codes)

    def __iter__(self) -> Iterator[str]:
        return map(self.words.__getitem__, self.codes.tolist())

    @overload
    def __getitem__(self, row: int) -> str: ...

    @overload
    def __getitem__(self, row: slice) -> list[str]: ...

    def __getitem__(self, row: int | slice) -> str | list[str]:
        if isinstance(row, slice):
            return [self.words[code] for code in self.codes[row]]
        return self.words[int(self.codes[row])]


@dataclass
class Columns:
    """A file's cells by column name, with the line of each row. Those in `parsed` are numbers already, in chunks."""

    path: Path
    lines: Sequence[int]
    cells: dict[str, Sequence[str]]
    parsed: dict[str, list[NDArray[np.float64]]] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.cells or name in self.parsed

    def error(self, row: int, message: str) -> InputError:
        """An error that names a row's line."""
        return InputError(f"{self.path}, line {self.lines[row]}: {message}")

    def numbers(self, *names: str) -> NDArray[np.float64]:
        """`[columns, rows]` at full precision. Decimal commas are read if they cannot be separators of thousands."""
        others = [name for name in names if name not in self.parsed]
        if len(others) == len(names):
            return self._parse(names).reshape(len(names), len(self.lines))
        columns = self.parsed | {name: [row] for name, row in zip(others, self._parse(others), strict=True)}
        table = np.empty((len(names), len(self.lines)))
        for name, row in zip(names, table, strict=True):
            np.concatenate(columns[name], out=row)
        return table

    def _parse(self, names: Sequence[str]) -> NDArray[np.float64]:
        columns = [self.cells[name] for name in names]
        try:
            return np.array([list(map(float, column)) for column in columns], np.float64)
        except ValueError:
            cells = [(row, name, cell) for name in names for row, cell in enumerate(self.cells[name])]
        values = []
        for row, name, cell in cells:
            try:
                values.append(float(cell.replace(",", ".")))
            except ValueError:
                raise self.error(row, f"the {name} {cell[:80]!r} is not a plain number") from None
        commas = [(row, cell) for row, _, cell in cells if "," in cell]
        if any("." in cell for _, _, cell in cells) or all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
            row, cell = commas[0]
            raise self.error(
                row, f"the comma in {cell!r} may mark decimals or thousands: write numbers with points only"
            )
        return np.array(values).reshape(len(names), -1)


def joined_numbers(parts: Sequence[Columns], *groups: Sequence[str]) -> list[NDArray[np.float64]]:
    """`Columns.numbers` of some parts one after another, as a separate table for each group of names."""
    if len(parts) == 1 and all(name in parts[0].parsed for names in groups for name in names):
        return [parts[0].numbers(*names) for names in groups]
    # Whether a comma marks decimals is decided from all of a file's numbers together.
    table = np.concatenate([part.numbers(*chain.from_iterable(groups)) for part in parts], axis=1)
    return np.split(table, np.cumsum([len(names) for names in groups[:-1]]))
