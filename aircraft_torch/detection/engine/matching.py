"""Greedy matching of detections to objects, for all thresholds and levels at once.

The rule is sequential: by falling score, each detection takes the best object that is still
free. *Deferred acceptance* reaches the same result in a few parallel rounds. Every detection
asks for its first choice; every object keeps the best-ranked detection that has asked so far;
the refused and the displaced ask for their next choice. All objects rank detections alike, so
the best detection is never displaced, the second only by the best, and so on: that is the
greedy result.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.engine.overlaps import Overlaps
from aircraft_torch.utils.sorting import falling, order_by, rising
from aircraft_torch.utils.tensors import expand_ranges, positions, take, take_columns, where_true

# Seats whose holder no detection can displace: one refuses all who ask, the other has room for all.
_CLOSED, _OPEN = -1, -2


class Claims(NamedTuple):
    """The (threshold, detection) pairs that might match, in that order, and what each got at each level."""

    threshold: Tensor  # [P] index of the threshold
    detection: Tensor  # [P] rank
    object: Tensor  # [L, P] the object's row, or the number of objects for none


class _Choices(NamedTuple):
    """For each detection that overlaps anything, its range in the sorted overlaps."""

    first: Tensor
    length: Tensor


def by_preference(overlaps: Overlaps, detections: int) -> Overlaps:
    """Sort overlaps that are in object order by rank, then falling IoU, then the later object first."""
    order = order_by(rising(overlaps.detection.flip(0), detections), falling(overlaps.iou.flip(0)))
    return overlaps.select(order.shape[0] - 1 - order)


def match(overlaps: Overlaps, floors: Tensor, last_resort: Tensor, shared: Tensor) -> Claims:
    """Match detections to objects.

    Args:
        overlaps: pairs of a rank and an object, sorted by `by_preference`.
        floors: `[T]`, the least IoU that passes each threshold.
        last_resort: `[L, G]`, at each level the objects that are taken only if no other is to be had.
        shared: `[G]`, the objects that any number of detections may take.
    """
    rank, count = overlaps.detection.unique_consecutive(return_counts=True)
    choices = _Choices(count.cumsum(0).sub_(count), count)
    favourite, floor = take(overlaps.object, choices.first), floors[:, None]
    runner_up = take(overlaps.iou, choices.first + (count > 1)).mul_(count > 1)  # the second-best IoU, or 0

    committed = (runner_up < floor).logical_and_(~take(shared, favourite))
    hopeful = _drop_duplicates(take(overlaps.iou, choices.first) >= floor, committed, favourite, shared.shape[0])
    claim = where_true(hopeful)
    threshold = claim.div(max(rank.shape[0], 1), rounding_mode="trunc")
    claimant = claim.sub_(threshold, alpha=rank.shape[0])
    won = take(favourite, claimant).repeat(last_resort.shape[0], 1)

    # An object is disputed up to the highest IoU at which one of its detections still has a second choice.
    # Above that, the one claim that is left on it wins it at every level.
    doubt = runner_up.repeat_interleave(count, output_size=overlaps.iou.shape[0])
    dispute = take(doubt.new_zeros(shared.shape[0]).scatter_reduce_(0, overlaps.object, doubt, "amax"), favourite)
    rows = where_true(take(dispute, claimant) >= take(floors, threshold))
    if rows.shape[0]:
        involved = dispute > 0
        some = where_true(involved)
        rivals = _Choices(take(choices.first, some), take(count, some))
        rival = take(involved.cumsum(0) - 1, take(claimant, rows))
        settled = _settle(overlaps, rivals, rival, take(threshold, rows), floors, last_resort, shared)
        won.scatter_(1, rows.expand_as(settled), settled)
    return Claims(threshold, take(rank.long(), claimant), won)


def _drop_duplicates(passes: Tensor, committed: Tensor, favourite: Tensor, objects: int) -> Tensor:
    """Among the `committed` detections, whose favourite is all they can take, only the first to pass can get it.

    The masks are `[T, D]`, for the D detections that overlap anything.
    """
    lead = torch.arange(favourite.shape[0], 0, -1, dtype=torch.int32, device=passes.device)
    bid = lead * (passes & committed)
    best = bid.new_zeros(passes.shape[0], objects).scatter_reduce_(1, favourite.expand_as(bid), bid, "amax")
    return (take_columns(best, favourite) == bid).logical_or_(~committed).logical_and_(passes)


def _settle(
    overlaps: Overlaps,
    rivals: _Choices,
    rival: Tensor,
    threshold: Tensor,
    floors: Tensor,
    last_resort: Tensor,
    shared: Tensor,
) -> Tensor:
    """The object, `[L, P]`, that each of P claims gets. Claim p is by detection `rival[p]` at `threshold[p]`."""
    (levels, objects), claims = last_resort.shape, rival.shape[0]
    wanted, iou, first = _wish_lists(overlaps, rivals, last_resort)

    # An object has one seat for each level and threshold. "No object" is an object with room for all.
    used = shared.new_zeros(objects + 1).index_fill_(0, wanted[0], True)
    thing = where_true(used)
    seat = take(used.cumsum(0) - 1, wanted.view(-1))
    roomy = take(torch.cat([shared, shared.new_ones(1)]), thing)
    vacant = torch.where(roomy, _OPEN, levels * claims).repeat(levels * floors.shape[0])

    level = positions(last_resort)[:, None]
    wish = (take(first, rival) + level * wanted.shape[1]).view(-1)
    hall = (threshold + level * floors.shape[0]).mul_(thing.shape[0]).view(-1)
    _defer_acceptance(wish, hall, take(floors, threshold).repeat(levels), seat, iou.view(-1), vacant)
    return take(wanted.view(-1), wish).view(levels, claims)


def _wish_lists(overlaps: Overlaps, rivals: _Choices, last_resort: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each rival's choices at each level, best first and ending in "no object".

    Returns their objects and IoUs, both `[L, W]`, and the column at which each rival's list starts.
    """
    levels, objects = last_resort.shape
    owner, pair = expand_ranges(*rivals)
    thing, ends = take(overlaps.object, pair), positions(rivals.first)
    tier = torch.cat([take_columns(last_resort, thing) + 3 * owner, (3 * ends + 2).expand(levels, -1)], dim=1)
    order = tier.argsort(dim=1, stable=True).view(-1)
    wanted = torch.cat([thing, torch.full_like(ends, objects)])
    iou = torch.cat([take(overlaps.iou, pair), overlaps.iou.new_ones(ends.shape[0])])
    first = rivals.length.cumsum(0).sub_(rivals.length).add_(ends)
    return take(wanted, order).view(levels, -1), take(iou, order).view(levels, -1), first


def _defer_acceptance(wish: Tensor, hall: Tensor, floor: Tensor, seat: Tensor, iou: Tensor, vacant: Tensor) -> None:
    """Advance each claim's `wish` until it rests on the choice that the claim gets. The lower claim wins a seat.

    A round touches only the claims that move, so a long chain of displacements costs little for each link.
    """
    nobody, closed = wish.shape[0], vacant.shape[0]
    holder = torch.cat([vacant, vacant.new_full((1,), _CLOSED)])
    moving = positions(wish)
    while moving.shape[0]:
        choice = take(wish, moving)
        asked = take(hall, moving).add_(take(seat, choice))
        asked.masked_fill_(take(iou, choice) < take(floor, moving), closed)
        before = take(holder, asked)
        after = take(holder.scatter_reduce_(0, asked, moving, "amin"), asked)
        # Each request leaves one claim without a seat at most: itself, or the one that it displaced.
        unseated = torch.where(after == moving, before, moving)
        moving = take(unseated, where_true((unseated != nobody).logical_and_(after != _OPEN)))
        wish.index_add_(0, moving, torch.ones_like(moving))
