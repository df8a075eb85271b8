"""Long JSON lists into arrays, without ever holding a Python object for every item."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

_PIECE = 1 << 17  # bytes
_SEAM = re.compile(rb"\}\s*,\s*\{")
_FLOAT = b"\xcb" + bytes(8)  # 0.0 in MessagePack


def decode_in_pieces(path: Path, decode: Callable[[bytes], Any]) -> Iterator[Any]:
    """Decode a list of objects a few at a time, so that they stay in the processor's cache.

    A piece that is cut inside an object is not valid JSON, and then waits for more of the file.
    The places in error messages count from the start of a piece.
    """
    with path.open("rb") as file:
        pending = file.read(_PIECE).removeprefix(codecs.BOM_UTF8)
        while block := file.read(max(_PIECE, len(pending))):
            if seam := _SEAM.search(block):
                try:
                    yield decode(b"".join([pending, block[: seam.start() + 1], b"]"]))
                    pending = b"".join([b"[", memoryview(block)[seam.end() - 1 :]])
                    continue
                except msgspec.ValidationError:
                    raise
                except msgspec.DecodeError:
                    pass
            pending += block
    yield decode(pending)


def float_rows(items: Sequence[Any], zeros: Any) -> NDArray[np.float64]:
    """`[N, K]`: the floats of structs that hold nothing else. `zeros` is one such struct, filled with 0.0.

    MessagePack gives all of them one layout, which NumPy reads far faster than it reads Python objects.
    """
    sample, data = msgspec.msgpack.encode(zeros), msgspec.msgpack.encode(items)
    start, places = len(data) - len(items) * len(sample), [found.start() + 1 for found in re.finditer(_FLOAT, sample)]
    rows = np.empty((len(items), len(places)))
    for column, place in enumerate(places if items else ()):
        rows[:, column] = np.ndarray(len(items), ">f8", data, start + place, len(sample))
    return rows
