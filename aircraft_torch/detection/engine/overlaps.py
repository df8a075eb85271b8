"""Find the (detection, object) pairs whose IoU reaches a floor, without trying every pair.

Two boxes with an IoU of t have centres at most (1 - t) / 2t of the object's width apart, and
likewise in height. So each object has a window in which a detection's centre must lie. With the
detections sorted by (image, class, centre), the window is one range of them.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.geometry.boxes import paired_iou
from aircraft_torch.detection.instances import Detections, Objects
from aircraft_torch.errors import LimitError
from aircraft_torch.utils.sorting import order_by, rising
from aircraft_torch.utils.tensors import chunk_rows, expand_ranges, take, where_true

# Each limit is a fixed allowance and a further one for each detection, so that no set is refused for its size alone.
MAX_OVERLAPS = (5_000_000, 10)
MAX_CANDIDATES = (500_000_000, 500)

_STRIPS = 1 << 12  # centres are sorted to this resolution at best


class Overlaps(NamedTuple):
    """Pairs of rows with their float64 IoU."""

    detection: Tensor
    object: Tensor
    iou: Tensor

    def select(self, rows: Tensor) -> "Overlaps":
        """The pairs at some rows."""
        return Overlaps(take(self.detection, rows), take(self.object, rows), take(self.iou, rows))


class _Axis(NamedTuple):
    """Along x or y: the detections' doubled centres, and the objects' windows for them."""

    centre: Tensor  # [N]
    window: Tensor  # [2, G], low and high


class _Sweep(NamedTuple):
    """Each object's range in an order of the detections."""

    order: Tensor
    first: Tensor
    length: Tensor
    total: int
    across: _Axis


def find_overlaps(detections: Detections, objects: Objects, images: int, classes: int, floor: float) -> Overlaps:
    """All pairs of one image and class with an IoU of at least `floor`, in object order. Labels are below `classes`."""
    count = detections.label.shape[0]
    if not count or not objects.label.shape[0]:
        return Overlaps(objects.label[:0], objects.label[:0], objects.pixels[:0])
    x, y = _axes(detections.boxes.corners, objects.boxes.corners, floor)
    sweep = _sweep(x, y, detections, objects, images, classes)
    if sweep.total > 16 * count + 1_000_000:  # the objects may stand in a column
        sweep = min(sweep, _sweep(y, x, detections, objects, images, classes), key=lambda option: option.total)
    _check_limit(sweep.total, count, MAX_CANDIDATES, "lie near each other")

    found, total = [], 0
    for detection, thing in _candidates(sweep):
        iou = paired_iou(detections.boxes.select(detection), objects.boxes.select(thing), take(objects.crowd, thing))
        found.append(Overlaps(detection, thing, iou).select(where_true(iou >= floor)))
        total += found[-1].iou.shape[0]
        _check_limit(total, count, MAX_OVERLAPS, "overlap")
    return found[0] if len(found) == 1 else Overlaps(*map(torch.cat, zip(*found, strict=True)))


def _axes(detections: Tensor, objects: Tensor, floor: float) -> tuple[_Axis, _Axis]:
    # A detection that is mostly inside a crowd has its centre anywhere in it, so the reach is at least the whole box.
    reach = max(1.0, (1 - floor) / max(floor, 1e-30)) * (1 + 1e-6)
    low, high = objects.T.double().contiguous().split(2)
    middle, margin = low + high, (high - low).mul_(reach)
    # Rounding keeps order, so a centre inside a window is still inside it in the detections' type.
    across, down = torch.stack([middle - margin, middle + margin], dim=1).to(detections.dtype).unbind()
    x1, y1, x2, y2 = detections.unbind(1)
    return _Axis(x1 + x2, across), _Axis(y1 + y2, down)


def _sweep(along: _Axis, across: _Axis, detections: Detections, objects: Objects, images: int, classes: int) -> _Sweep:
    groups = images * classes
    narrow = groups < 1 << 25  # then (image, class, strip) fits 32 bits, which halves the memory
    dtype, strips = (torch.int32, min(_STRIPS, ((1 << 31) - 1) // groups)) if narrow else (torch.int64, _STRIPS)
    start, end = (min(max(bound.item(), -1e15), 1e15) for bound in along.window.aminmax())

    def key(centre: Tensor, rows: Detections | Objects) -> Tensor:
        strip = (centre - start).mul_(strips / max(end - start, 1e-9)).clamp_(0, strips - 1)
        return strip.to(dtype).add_(rows.label.to(dtype), alpha=strips).add_(rows.image, alpha=strips * classes)

    keys = key(along.centre, detections)
    order = order_by(rising(keys, groups * strips))
    keys = take(keys, order)
    low, high = key(along.window, objects).unbind()
    first = torch.searchsorted(keys, low)
    length = torch.searchsorted(keys, high, right=True).sub_(first)
    return _Sweep(order, first, length, int(length.sum()), across)


def _candidates(sweep: _Sweep) -> Iterator[tuple[Tensor, Tensor]]:
    """(detection, object) rows with the centre inside the window on both axes, a bounded chunk at a time."""
    cuts, chunk = [], chunk_rows(sweep.order)
    if sweep.total > chunk:
        marks = torch.arange(chunk, sweep.total, chunk, device=sweep.length.device)
        cuts = torch.searchsorted(sweep.length.cumsum(0), marks).tolist()
    low, high = sweep.across.window.unbind()
    for start, stop in pairwise([0, *cuts, None]):
        thing, slot = expand_ranges(sweep.first[start:stop], sweep.length[start:stop])
        if start:
            thing += start
        detection = take(sweep.order, slot)
        centre = take(sweep.across.centre, detection)
        near = where_true((centre >= take(low, thing)).logical_and_(centre <= take(high, thing)))
        yield take(detection, near), take(thing, near)


def _check_limit(pairs: int, detections: int, allowance: tuple[int, int], verb: str) -> None:
    limit = allowance[0] + allowance[1] * detections
    if pairs > limit:
        raise LimitError(
            f"more than {limit:,} pairs of a detection and an object {verb}, the limit for {detections:,} detections: "
            "look for repeated boxes, or set max_detections"
        )
