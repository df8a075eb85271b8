"""Size levels: named ranges of pixel counts."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.errors import InputError, LimitError

MAX_LEVELS = 100

LevelsArgument = Sequence[float] | Mapping[str, Sequence[float]]


class Level(NamedTuple):
    """A range of pixel counts."""

    name: str
    low: float
    high: float


def parse_levels(levels: LevelsArgument) -> tuple[Level, ...]:
    """Read a list of edges, or a mapping from a name to `(low, high)`."""
    try:
        if isinstance(levels, Mapping):
            parsed = [Level(str(name), float(low), float(high)) for name, (low, high) in levels.items()]
        else:
            inner = [float(edge) for edge in levels if edge not in (0, math.inf)]
            parsed = [Level(f"{low:.15g}_{high:.15g}", low, high) for low, high in pairwise([0.0, *inner, math.inf])]
    except (TypeError, ValueError):
        parsed = []
    if not parsed or isinstance(levels, str) or not all(0 <= level.low < level.high for level in parsed):
        raise InputError(f"levels must be rising edges, or map names to (low, high) with 0 <= low < high: {levels!r}")
    if len(parsed) > MAX_LEVELS:
        raise LimitError(f"{len(parsed):,} levels are past the limit of {MAX_LEVELS}")
    return tuple(parsed)


def membership(sizes: Tensor, levels: Sequence[Level], *, whole_pixels: bool) -> Tensor:
    """Which sizes each level holds, as `[1 + levels, N]` bools. Row 0 is the level that holds everything.

    With `whole_pixels`, sizes are rounded and the upper end is open; without, both ends are closed.
    """
    if whole_pixels:
        sizes = sizes.round()
    inside = torch.ones(1 + len(levels), sizes.shape[0], dtype=torch.bool, device=sizes.device)
    below = torch.lt if whole_pixels else torch.le
    for row, (_, low, high) in zip(inside.unbind()[1:], levels, strict=True):
        if low > 0:
            torch.ge(sizes, low, out=row)
        if high < math.inf:
            row.logical_and_(below(sizes, high))
    return inside
