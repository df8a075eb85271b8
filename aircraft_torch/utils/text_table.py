"""Rows of text, as programs write them and as spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import dropwhile
from operator import itemgetter
from pathlib import Path

import numpy as np

from aircraft_torch.errors import InputError
from aircraft_torch.utils.columns import Columns
from aircraft_torch.utils.files import read_text
from aircraft_torch.utils.names import IMAGE_SUFFIXES

_STARTS_A_NUMBER = re.compile(r"\s*['\"]?[-+]?[.,]?[0-9]")
_LOOSE_COMMA = re.compile(r"(?<![0-9]),|,(?![0-9])")
_COMMENT = re.compile(r"#(\s|#|$)")  # needs a space, since #2.jpg is a name
_WORD = re.compile(r'"[^"]*"|\S+')
_FIRST_ROWS = 50  # among which a header is looked for
_BLOCK_ROWS = 1 << 14


def is_number(cell: str) -> bool:
    """Whether a cell is a number with a decimal point or none."""
    try:
        float(cell)
    except ValueError:
        return False
    return True


def vocabulary(spellings: Mapping[str, str]) -> dict[str, str]:
    """Word -> column, from each column's other names."""
    return {word: name for name, words in spellings.items() for word in (name, *words.split())}


def meaning(cell: str, words: Mapping[str, str]) -> str:
    """The column that a header cell names, or "". A prefix such as `pred_` or `bbox_` is ignored."""
    word = re.sub(r"[^a-z0-9]", "", cell.lower())
    if word in words:
        return words[word]
    if word in ("pred", "predicted", "prediction"):
        return words.get("class", "")
    return words.get(re.sub(r"^(pred(icted|iction)?|b?box)", "", word), "")


