"""Long COCO results with run-length masks, read and measured in several threads.

A JSON decoder holds the GIL, and most of such a file is text that it would only skip. But a program writes all its
results alike, so the first result gives a layout, with # for a number and * for the segmentation:

    {"image_id": #, "category_id": #, "score": #, "segmentation": *}

A compiled loop checks the other results against it, and copies their numbers out for the JSON decoder. A file that
differs anywhere is left to the general reader, which also names any error.
"""

import io
import os
import re
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from aircraft_torch.detection.formats.masks import rle
from aircraft_torch.detection.formats.masks.compiled import compiled
from aircraft_torch.detection.formats.masks.decoding import Decoded
from aircraft_torch.detection.formats.masks.summaries import SUMMARY, write_summaries
from aircraft_torch.detection.formats.readers.fast_json import (
    BETWEEN_OBJECTS,
    IS_IN_NUMBER,
    IS_SPACE,
    TextSpans,
    open_json,
    parse_numbers,
)
from aircraft_torch.utils.threads import map_in_threads

_CHUNK_BYTES = 1 << 21
_FIRST_RESULT = re.compile(rb"\s*\[\s*(\{[^{}#*]*)\{[^{}]*\}([^{}#*]*\})")
_END_OF_LIST = re.compile(rb"\}\s*\]\s*\Z")
_NUMBER_TEXT = re.compile(rb"-?\d[\d.eE+-]*")
_NUMBER = ord("#")
_SEGMENTATION = ord("*")
_COMMA = ord(",")
_COLUMNS = {"image_id": [0], "category_id": [1], "score": [2], "bbox": [3, 4, 5, 6], "segmentation": []}


class MaskResults(NamedTuple):
    """N results."""

    numbers: NDArray[np.float64]  # [N, 7]: image id, category id, score, and the box or NaN
    segmentations: TextSpans
    summaries: NDArray[np.void]  # [N] of `SUMMARY`


class _Layout(NamedTuple):
    symbols: NDArray[np.uint8]
    columns: list[int]  # for each number in turn, its place in `MaskResults.numbers`


class _OtherLayoutError(Exception):
    pass


def read_mask_results(path: Path, content: bytes | None) -> MaskResults | None:
    """None unless all results have one layout, with only the usual keys and valid run-length strings."""
    with open_json(path, content) as file:
        first = _FIRST_RESULT.match(file.read(1 << 20))
        if first is None or (layout := _layout_of(first[1], first[2])) is None:
            return None
        chunks = _find_chunks(file, first.start(1))
    if not chunks:
        return None
    # NumPy would ask for huge pages, which can take twice as long to fill once.
    text = torch.empty(chunks[-1].stop, dtype=torch.uint8).numpy()

    def read(chunk: slice) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.void]]:
        with open_json(path, content) as file:
            file.seek(chunk.start)
            if file.readinto(text[chunk].data) < chunk.stop - chunk.start:
                raise _OtherLayoutError
        numbers, spans, summaries = _parse_chunk(text[chunk], layout)
        return numbers, spans + chunk.start, summaries

    try:
        parts = map_in_threads(read, chunks)
    except (_OtherLayoutError, msgspec.DecodeError):
        return None
    numbers, spans, summaries = (np.concatenate(column) for column in zip(*parts, strict=True))
    return MaskResults(numbers, TextSpans(text, spans), summaries)


def _find_chunks(file: io.BufferedIOBase, start: int) -> list[slice]:
    """Ranges of whole results, from the first one at `start`. There are none if the file does not end like a list."""
    size = file.seek(0, os.SEEK_END)
    chunks = []
    for offset in range(start + _CHUNK_BYTES, size, _CHUNK_BYTES):
        file.seek(offset)
        if gap := BETWEEN_OBJECTS.search(file.read(min(_CHUNK_BYTES, 1 << 15))):
            chunks.append(slice(start, offset + gap.start() + 1))
            start = offset + gap.end() - 1
    offset = file.seek(max(size - 1000, start))
    end = _END_OF_LIST.search(file.read())
    return [*chunks, slice(start, offset + end.start() + 1)] if end else []


def _layout_of(before: bytes, after: bytes) -> _Layout | None:
    """From the text of a result on both sides of its segmentation."""
    symbols = _NUMBER_TEXT.sub(b"#", b"*".join([before, after]))
    keys = [key.decode() for key in re.findall(rb'"(\w+)"', symbols)]
    if sorted({*keys, "bbox"}) != sorted(_COLUMNS) or len(set(keys)) < len(keys):
        return None
    values = {"bbox": "[#,#,#,#]", "segmentation": "*"}
    expected = "{" + ",".join(f'"{key}":{values.get(key, "#")}' for key in keys) + "}"
    if re.sub(rb"[ \t\r\n]", b"", symbols) != expected.encode():
        return None
    return _Layout(np.frombuffer(symbols, np.uint8), [column for key in keys for column in _COLUMNS[key]])


def _parse_chunk(
    text: NDArray[np.uint8], layout: _Layout
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.void]]:
    """The numbers, the spans of the segmentations, and their summaries."""
    braces = np.flatnonzero(text == ord("}"))  # of a segmentation and of its result in turn
    count = len(braces) // 2
    starts = np.zeros(count, np.int64)
    copied = np.empty(len(text) + len(layout.symbols), np.uint8)
    length = _split_results(text, layout.symbols, braces, starts, copied)
    if not length:
        raise _OtherLayoutError
    spans = np.column_stack([starts, braces[::2] + 1])
    runs, sizes = rle.decode_strings(TextSpans(text, spans))
    numbers = np.full((count, 7), np.nan)
    numbers[:, layout.columns] = parse_numbers(copied[:length]).reshape(count, -1)
    ids = numbers[:, :2]
    if not sizes.all() or ids.min() < 0 or ids.max() >= 2**53:
        raise _OtherLayoutError

    summaries = np.empty(count, SUMMARY)
    write_summaries(summaries, slice(None), Decoded(np.arange(count), runs, sizes, is_rle=True))
    return numbers, spans, summaries


@compiled
def _split_results(
    text: NDArray[np.uint8],
    symbols: NDArray[np.uint8],
    braces: NDArray[np.int64],
    starts: NDArray[np.int64],
    copied: NDArray[np.uint8],
) -> int:
    """Fill `starts` with the places of the segmentations, and `copied` with the numbers, each followed by a comma.

    Returns the length of that copy, or 0 if the text does not fit the layout. Every loop stops at a closing brace,
    and a result is only begun if two of those lie ahead, so nothing is read past the text.
    """
    at = length = 0
    for result in range(len(starts)):
        commas = 0
        while IS_SPACE[text[at]] or text[at] == _COMMA:
            commas += text[at] == _COMMA
            at += 1
        if commas != min(result, 1):
            return 0
        for symbol in symbols:
            if symbol == _NUMBER:
                while IS_IN_NUMBER[text[np.uint64(at)]]:
                    copied[np.uint64(length)] = text[np.uint64(at)]
                    length += 1
                    at += 1
                copied[length] = _COMMA
                length += 1
            elif symbol == _SEGMENTATION:
                starts[result] = at
                at = braces[2 * result] + 1
            elif symbol == text[np.uint64(at)]:
                at += 1
            else:
                return 0
    return length if at == len(text) else 0
