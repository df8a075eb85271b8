"""Work on ranges of rows, in several threads on the CPU."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from aircraft_torch.utils.tensors import chunk_cuts
from aircraft_torch.utils.threads import map_in_threads

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")


def map_chunks(function: Callable[[slice], Result], costs: Tensor, budget: int) -> list[Result]:
    """A function's results for the ranges that `chunk_cuts` gives."""
    chunks = [slice(start, stop) for start, stop in pairwise(chunk_cuts(costs, budget))]
    return map_on(costs.device, function, chunks)


def map_on(device: torch.device, function: Callable[[Chunk], Result], chunks: Sequence[Chunk]) -> list[Result]:
    """A function's results in order: from threads on the CPU, and one after another on a GPU."""
    return map_in_threads(function, chunks) if device.type == "cpu" else [function(chunk) for chunk in chunks]