class TextTable:
    """A file's rows of data, without blank rows, `#` comments, and a title above them.

    Args:
        path: cells are separated by tabs, semicolons, bars, commas or spaces.
        min_cells: the fewest cells that a row of data has.
        words: what a header may call each column.
        preamble: matches the lines that a format puts above its rows. A file may hold nothing else.

    Attributes:
        header: each column's name, or "" for one that is not known; None if there is no header.
        header_cells: the header as it is written.
    """

    def __init__(
        self, path: Path, min_cells: int, words: Mapping[str, str], preamble: re.Pattern[str] | None = None
    ) -> None:
        self.path = path
        content = read_text(path)
        text = content.split("\n")
        self.lines = [
            number for number, line in enumerate(text, 1) if line.strip(' \t;,|"\xa0\x1a') and not line.isspace()
        ]
        if preamble is not None:
            self.lines = list(dropwhile(lambda number: preamble.match(text[number - 1]), self.lines))
        self._text = [text[number - 1] for number in self.lines]  # of each row, until the rows are split
        self._separator = _find_separator(self._text[-20:], min_cells)
        # A long table is split only on demand, since `plain_columns` can often do without its rows.
        self._rows = self._split(self._text) if len(self._text) <= _FIRST_ROWS or '"' in content else None
        self.header: list[str] | None = None
        self.header_cells: list[str] = []
        self._skip_preamble(min_cells, words)
        if "#" in content:
            self.keep([i for i, number in enumerate(self.lines) if not _COMMENT.match(text[number - 1])])
        if self._rows is not None:
            self._text = []

    @property
    def rows(self) -> list[list[str]]:
        """Each row's cells, which a reader may change."""
        if self._rows is None:
            self._rows = self._split(self._text)
            self._text = []
        return self._rows

    @rows.setter
    def rows(self, rows: list[list[str]]) -> None:
        self._rows = rows

    def _first_rows(self, count: int) -> list[list[str]]:
        return self._split(self._text[:count]) if self._rows is None else self._rows[:count]

    def _split(self, lines: list[str]) -> list[list[str]]:
        if self._separator is None:
            return [
                [word.strip('"') for word in _WORD.findall(line)] if '"' in line else line.split() for line in lines
            ]
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        try:
            rows = list(reader)
        except csv.Error as error:
            raise InputError(f"{self.path}, line {self.lines[reader.line_num - 1]}: {error}") from None
        if len(rows) != len(lines):
            row = next((i for i, line in enumerate(lines) if line.count('"') % 2), 0)
            raise InputError(f"{self.path}, line {self.lines[row]}: a quotation mark is not closed")
        return rows

    def keep(self, rows: Sequence[int]) -> None:
        """Drop all other rows."""
        if self._rows is None:
            self._text = [self._text[i] for i in rows]
        else:
            self._rows = [self._rows[i] for i in rows]
        self.lines = [self.lines[i] for i in rows]

    def drop_trailing_blanks(self) -> None:
        """Remove the empty cells that end a row, so that its length is the number of its values."""
        for row in self.rows if self._separator is not None else ():
            while len(row) > 1 and not row[-1].strip():
                row.pop()

    def _skip_preamble(self, min_cells: int, words: Mapping[str, str]) -> None:
        start = 0
        first_rows = self._first_rows(_FIRST_ROWS)
        for index, row in enumerate(first_rows):
            cells = row[1:] if row[0] == "#" and self._separator is None else row
            names = ["" if _STARTS_A_NUMBER.match(cell) else meaning(cell, words) for cell in cells]
            if len({*names} - {""}) >= min_cells:
                self.header = names
                self.header_cells = cells
                start = index + 1
                break
            numeric = [bool(_STARTS_A_NUMBER.match(cell)) for cell in row if cell.strip()]
            is_title = not any(numeric) or (len(numeric) < min_cells and not numeric[0] and sum(numeric) < 2)
            # RetinaNet's row for an image without objects is its name, followed by empty cells.
            is_title &= not (len(numeric) == 1 and len(row) >= min_cells and row[0].lower().endswith(IMAGE_SUFFIXES))
            if start == index and (is_title or _COMMENT.match(row[0])):
                start += 1
            elif sum(numeric) >= min_cells - 1 and len(numeric) >= min_cells:
                break
        if self.header is None and 0 < start == len(self.lines) and not _COMMENT.match(first_rows[-1][0]):
            raise InputError(f"{self.path}, line {self.lines[-1]}: expected a row of {min_cells} or more values")
        del self._text[:start], self.lines[:start]
        if self._rows is not None:
            del self._rows[:start]
        first_row = self._first_rows(1)
        if self.header is None and first_row and not first_row[0][0].strip():  # a table that starts in a later column
            indent = min(next((i for i, cell in enumerate(row) if cell.strip()), 0) for row in self.rows)
            self.rows = [row[indent:] for row in self.rows]

    def plain_columns(self, names: Sequence[str], numeric: Collection[str]) -> Columns | None:
        """A quicker way than `columns` through a long table, if `parse_plain` can read it. Otherwise None."""
        if self._rows is not None:
            return None
        from aircraft_torch.utils.plain_rows import parse_plain  # it imports pyarrow

        starts = range(0, len(self._text), _BLOCK_ROWS)
        blocks = ["\n".join(self._text[start : start + _BLOCK_ROWS]).encode() for start in starts]
        found = parse_plain(self.path, blocks, self._separator, names, numeric)
        if found is None or len(found.lines) != len(self.lines):
            return None
        found.lines = self.lines
        return found

    def columns(
        self,
        names: Sequence[str],
        phrase: str = "",
        phrases: Collection[str] | None = None,
        numeric: Collection[str] = (),
    ) -> Columns:
        """Name the columns; "" skips one. Those in `numeric` can then be read only with `Columns.numbers`.

        Where spaces separate cells, the spare words of a row belong to the column `phrase`. If `phrases` is
        given, a phrase with a number in it must be one of them, since it could as well be a column too many.
        """
        for name in {*names} - {""}:
            if names.count(name) > 1:
                cells = " and ".join(
                    repr(cell) for cell, own in zip(self.header_cells or names, names, strict=False) if own == name
                )
                raise InputError(f"{self.path}: the columns {cells} could each be the {name}: remove or rename one")
        if numeric and (plain := self.plain_columns(names, numeric)) is not None:
            return plain
        width = len(names)
        found = Columns(self.path, self.lines, {})
        for index in np.flatnonzero(np.fromiter(map(len, self.rows), np.int64, len(self.rows)) != width).tolist():
            row = self.rows[index]
            if len(row) > width and self._separator is None and phrase in names:
                first = names.index(phrase)
                words = row[first : first + 1 + len(row) - width]
                if phrases is None or " ".join(words) in phrases or not any(map(_STARTS_A_NUMBER.match, words)):
                    row[first : first + len(words)] = [" ".join(words)]
            if any(cell.strip() for cell in row[width:]) or any(names[len(row) :]):
                wanted = ", ".join(name or "-" for name in names)
                raise found.error(index, f"expected {width} values ({wanted}) but found {len(row)}")
        found.cells = {name: list(map(itemgetter(i), self.rows)) for i, name in enumerate(names) if name}
        return found


def _find_separator(lines: list[str], min_cells: int) -> str | None:
    """The first separator that gives enough cells in some rows of data. None stands for spaces."""
    lines = [line for line in lines if not _COMMENT.match(line)]
    for separator in "\t;|,":
        fitting = [line for line in lines if line.count(separator) >= min_cells - 1]
        if fitting and (2 * len(fitting) >= len(lines) or fitting[-1] is lines[-1]):
            spaced = all(len(line.split()) >= min_cells and not _LOOSE_COMMA.search(line) for line in fitting)
            return None if separator == "," and spaced else separator  # those commas mark decimals
    return None
