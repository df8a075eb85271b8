"""One table type for the terminal, CSV, JSON and HTML."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from aircraft_torch.utils.files import PathLike, as_spreadsheet_text, write_text

_HEADINGS = {"map": "mAP", "ap": "AP", "tp": "TP", "fp": "FP", "fn": "FN", "f1": "F1", "roc": "ROC", "eer": "EER"}


def printable(text: str) -> str:
    """Show control characters as escapes, so that a name cannot control a terminal or break a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def plain(value: Any) -> Any:
    """Data as JSON can hold it: NaN and infinity become None."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Table):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Exact(float):
    """A number that people type back in, such as a confidence threshold, so that it is never shown rounded."""

    text: str

    @classmethod
    def shown_as(cls, value: float, text: str) -> "Exact":
        """A value with the shortest text that means the same."""
        exact = cls(value)
        exact.text = text
        return exact


def percent(share: float) -> str:
    """A setting as a percentage, with all its digits."""
    return f"{100 * share:.10g}%"


def pixel_area(pixels: int) -> str:
    """An area with the side of a square of that area, since readers take a bare number for a side.

    >>> pixel_area(400)
    '400 pixels (20×20)'
    """
    side = round(math.sqrt(pixels))
    return f"{counted(pixels, 'pixels')} ({side}×{side})"


def counted(count: int, plural: str) -> str:
    """A number with its noun phrase, whose first plural becomes singular for 1.

    >>> counted(1, "images of other splits"), counted(2000, "boxes"), counted(1, "boxes")
    ('1 image of other splits', '2,000 boxes', '1 box')
    """
    return f"{count:,} {plural}" if count != 1 else "1 " + re.sub(r"(?<=x)es\b|(?<!s)s\b", "", plural, count=1)


def show(value: Any) -> str:
    """One cell for a person to read."""
    if isinstance(value, Exact) and not math.isnan(value):
        return value.text
    if isinstance(value, float) and not math.isnan(value):
        return f"{value:.3f}"
    if value is None or isinstance(value, float):
        return "–"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _width(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _aligned(cells: list[str], left: bool) -> list[str]:
    width = max(map(_width, cells))
    return [cell + " " * (width - _width(cell)) if left else " " * (width - _width(cell)) + cell for cell in cells]


class Table:
    """Rows of plain values. `table[0]` is a row as a dict, `table["map"]` is a column, and printing it aligns it."""

    def __init__(self, title: str, columns: Mapping[str, Iterable[Any]], note: str = "") -> None:
        self.title = title
        self.note = note
        self.columns = list(columns)
        values = [column.tolist() if hasattr(column, "tolist") else column for column in columns.values()]
        self.rows = [dict(zip(self.columns, row, strict=True)) for row in zip(*values, strict=True)]

    @classmethod
    def of_rows(cls, title: str, columns: Sequence[str], rows: Sequence[Mapping[str, Any]], note: str = "") -> "Table":
        """Build from dicts."""
        return cls(title, {name: [row[name] for row in rows] for name in columns}, note)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __getitem__(self, key: int | str) -> Any:
        return [row[key] for row in self.rows] if isinstance(key, str) else self.rows[key]

    @property
    def headings(self) -> list[str]:
        """The columns' names for a person to read."""
        return [" ".join(_HEADINGS.get(word, word) for word in name.split("_")) for name in self.columns]

    @property
    def is_text(self) -> list[bool]:
        """Which columns hold words, and so are aligned left."""
        return [any(isinstance(value, str) for value in self[name]) for name in self.columns]

    def cells(self) -> list[list[str]]:
        """The rows as `show` writes them."""
        return [[show(value) for value in row.values()] for row in self.rows]

    def __repr__(self) -> str:
        columns = []
        for heading, name, is_text in zip(self.headings, self.columns, self.is_text, strict=True):
            columns.append(_aligned([heading, *map(show, self[name])], left=is_text))
        lines = [self.title, *("  ".join(row).rstrip() for row in zip(*columns, strict=True))]
        return "\n".join([*lines, self.note] if self.note else lines)

    def to_csv(self, path: PathLike | None = None) -> str:
        """The table at full precision, also written to `path` if one is given. No name can run as a formula."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(self.columns)
        for row in plain(self):
            writer.writerow(as_spreadsheet_text(value) if isinstance(value, str) else value for value in row.values())
        if path is not None:
            write_text(path, text.getvalue())
        return text.getvalue()
