"""The errors that a user can cause, and so can fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An argument, tensor or file is wrong or ambiguous. The message names the cause."""


class LimitError(InputError):
    """The input exceeds one of the limits in docs/guarantees.md."""


class DatasetError(RuntimeError):
    """A dataset cannot be fetched, cached or decoded."""


class MissingDataError(DatasetError, FileNotFoundError):
    """Files of a dataset are absent. A `RuntimeError` too, which is what torchvision raises."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into one line with the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        command = f'pip install ".[{extra}]"'
        raise MissingExtraError(f"{error.name} is not installed: in your aircraft_torch clone, run {command}") from None
