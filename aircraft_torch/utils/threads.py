"""Work on independent chunks in several threads."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from operator import length_hint
from typing import TypeVar

import torch

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

_AHEAD_PER_THREAD = 3


def map_in_threads(function: Callable[[Chunk], Result], chunks: Iterable[Chunk], always: bool = False) -> list[Result]:
    """A function's results in order, from up to `torch.get_num_threads()` threads. The first error in order is raised.

    Threads help only if the function spends most of its time outside the GIL. An iterator's chunks are taken only
    a few ahead of the results, which bounds their memory and stops it soon after an error. Work for a single thread
    is done by the caller's, unless `always` is set.
    """
    torch_threads = torch.get_num_threads()
    threads = max(min(torch_threads, length_hint(chunks, torch_threads)), 1)
    if threads == 1 and not always:
        return [function(chunk) for chunk in chunks]
    ahead = length_hint(chunks, _AHEAD_PER_THREAD * threads)
    results = []
    waiting: deque[Future[Result]] = deque()
    # Without the initializer, every worker would start a team of threads of its own for each tensor operation.
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for chunk in chunks:
            if len(waiting) == ahead:
                results.append(waiting.popleft().result())
            waiting.append(pool.submit(function, chunk))
        return results + [future.result() for future in waiting]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)  # threads that start later take the last value that was set
