"""Work on independent chunks in several threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from operator import length_hint
from typing import TypeVar

import torch

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Chunk], Result], chunks: Iterable[Chunk]) -> list[Result]:
    """A function's results in order, from up to `torch.get_num_threads()` threads. The first error in order is raised.

    Threads help only if the function spends most of its time outside the GIL. They start on the first chunks
    while an iterator still makes the later ones.
    """
    torch_threads = torch.get_num_threads()
    threads = min(torch_threads, length_hint(chunks, torch_threads))
    if threads <= 1:
        return [function(chunk) for chunk in chunks]
    # Without the initializer, every worker would start a team of threads of its own for each tensor operation.
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return list(pool.map(function, chunks))
    finally:
        torch.set_num_threads(torch_threads)  # threads that start later take the last value that was set
