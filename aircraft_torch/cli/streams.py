"""A standard stream that cannot end a command early."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

_ASCII_SPELLING = str.maketrans({"×": "x", "–": "-", "−": "-", "…": "...", "≥": ">=", "≤": "<=", "±": "+/-"})


class TolerantStream:
    """Lets the work go on when a reader such as `head` has left, or when the terminal lacks a character."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Write at once, so that an error shows in the exit status and not when Python shuts down."""
        with self._discarding_after_error():
            self._stream.write(_encodable(text, self._stream.encoding or "utf-8"))
            self._stream.flush()
        return len(text)

    def flush(self) -> None:
        """Flush what other code wrote straight to the underlying stream."""
        with self._discarding_after_error():
            self._stream.flush()

    @contextmanager
    def _discarding_after_error(self) -> Iterator[None]:
        """Send all further output to the null device. A closed pipe is the reader's choice; a full disk is an error."""
        try:
            yield
        except OSError as error:
            null_device = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_device, self._stream.fileno())
            os.close(null_device)
            if not isinstance(error, BrokenPipeError):
                raise


def _encodable(text: str, encoding: str) -> str:
    """The text itself if the encoding can hold it. Otherwise symbols are spelt in ASCII, and the rest is escaped."""
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII_SPELLING).encode(encoding, "backslashreplace").decode(encoding)
    return text
