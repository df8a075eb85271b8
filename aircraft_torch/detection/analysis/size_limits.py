"""The range of object sizes in which a detector reaches a target recall.

Sort the objects by size. Give each one that was found `1 - target`, and each one that was missed `-target`.
A run of objects then has a positive sum exactly when its recall is above the target, and the run with the
greatest sum is the range that the detector sees. With a target of 0.5:

    pixels     9    16    25    36    49    64    81
    found      no   yes   no    no    yes   yes   yes
    gain      -0.5  0.5  -0.5  -0.5   0.5   0.5   0.5     the best run starts at 49

Chance alone makes such runs, so an end of the run is called a limit only if the objects beyond it clearly
fall short of the target. docs/reports.md states the tests.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import embedding_bag

from aircraft_torch.detection.analysis.size_bins import (
    MIN_OBJECTS,
    SizedObjects,
    correlation_within_images,
    split_into_bins,
)

_RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 50


class SeenRange(NamedTuple):
    """The objects `[start, stop)` of a `SizedObjects`. An end that is not an end of the whole set is a limit."""

    start: int
    stop: int
    best_run: tuple[int, int]  # the same, before the ends that could be chance were moved out
    searched: tuple[int, int]  # the objects among which that is the best run


def find_seen_range(objects: SizedObjects, target: float, confidence: float) -> SeenRange | None:
    """The sizes at which recall reaches `target`, or None if there are none that clearly do."""
    gains = _gains(objects, target)
    start, stop = _best_run(objects, gains)
    if start == stop:
        return None
    correlation = correlation_within_images(split_into_bins(objects, [start, stop]))
    # The likelihood ratio that a test needs: 40 for a confidence of 0.95, as there are two ends to test.
    # A run that could have started anywhere needs N times as much.
    needed = math.log(2 / (1 - confidence))
    needed_anywhere = needed + math.log(objects.total)

    def shortfall(first: int, last: int) -> float:
        return _log_evidence(objects.between(first, last), target, correlation, above=False)

    # A run may bridge sizes that are clearly missed. Then only the better side of that gap is seen throughout.
    low, high = 0, objects.total
    while True:
        gap_start, gap_stop = (start + end for end in _best_run(objects.between(start, stop), -gains[start:stop]))
        if shortfall(gap_start, gap_stop) < needed_anywhere:
            break
        if gains[start:gap_start].sum() > gains[gap_stop:stop].sum():
            high = gap_stop
        else:
            low = gap_start
        start, stop = (low + end for end in _best_run(objects.between(low, high), gains[low:high]))

    best_run = start, stop
    if low == 0 and shortfall(0, start) < needed:
        start = 0
    if high == objects.total and shortfall(stop, high) < needed:
        stop = high

    # Some run reaches the target by luck even where recall is too low at every size. So unless the whole set
    # reaches it, the range has to prove itself. No number of objects can prove a recall of 100%, so a long run
    # without a false negative is accepted too.
    overall = objects.found.mean()
    seen = objects.between(start, stop)
    is_interior = start > 0 and stop < objects.total
    is_proven = _log_evidence(seen, target, correlation, above=True) >= (needed_anywhere if is_interior else needed)
    is_long = seen.total >= MIN_OBJECTS and -seen.total * math.log(overall) >= needed_anywhere
    is_flawless = is_long and seen.found.all()
    return SeenRange(start, stop, best_run, (low, high)) if overall >= target or is_proven or is_flawless else None


def _gains(objects: SizedObjects, target: float) -> NDArray[np.float64]:
    """A found object gains a little even at a target of 1, so that the longest of equally good runs is the best."""
    return objects.found.astype(np.float64) - target * (1 - 1e-9)


def _size_starts(objects: SizedObjects) -> NDArray[np.int64]:
    """Where each distinct size starts. A limit cannot lie between two objects of one size."""
    return np.flatnonzero(np.diff(objects.pixels, prepend=-1))


def _best_run(objects: SizedObjects, gains: NDArray[np.float64]) -> tuple[int, int]:
    """The objects `[start, stop)` with the greatest sum of gains. The range is empty if no sum is positive."""
    starts = _size_starts(objects)
    first, last = _maximum_subarray(np.add.reduceat(gains, starts)[None])
    edges = np.append(starts, objects.total)
    return int(edges[first[0]]), int(edges[last[0]])


def _maximum_subarray(values: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each row of `[R, S]`, the columns `[first, last)` with the greatest sum, without zeros at either end."""
    total = np.pad(values, ((0, 0), (1, 0))).cumsum(1)
    lowest_so_far = np.minimum.accumulate(total, axis=1)
    last = (total - lowest_so_far).argmax(1)
    columns = np.arange(total.shape[1])
    first = (columns * ((total == lowest_so_far) & (columns <= last[:, None]))).max(1)
    return first, last


