"""Long COCO results of boxes, read as a table in several threads.

A JSON decoder holds the GIL, and makes Python objects for every result. But a program writes all its results alike.
With a line break for each opening brace and a comma for all other punctuation, they are the rows of a CSV file:

    {"image_id": 7, "bbox": [1, 2, 3, 4], "score": 0.5, "category_id": 1},
     "image_id", 7, "bbox", ,1, 2, 3, 4,, "score", 0.5, "category_id", 1,,

The first result says what each column holds. A file in which any row differs is left to the general reader, which also
names any error. Only a slip that leaves no doubt about the values can pass, such as a comma in place of a colon.
"""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.readers.coco_schema import Id
from aircraft_torch.detection.formats.readers.fast_json import open_json
from aircraft_torch.utils.columns import CodedCells, factorise
from aircraft_torch.utils.plain_rows import NotPlainError, parse_plain

_BLOCK_BYTES = 1 << 21
_FIRST_RESULT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*(\{[^{}]*\})(\s*,\s*)\{")
_END_OF_LIST = re.compile(rb"\}[ \t\r\n]*\][ \t\r\n]*\Z")
_AS_CSV = bytes.maketrans(b"{:[]}\t\r\n", b"\n,,,,\t\t\t")
_BOX = ["x", "y", "w", "h"]
_TYPES: dict[str, Any] = {"image_id": Id, "category_id": Id, "file_name": str | None}  # of the other values


class _Result(msgspec.Struct, forbid_unknown_fields=True):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, float, float, float]
    file_name: str | None = None


class ResultTable(NamedTuple):
    """N results."""

    values: dict[str, tuple[list[Any], NDArray[np.int64]]]  # by key, as from `factorise`
    score: NDArray[np.float64]
    boxes: NDArray[np.float64]


def read_result_table(path: Path, content: bytes | None) -> ResultTable | None:
    """None unless there are several results, which all have the same usual keys in the same order."""
    with open_json(path, content) as file, suppress(msgspec.DecodeError, UnicodeDecodeError, NotPlainError):
        if first := _FIRST_RESULT.match(file.read(1 << 12)):
            result, gap = first.groups()
            names, fixed = _layout_of(result, gap)
            file.seek(first.start(1) + 1)
            if columns := parse_plain(path, _blocks(file, gap), ",", names, ["score", *_BOX], fixed):
                values = {key: _decode(CodedCells.of(cells), _TYPES[key]) for key, cells in columns.cells.items()}
                return ResultTable(values, columns.numbers("score")[0], columns.numbers(*_BOX).T)
    return None


def _layout_of(result: bytes, gap: bytes) -> tuple[list[str], dict[int, bytes]]:
    """The name of each column, and the text of those that hold a key or nothing. `gap` is between two results."""
    msgspec.json.decode(result, type=_Result)  # only to check its keys and types
    names: list[str] = []
    for key in msgspec.json.decode(result):
        values = ["", *_BOX, ""] if key == "bbox" else [key]  # each bracket adds a blank cell
        names += ["", *values]  # the key's own cell comes first
    names += ["", ""]  # after the closing brace, and after the comma that follows it
    cells = (result[1:] + gap).translate(_AS_CSV).split(b",")
    if len(cells) != len(names):  # a text holds punctuation
        raise NotPlainError
    return names, {place: cell for place, cell in enumerate(cells) if not names[place]}


def _blocks(file: io.BufferedIOBase, gap: bytes) -> Iterator[bytes]:
    """Whole rows, from the position after an opening brace."""
    while len(block := file.read(_BLOCK_BYTES)) == _BLOCK_BYTES:
        end = block.rfind(b"{") + 1
        if not end:
            raise NotPlainError
        file.seek(end - len(block), io.SEEK_CUR)
        yield block[:end].translate(_AS_CSV)
    last_brace = block.rfind(b"}")
    if not _END_OF_LIST.match(block, last_brace):
        raise NotPlainError
    yield (block[: last_brace + 1] + gap).translate(_AS_CSV)


def _decode(cells: CodedCells, type_: Any) -> tuple[list[Any], NDArray[np.int64]]:
    """Several texts may have one value, such as 7 and 7.0."""
    values, codes = factorise(list(map(msgspec.json.Decoder(type_).decode, cells.words)))
    return values, cells.codes if len(values) == len(cells.words) else codes[cells.codes]
