"""What the readers of text share: the place of a row, and a fast way through files whose columns are fixed."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.records import ImageInfo, ReadRequest
from aircraft_torch.utils.columns import Columns
from aircraft_torch.utils.files import decode_text
from aircraft_torch.utils.folders import FileList
from aircraft_torch.utils.plain_rows import NotPlainError, parse_plain, with_single_spaces
from aircraft_torch.utils.text_table import TextTable

_BLOCK_BYTES = 1 << 20
_SPECIAL = b'\t;|,"#\x1a'  # other separators, decimal commas, quotes, comments and an old mark for the end of a file


@dataclass(frozen=True)
class Places:
    """Where the rows of some files are, once they are joined. Calling it with a row gives the words for a message."""

    files: Sequence[Path]
    lines: Sequence[Sequence[int]]  # for each file, the line of each row

    @property
    def file_of_row(self) -> NDArray[np.int64]:
        """`[N]` positions in `files`."""
        return np.arange(len(self.files)).repeat([len(lines) for lines in self.lines])

    def __call__(self, row: int) -> str:
        """The file and the line."""
        starts = np.cumsum([0, *map(len, self.lines)])
        file = int(starts.searchsorted(row, "right")) - 1
        return f"{self.files[file]}, line {self.lines[file][row - starts[file]]}"


def images_of_files(request: ReadRequest) -> list[ImageInfo]:
    """An image for each file, which is named after it."""
    return [ImageInfo(name) for name in request.files.stems()]


def table_of(file: Path, columns: Sequence[str], min_cells: int) -> TextTable:
    """A file with fixed columns. A header is skipped like a title."""
    return TextTable(file, min_cells, dict(zip(columns, columns, strict=True)))


def plain_columns(
    files: FileList, names: Sequence[str], numeric: Collection[str], separator: str | None = None
) -> tuple[Columns, Places] | None:
    """The rows of all files at once, if each line is a row that `parse_plain` can read. Otherwise None.

    The places, and not the columns, know each row's file and line. This is many times faster than a `TextTable`
    for each file.
    """
    counts: list[int] = []
    columns = parse_plain(files[0], _blocks(files, separator, counts), separator, names, numeric)
    if columns is None or len(columns.lines) != sum(counts):
        return None
    return columns, Places(files, [range(1, count + 1) for count in counts])


def plain_numbers(files: FileList) -> tuple[NDArray[np.float64], NDArray[np.int64], Places] | None:
    """`plain_columns` for rows of any length that hold only numbers: all numbers, and how many each row has."""
    counts: list[int] = []
    lengths = []

    def one_number_a_line(block: bytes) -> bytes:
        text = np.frombuffer(block, np.uint8)
        is_gap = text <= ord(" ")
        if is_gap[0] or (is_gap[1:] & is_gap[:-1]).any():
            block = with_single_spaces(block)
            text = np.frombuffer(block, np.uint8)
        spaces = np.flatnonzero(text == ord(" "))
        spaces_before_end = spaces.searchsorted(np.flatnonzero(text == ord("\n")))
        lengths.append(np.diff(spaces_before_end, prepend=0, append=len(spaces)) + 1)
        return block.replace(b" ", b"\n")

    columns = parse_plain(files[0], map(one_number_a_line, _blocks(files, None, counts)), ",", ["value"], ["value"])
    if columns is None:
        return None
    places = Places(files, [range(1, count + 1) for count in counts])
    return columns.numbers("value")[0], np.concatenate(lengths), places


def _blocks(files: FileList, separator: str | None, counts: list[int]) -> Iterator[bytes]:
    """The lines of neighbouring files. Each file's number of lines is added to `counts`."""
    special = _SPECIAL.replace((separator or "").encode(), b"")
    for contents in _in_groups(files.contents()):
        texts = _as_plain_texts(contents)
        counts.extend(text.count(b"\n") + 1 if text else 0 for text in texts)
        block = b"\n".join(filter(None, texts))
        if any(character in block for character in special):
            raise NotPlainError
        if block:
            yield block


def _in_groups(contents: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Neighbouring files that together fill a block."""
    group = []
    size = 0
    for content in contents:
        group.append(content)
        size += len(content)
        if size >= _BLOCK_BYTES:
            yield group
            group = []
            size = 0
    yield group


def _as_plain_texts(contents: list[bytes]) -> list[bytes]:
    """What `read_text` makes of some files, in UTF-8 again, and without the white space at their ends."""
    joined = b"".join(contents)
    if joined.isascii() and b"\r" not in joined:
        return [content.rstrip() for content in contents]
    try:
        return [decode_text(content).rstrip().encode() for content in contents]
    except UnicodeDecodeError:
        raise NotPlainError from None
