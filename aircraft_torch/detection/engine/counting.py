"""Where the protocols differ: which object a detection may take, and at which level the result counts."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aircraft_torch.detection.engine.matching import Claims, match
from aircraft_torch.detection.engine.overlaps import Overlaps
from aircraft_torch.detection.engine.ranking import Ranking
from aircraft_torch.detection.instances import Detections, Objects
from aircraft_torch.detection.levels import Level, membership
from aircraft_torch.utils.sorting import falling, order_by, rising
from aircraft_torch.utils.tensors import run_starts, take, take_columns, where_true


class Credit(NamedTuple):
    """Who counts where. Row 0 of each table is the level that holds everything."""

    claims: Claims  # with one row of objects for each level
    holds: Tensor  # [L, G] the level has to find this object
    liable: Tensor  # [L, N] this rank is a false positive of the level, unless it matches
    hit: Tensor  # [L, P] this claim is a true positive of the level
    found: Tensor  # [L, P] this claim saves one of the level's objects from being a miss


def credit_by_coco(
    detections: Detections,
    objects: Objects,
    ranking: Ranking,
    overlaps: Overlaps,
    floors: Tensor,
    levels: tuple[Level, ...],
) -> Credit:
    """Each level is matched anew, with the objects of other levels as a last resort that earns nothing."""
    holds = membership(objects.pixels, levels, whole_pixels=False).logical_and_(objects.counted)
    claims = match(overlaps, floors, ~holds, objects.crowd)
    hit = take_columns(pad(holds, (0, 1)), claims.object)
    sizes = detections.boxes.area() if detections.pixels is None else detections.pixels
    liable = membership(take(sizes, ranking.row), levels, whole_pixels=False)
    return Credit(claims, holds, liable, hit, hit)


def credit_by_pixels(
    detections: Detections,
    objects: Objects,
    ranking: Ranking,
    overlaps: Overlaps,
    floors: Tensor,
    levels: tuple[Level, ...],
    fills: Tensor,
) -> Credit:
    """One matching serves all levels. A detection counts at its own pixel count, and a miss at the object's.

    A bare box has no pixel count. As a true positive it takes its object's, so that a loose or tight box does not
    move it to another level. As a false positive it counts its area times its class's fill in `fills`.
    """
    counted = objects.counted
    claims = match(_best_and_crowds(overlaps, objects.crowd), floors, objects.crowd[None], ~counted)
    taken = claims.object[0]

    as_hit = take(pad(objects.pixels, (0, 1)), taken)
    as_false = take(fills, detections.label).mul_(detections.boxes.area())
    if detections.pixels is not None and detections.sized is not None:
        row = take(ranking.row, claims.detection)
        as_hit = torch.where(take(detections.sized, row), take(detections.pixels, row), as_hit)
        as_false = torch.where(detections.sized, detections.pixels, as_false)

    holds = membership(objects.pixels, levels, whole_pixels=True).logical_and_(counted)
    found = take_columns(pad(holds, (0, 1)), taken)
    hit = membership(as_hit, levels, whole_pixels=True).logical_and_(found[0])
    liable = membership(take(as_false, ranking.row), levels, whole_pixels=True)
    return Credit(claims._replace(object=taken.expand_as(hit)), holds, liable, hit, found)


def _best_and_crowds(overlaps: Overlaps, crowd: Tensor) -> Overlaps:
    """A detection whose best object is taken has no second choice but a crowd."""
    keep = take(crowd, overlaps.object)
    single = where_true(~keep)
    keep.scatter_(0, single, run_starts(take(overlaps.detection, single)))
    return overlaps.select(where_true(keep))


def median_fills(objects: Objects, classes: int) -> Tensor:
    """`[C]`: the lower median share of its box that an object covers; of all objects for a class with none."""
    area = objects.boxes.area()
    rows = where_true(objects.counted & (area > 0))
    if not rows.shape[0]:
        return objects.pixels.new_ones(classes)
    fill, label = take(objects.pixels / area, rows), take(objects.label, rows)
    count = torch.bincount(label, minlength=classes)
    middle = (count.cumsum(0) - (count + 1) // 2).clamp_(max=rows.shape[0] - 1)
    medians = take(fill, take(order_by(rising(label, classes), falling(fill)), middle))
    return torch.where(count > 0, medians, fill.median())
