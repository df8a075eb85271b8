"""Read rows that hold nothing but their cells with Arrow's parser, which releases the GIL and makes no Python objects.

This is only for speed. `TextTable` reads any other text, and words the errors.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from aircraft_torch.utils.columns import CodedCells, Columns
from aircraft_torch.utils.threads import map_in_threads

_SPACE = re.compile(r"\s")
_WORD = pa.dictionary(pa.int32(), pa.string())
_MEMORY = pa.system_memory_pool()  # Arrow's own pool would keep what it frees from NumPy and torch

# Under Python 3.10, every call of the parser searches all objects for a reference cycle, which takes far longer than
# parsing. That cycle arises only in the main thread, so the search is switched off and workers do all the parsing.
pa.lib.have_signal_refcycle = False


class NotPlainError(Exception):
    """Some rows need the general reader. The iterator of blocks may raise this too."""


def parse_plain(
    path: Path,
    blocks: Iterable[bytes],
    separator: str | None,
    names: Sequence[str],
    numeric: Collection[str],
    fixed: Mapping[int, bytes] | None = None,
) -> Columns | None:
    """Split blocks of whole lines in UTF-8 into columns. A `separator` of None stands for spaces.

    The result is None unless there are lines, and each has a cell for every name, a finite number in the `numeric`
    columns, and the `fixed` text at some places. Rows are numbered from 1. Columns that are named "" are not kept.
    """
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        return None
    try:
        tables = map_in_threads(_BlockParser(separator, names, numeric, fixed or {}).parse, blocks, always=True)
    except (NotPlainError, pa.ArrowInvalid):
        return None
    if not tables:
        return None

    table = pa.concat_tables(tables)
    columns = Columns(path, range(1, len(table) + 1), {})
    for name, column in zip(named, table.columns, strict=True):
        if name in numeric:
            columns.parsed[name] = _values(column, np.float64)
            continue
        column = column.unify_dictionaries(_MEMORY)
        codes = np.concatenate(_values(column, np.int32), dtype=np.int64)
        cells = CodedCells(column.chunk(0).dictionary.to_pylist(), codes)
        if separator is None and _SPACE.search("".join(cells.words)):  # such as a no-break space
            return None
        columns.cells[name] = cells if separator is None else cells.map(lambda word: word.lstrip(" "))
    return columns


def with_single_spaces(block: bytes) -> bytes:
    """Lines with one space between their cells, and none around them."""
    return b"\n".join(b" ".join(line.split()) for line in block.split(b"\n"))


class _BlockParser:
    """The arguments are those of `parse_plain`."""

    def __init__(
        self, separator: str | None, names: Sequence[str], numeric: Collection[str], fixed: Mapping[int, bytes]
    ) -> None:
        types = [pa.float64() if name in numeric else _WORD if name else pa.binary() for name in names]
        for place, text in fixed.items():
            types[place] = pa.binary(len(text))
        titles = list(map(str, range(len(names))))
        self._splits_at_spaces = separator is None
        self._fixed = fixed
        self._numeric = [place for place, name in enumerate(names) if name in numeric]
        self._named = [place for place, name in enumerate(names) if name]
        self._options = (
            csv.ReadOptions(column_names=titles, use_threads=False),
            csv.ParseOptions(delimiter=separator or " ", quote_char=False, ignore_empty_lines=False),
            csv.ConvertOptions(
                column_types=dict(zip(titles, types, strict=True)),
                null_values=[""] if self._splits_at_spaces else [],  # which `_read` refuses
                strings_can_be_null=True,
            ),
        )

    def parse(self, block: bytes) -> pa.Table:
        """The columns that have a name."""
        if self._splits_at_spaces:
            with suppress(NotPlainError, pa.ArrowInvalid):
                return self._read(block)
            # Arrow splits at every single space, so columns that are aligned or padded need a second try.
            block = with_single_spaces(block)
        return self._read(block)

    def _read(self, block: bytes) -> pa.Table:
        table = csv.read_csv(pa.BufferReader(block), *self._options, _MEMORY)
        if any(column.null_count for column in table.columns):
            raise NotPlainError
        numbers = (values for place in self._numeric for values in _values(table[place], np.float64))
        if not all(np.isfinite(values).all() for values in numbers):
            raise NotPlainError
        if not all(_holds_only(table[place], text) for place, text in self._fixed.items()):
            raise NotPlainError
        return table.select(self._named)


def _values(column: pa.ChunkedArray, dtype: type[np.generic]) -> list[NDArray[Any]]:
    """A view of each chunk of a column that is unsliced and has no nulls. Arrow's `to_numpy` would import pandas."""
    return [np.frombuffer(chunk.buffers()[1], dtype, len(chunk)) for chunk in column.chunks]


def _holds_only(column: pa.ChunkedArray, text: bytes) -> bool:
    """Given cells of the text's length. They lie end to end, so one comparison serves a whole chunk."""
    return not text or all(chunk.buffers()[1].to_pybytes().startswith(text * len(chunk)) for chunk in column.chunks)