def _log_evidence(objects: SizedObjects, target: float, correlation: float, *, above: bool) -> float:
    """The log likelihood ratio of "recall is above (or below) the target" against "it is at the target".

    The ratio is averaged over the other recalls, which makes it a martingale. So if there is no such effect, it
    passes 1 / p with a probability of at most p, even when the data chooses where the run ends (Ville's inequality).
    """
    if not objects.total:
        return 0.0
    target = min(target, 1 - 1e-9)
    count = objects.independent_objects(correlation)
    found = count * objects.found.mean()
    others = np.linspace(target, 1.0 if above else 0.0, 201)[1::2]
    log_ratios = found * np.log(others / target) + (count - found) * np.log((1 - others) / (1 - target))
    return float(np.logaddexp.reduce(log_ratios) - math.log(len(others)))


class LimitIntervals(NamedTuple):
    """The low and high end of each limit's interval, in pixels. An end that the data does not bound is None."""

    lower_limit: tuple[int | None, int | None]
    upper_limit: tuple[int | None, int | None]


def bootstrap_limits(objects: SizedObjects, seen: SeenRange, target: float, confidence: float) -> LimitIntervals:
    """Percentile intervals for both limits, from resampling whole images.

    In a resample, a limit is only known to lie between the last object outside the run and the first one inside.
    The ends of an interval use the outer of those two sizes.
    """
    objects = objects.between(*seen.searched)
    starts = _size_starts(objects)
    sizes = objects.pixels[starts].astype(np.float64)
    image = torch.from_numpy(np.unique(objects.image, return_inverse=True)[1])
    images = int(image.max()) + 1
    gains = torch.from_numpy(_gains(objects, target))
    rng = np.random.default_rng(0)

    brackets = []
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        draws = rng.integers(images, size=(_RESAMPLES_AT_ONCE, images))
        weights = np.stack([np.bincount(row, minlength=images) for row in draws], axis=1).astype(np.float64)
        # For each size and resample, this sums the gains of the objects times the weights of their images.
        by_size = embedding_bag(
            image, torch.from_numpy(weights), torch.from_numpy(starts), mode="sum", per_sample_weights=gains
        )
        brackets.append(_bracket_limits(by_size.numpy().T, sizes))
    below, smallest, largest, beyond = np.concatenate(brackets, axis=1)

    def interval(lows: NDArray[np.float64], highs: NDArray[np.float64]) -> tuple[int | None, int | None]:
        low = np.quantile(lows, (1 - confidence) / 2, method="lower")
        high = np.quantile(highs, (1 + confidence) / 2, method="higher")
        return int(low) if np.isfinite(low) else None, int(high) if np.isfinite(high) else None

    return LimitIntervals(interval(below + 1, smallest), interval(largest, beyond - 1))


def _bracket_limits(gains: NDArray[np.float64], sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    """`[4, R]` from `[R, S]` gains: the size before each row's best run, its first, its last, and the one after."""
    first, last = _maximum_subarray(gains)
    columns = np.arange(len(sizes))
    drawn = gains != 0
    below = np.where(drawn & (columns < first[:, None]), sizes, -np.inf).max(1)
    beyond = np.where(drawn & (columns >= last[:, None]), sizes, np.inf).min(1)
    brackets = np.stack([below, sizes[first], sizes[last - 1], beyond])
    nothing_seen = np.array([[-np.inf], [np.inf], [-np.inf], [np.inf]])
    return np.where(first < last, brackets, nothing_seen)
