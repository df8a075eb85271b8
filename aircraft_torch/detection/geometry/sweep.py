"""Find the predictions whose centre lies in a window around each object, without trying every pair.

Sort the predictions by their group (an image and a class), and then by the x of their centre. The predictions
in an object's window are then one range of that order, which two binary searches find. A last comparison drops
those whose y is outside the window.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.errors import LimitError
from aircraft_torch.utils.sorting import order_by, rising
from aircraft_torch.utils.tensors import chunk_rows, expand_ranges, take, where_true

_MAX_STRIPS = 1 << 12  # x is rounded to this many strips, so that a group and a strip fit into one integer


class PairLimit(NamedTuple):
    """A limit on pairs that grows with the predictions, so that no set is refused for its size alone."""

    fixed: int
    per_prediction: int
    what_pairs_do: str

    def check(self, pairs: int, predictions: int) -> None:
        """Raise a `LimitError` if there are too many pairs."""
        limit = self.fixed + self.per_prediction * predictions
        if pairs > limit:
            raise LimitError(
                f"more than {limit:,} pairs of a prediction and an object {self.what_pairs_do}, which is the limit "
                f"for {predictions:,} predictions: look for repeated boxes, or set max_detections"
            )


MAX_CANDIDATES = PairLimit(500_000_000, 500, "lie near each other")


class Groups(NamedTuple):
    """A number below `total` for each prediction and each object. Only rows of one group are paired."""

    pred: Tensor
    gt: Tensor
    total: int


class _Axis(NamedTuple):
    """Positions along x or along y. All are doubled, which saves a division for each centre."""

    centre: Tensor  # [N]
    window: Tensor  # [2, G], the low and high ends


class _Ranges(NamedTuple):
    """Each object's range in an order of the predictions."""

    order: Tensor  # [N]
    first: Tensor  # [G]
    length: Tensor  # [G]
    total: int


def nearby_pairs(
    pred_bounds: Tensor, gt_bounds: Tensor, window_sides: Tensor, groups: Groups
) -> Iterator[tuple[Tensor, Tensor]]:
    """Chunks of (prediction rows, object rows), in order of the objects. There is at least one chunk.

    Args:
        pred_bounds: `[N, 4]` corners, with N > 0.
        gt_bounds: `[G, 4]` float64 corners, with G > 0.
        window_sides: `[G, 2]`, the width and height of the window around each object's centre.
        groups: which rows may be paired.
    """
    predictions = pred_bounds.shape[0]
    middle = (gt_bounds[:, :2] + gt_bounds[:, 2:]).T
    # Rounding keeps order, so a centre inside a window is still inside it in the predictions' dtype.
    windows = torch.stack([middle - window_sides.T, middle + window_sides.T], dim=1).to(pred_bounds.dtype)
    x1, y1, x2, y2 = pred_bounds.unbind(1)
    along = _Axis(x1 + x2, windows[0])
    across = _Axis(y1 + y2, windows[1])

    ranges = _find_ranges(along, groups)
    if ranges.total > 16 * predictions + 1_000_000:  # the objects may stand in a column, where y is the better axis
        other_ranges = _find_ranges(across, groups)
        if other_ranges.total < ranges.total:
            ranges = other_ranges
            across = along
    MAX_CANDIDATES.check(ranges.total, predictions)
    return _pairs_inside(ranges, across)


def _find_ranges(axis: _Axis, groups: Groups) -> _Ranges:
    fits_32_bits = groups.total < 1 << 25  # 32-bit keys take half the memory
    dtype = torch.int32 if fits_32_bits else torch.int64
    strips = min(_MAX_STRIPS, ((1 << 31) - 1) // groups.total) if fits_32_bits else _MAX_STRIPS
    start, end = (min(max(bound.item(), -1e15), 1e15) for bound in axis.window.aminmax())

    def sort_key(position: Tensor, group: Tensor) -> Tensor:
        strip = (position - start).mul_(strips / max(end - start, 1e-9)).clamp_(0, strips - 1)
        return strip.to(dtype).add_(group.to(dtype), alpha=strips)

    keys = sort_key(axis.centre, groups.pred)
    order = order_by(rising(keys, groups.total * strips))
    keys = take(keys, order)
    low, high = sort_key(axis.window, groups.gt).unbind()
    first = torch.searchsorted(keys, low)
    length = torch.searchsorted(keys, high, right=True).sub_(first)
    return _Ranges(order, first, length, int(length.sum()))


def _pairs_inside(ranges: _Ranges, across: _Axis) -> Iterator[tuple[Tensor, Tensor]]:
    """The pairs in the ranges that are inside the window on the other axis too, a bounded chunk at a time."""
    cuts = []
    chunk = chunk_rows(ranges.order)
    if ranges.total > chunk:
        chunk_ends = torch.arange(chunk, ranges.total, chunk, device=ranges.length.device)
        cuts = torch.searchsorted(ranges.length.cumsum(0), chunk_ends).tolist()
    low, high = across.window.unbind()
    for start, stop in pairwise([0, *cuts, None]):
        gt_row, position = expand_ranges(ranges.first[start:stop], ranges.length[start:stop])
        if start:
            gt_row += start
        pred_row = take(ranges.order, position)
        centre = take(across.centre, pred_row)
        inside = where_true((centre >= take(low, gt_row)).logical_and_(centre <= take(high, gt_row)))
        yield take(pred_row, inside), take(gt_row, inside)
