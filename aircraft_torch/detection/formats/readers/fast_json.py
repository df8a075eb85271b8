"""Long JSON lists into arrays, without ever holding a Python object for every item."""

import codecs
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import msgspec
import numpy as np
from numpy.typing import NDArray

_PIECE_BYTES = 1 << 19
BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*\{")
_FLOAT = b"\xcb" + bytes(8)  # 0.0 in MessagePack

# By the value of a byte.
IS_IN_NUMBER = np.isin(np.arange(256), list(b"0123456789.eE+-"))
IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n"))

_decode_floats = msgspec.json.Decoder(list[float]).decode


@dataclass(frozen=True, eq=False)
class TextSpans(Sequence[msgspec.Raw]):
    """JSON values that stay in one text, such as that of their file."""

    text: NDArray[np.uint8]
    spans: NDArray[np.int64]  # [N, 2] starts and stops

    def __post_init__(self) -> None:
        self.text.flags.writeable = False  # numba would compile a loop again for an array that differs in this

    @classmethod
    def of(cls, texts: Sequence[msgspec.Raw]) -> "TextSpans":
        """Any values in one text. If they have to be joined for that, each span ends in a zero byte."""
        if isinstance(texts, TextSpans):
            return texts
        lengths = np.fromiter(map(len, texts), np.int64, len(texts)) + 1
        stops = lengths.cumsum()
        return cls(np.frombuffer(b"\0".join([*texts, b""]), np.uint8), np.column_stack([stops - lengths, stops]))

    def total_bytes(self) -> int:
        """The length of all spans together."""
        return int((self.spans[:, 1] - self.spans[:, 0]).sum())

    def __len__(self) -> int:
        return len(self.spans)

    @overload
    def __getitem__(self, row: int) -> msgspec.Raw: ...

    @overload
    def __getitem__(self, row: slice) -> "TextSpans": ...

    def __getitem__(self, row: int | slice) -> "msgspec.Raw | TextSpans":
        if isinstance(row, slice):
            return TextSpans(self.text, self.spans[row])
        start, stop = self.spans[row]
        return msgspec.Raw(self.text[start:stop].tobytes())


def texts_at(texts: Sequence[msgspec.Raw], rows: NDArray[np.int64]) -> Sequence[msgspec.Raw]:
    """Some of the values, by the quickest way that their container has."""
    if isinstance(texts, TextSpans):
        return TextSpans(texts.text, texts.spans.take(rows, axis=0))
    if len(rows) and (np.diff(rows) == 1).all():
        return texts[rows[0] : rows[-1] + 1]
    return [texts[row] for row in rows.tolist()]


def open_json(path: Path, content: bytes | None) -> io.BufferedIOBase:
    """A stream of the JSON that is in memory, or else of the file."""
    return path.open("rb") if content is None else io.BytesIO(content)


def decode_in_pieces(path: Path, content: bytes | None, decode: Callable[[bytes], Any]) -> Iterator[Any]:
    """Decode a list of objects a few at a time, so that they stay in the processor's cache.

    A piece that is cut inside an object is not valid JSON, and then waits for more of the file.
    The places in error messages count from the start of a piece.
    """
    with open_json(path, content) as file:
        pending = file.read(_PIECE_BYTES).removeprefix(codecs.BOM_UTF8)
        while block := file.read(max(_PIECE_BYTES, len(pending))):
            if gap := BETWEEN_OBJECTS.search(block):
                try:
                    yield decode(b"".join([pending, block[: gap.start() + 1], b"]"]))
                    pending = b"".join([b"[", memoryview(block)[gap.end() - 1 :]])
                    continue
                except msgspec.ValidationError:
                    raise
                except msgspec.DecodeError:
                    pass
            pending += block
    yield decode(pending)


def parse_numbers(text: NDArray[np.uint8]) -> NDArray[np.float64]:
    """The JSON numbers of a text in which each is followed by a comma."""
    return float_rows(_decode_floats(b"".join([b"[", text[:-1].data, b"]"])), 0.0).ravel()


def float_rows(items: Sequence[Any], zeros: Any) -> NDArray[np.float64]:
    """`[N, K]`: the floats of structs that hold nothing else. `zeros` is one such struct, filled with 0.0.

    In MessagePack every float takes nine bytes, so all structs have the layout of `zeros`, and NumPy can read each
    field as a strided column. This relies on msgspec never writing a shorter float, which a test checks.
    """
    sample = msgspec.msgpack.encode(zeros)
    data = msgspec.msgpack.encode(items)
    header_bytes = len(data) - len(items) * len(sample)
    offsets = [header_bytes + found.start() + 1 for found in re.finditer(_FLOAT, sample)]
    rows = np.empty((len(items), len(offsets)))
    for column, offset in enumerate(offsets if items else ()):
        rows[:, column] = np.ndarray(len(items), ">f8", data, offset, len(sample))
    return rows
