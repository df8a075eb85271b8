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
    columns, and the `fixed` text at some places. The rows are numbered from 1. Columns that are named "" are skipped.
    """
    places = {name: place for place, name in enumerate(names) if name}
    if len(places) < len(names) - names.count(""):
        return None
    types = [pa.float64() if name in numeric else _WORD if name else pa.string() for name in names]
    schema = pa.schema([(str(place), type_) for place, type_ in enumerate(types)])

    def parse(block: bytes) -> pa.Table:
        table = _parse_at_spaces(schema, block) if separator is None else _parse(schema, separator, block)
        if not all(_holds_only(table[place], text) for place, text in (fixed or {}).items()):
            raise NotPlainError
        numbers = [chunk for column in table.columns if column.type == pa.float64() for chunk in column.chunks]
        if not all(np.isfinite(values).all() for values in _values(numbers, np.float64)):
            raise NotPlainError
        return table.select(list(places.values()))

    try:
        tables = map_in_threads(parse, blocks)
    except (NotPlainError, pa.ArrowInvalid):
        return None
    if not tables:
        return None

    table = pa.concat_tables(tables)
    columns = Columns(path, range(1, len(table) + 1), {})
    for name, place in places.items():
        if name in numeric:
            columns.parsed[name] = _values(table[str(place)].chunks, np.float64)
        else:
            cells = _coded(table[str(place)])
            if separator is None and _SPACE.search("".join(cells.words)):  # such as a no-break space
                return None
            columns.cells[name] = cells if separator is None else cells.map(lambda word: word.lstrip(" "))
    return columns


def _parse(schema: pa.Schema, separator: str, block: bytes) -> pa.Table:
    """Between spaces an empty cell is null."""
    return csv.read_csv(
        pa.BufferReader(block),
        csv.ReadOptions(column_names=schema.names, use_threads=False),
        csv.ParseOptions(delimiter=separator, quote_char=False, ignore_empty_lines=False),
        csv.ConvertOptions(column_types=schema, null_values=[""] * (separator == " "), strings_can_be_null=True),
        _MEMORY,
    )


def _parse_at_spaces(schema: pa.Schema, block: bytes) -> pa.Table:
    """Arrow splits at every space, so columns that are aligned or padded need a second try."""
    with suppress(NotPlainError, pa.ArrowInvalid):
        return _without_nulls(_parse(schema, " ", block))
    lines = (b" ".join(line.split()) for line in block.split(b"\n"))
    return _without_nulls(_parse(schema, " ", b"\n".join(lines)))


def _without_nulls(table: pa.Table) -> pa.Table:
    if any(column.null_count for column in table.columns):
        raise NotPlainError
    return table


def _holds_only(column: pa.ChunkedArray, text: bytes) -> bool:
    """The cells of a chunk lie end to end in one buffer, so one comparison serves all of them."""
    for chunk in column.chunks:
        _, offsets, cells = chunk.buffers()
        lengths = np.diff(np.frombuffer(offsets, np.int32, len(chunk) + 1))
        if (lengths != len(text)).any() or not cells.to_pybytes().startswith(text * len(chunk)):
            return False
    return True


def _values(chunks: list[pa.Array], dtype: type[np.generic]) -> list[NDArray[Any]]:
    """Views of arrays that have no nulls. Arrow's `to_numpy` would import pandas."""
    return [np.frombuffer(chunk.buffers()[1], dtype, len(chunk)) for chunk in chunks]


def _coded(column: pa.ChunkedArray) -> CodedCells:
    chunks = column.unify_dictionaries(_MEMORY).chunks
    codes = np.concatenate(_values(chunks, np.int32), dtype=np.int64)
    return CodedCells(chunks[0].dictionary.to_pylist(), codes)
