"""Average precision for every (level, threshold, class) at once.

The curves are laid end to end, and only their true positives are visited. The false positives
before one are the level's detections so far, less the few of them that matched: two running
totals. Resampling the images changes the totals, and not the places at which they are read.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aircraft_torch.detection.engine.counting import Credit
from aircraft_torch.detection.engine.ranking import Ranking
from aircraft_torch.detection.instances import Detections, Objects
from aircraft_torch.utils.tensors import (
    positions,
    run_starts,
    running_total,
    send,
    take,
    take_columns,
    where_true,
)

_RECALL_GRID = np.linspace(0, 1, 101)


class Scores(NamedTuple):
    """`[L, T, C]` tables. `ap` and `recall` are NaN where a class is left out of a level."""

    ap: Tensor
    recall: Tensor
    objects: Tensor
    tp: Tensor
    fp: Tensor
    fn: Tensor


class _Tally(NamedTuple):
    """A running total over ranks or claims. It may wrap around 32 bits; its differences, which are used, do not."""

    through: Tensor  # in the shape of what is counted: up to and including each place
    before: Tensor  # [L, T or 1, C], before each curve
    within: Tensor  # the same shape, within each curve


def class_mean(table: Tensor) -> Tensor:
    """`[L]` means of an `[L, T, C]` table: over the classes that count, then over thresholds."""
    return table.nanmean(2).nanmean(1)


class Curves:
    """The precision-recall curves of one matching.

    With `by_pixels`, equal scores are one point and AP is the area under the curve. Without, AP is
    the mean precision at COCO's 101 recalls.
    """

    def __init__(
        self,
        detections: Detections,
        objects: Objects,
        ranking: Ranking,
        credit: Credit,
        thresholds: int,
        by_pixels: bool,
    ) -> None:
        self._detections, self._objects, self._ranking, self._credit = detections, objects, ranking, credit
        claims, (levels, ranks), classes = credit.claims, credit.liable.shape, ranking.class_start.shape[0] - 1
        self._by_pixels, self._shape = by_pixels, (levels, thresholds, classes)
        self._excused = take_columns(credit.liable, claims.detection).logical_and_(
            claims.object < objects.label.shape[0]
        )
        self._hits = where_true(credit.hit)
        self._ties = self._ends_of_ties() if by_pixels else None

        # Where each curve starts and ends among the flattened ranks [L, N], claims [L, P] and hits.
        level = positions(credit.liable)[:, None]
        lane = take(ranking.label, claims.detection).long().add_(claims.threshold, alpha=classes)
        lane_start = torch.searchsorted(lane, torch.arange(thresholds * classes + 1, device=lane.device))
        self._rank_bounds = level * ranks + ranking.class_start
        self._claim_bounds = level * lane.shape[0] + lane_start
        self._hit_bounds = torch.searchsorted(self._hits, self._claim_bounds)
        self.scores = self.score()

    @cached_property
    def _hit_claims(self) -> Tensor:
        return self._hits % max(self._credit.hit.shape[1], 1)

    def score(self, weights: Tensor | None = None) -> Scores:
        """Score the curves. `weights`, int32 `[images]`, counts each image that many times."""
        credit = self._credit
        of_rank = of_claim = of_object = None
        if weights is not None:
            of_rank = take(take(weights, self._detections.image), self._ranking.row)
            of_claim, of_object = take(of_rank, credit.claims.detection), take(weights, self._objects.image)

        holds = credit.holds.long() if of_object is None else credit.holds.long().mul_(of_object)
        objects = (
            holds.new_zeros(self._shape[::2]).index_add_(1, self._objects.label, holds)[:, None].expand(self._shape)
        )
        fp, total_fp = self._false_positives(of_rank, of_claim)
        gain = torch.ones_like(fp) if of_claim is None else take(of_claim, self._hit_claims)
        hits = self._tally(gain, None, self._hit_bounds)
        positives = objects
        if self._by_pixels:  # a hit can count at another level than its object, and it moves a positive there
            positives = objects + hits.within - self._tally(credit.found, of_claim, self._claim_bounds).within

        corner, curve = self._corners(fp)
        tp = take(hits.through, corner).sub_(take(hits.before.reshape(-1), curve)).double()
        fp = take(fp, corner).sub_(take(total_fp.before.reshape(-1), curve))
        precision = _interpolate(tp / (tp + fp).clamp_(min=1), curve)

        left_out = (objects == 0) | (positives == 0)
        divisor = positives.double().masked_fill_(left_out, torch.nan)
        reached = tp if self._by_pixels else _grid_points(tp.div_(take(positives.reshape(-1), curve).clamp_(min=1)))
        gained = reached - reached.roll(1).mul_(~run_starts(curve))
        area = precision.new_zeros(left_out.numel()).index_add_(0, curve, precision.mul_(gained)).view(self._shape)
        ap = area / divisor if self._by_pixels else area.div_(len(_RECALL_GRID)).masked_fill_(left_out, torch.nan)
        return Scores(ap, hits.within / divisor, objects, hits.within, total_fp.within, positives - hits.within)

    def overall_hits(self, kept: Tensor) -> Tensor:
        """`[1, T, C]` true positives, at the level that holds everything, among the claims in a `[P]` mask."""
        return self._tally(self._credit.hit[:1] & kept, None, self._claim_bounds[:1]).within

    def _tally(self, counts: Tensor, weights: Tensor | None, bounds: Tensor) -> _Tally:
        total = running_total(counts if weights is None else counts * weights, torch.int32)
        at = take(total, bounds.view(-1)).view_as(bounds)
        shape = (bounds.shape[0], -1 if self._shape[2] else 1, self._shape[2])
        return _Tally(total[1:].view_as(counts), at[:, :-1].view(shape), at.diff().view(shape))

    def _false_positives(self, of_rank: Tensor | None, of_claim: Tensor | None) -> tuple[Tensor, _Tally]:
        """The running total of false positives at each hit, and its tally."""
        seen = self._tally(self._credit.liable, of_rank, self._rank_bounds)
        matched = self._tally(self._excused, of_claim, self._claim_bounds)
        if self._ties is None:
            through = take_columns(seen.through, self._credit.claims.detection).sub_(matched.through)
        else:
            through = take_columns(seen.through, self._ties[0]).sub_(take_columns(matched.through, self._ties[1]))
        tally = _Tally(through, seen.before - matched.before, seen.within - matched.within)
        return take(through.view(-1), self._hits), tally

    def _corners(self, fp: Tensor) -> tuple[Tensor, Tensor]:
        """The hits after which precision falls or the curve ends, and their curves. Interpolation hides the rest."""
        ends = self._hit_bounds[:, 1:].reshape(-1)
        turns = fp.new_zeros(fp.shape[0] + 1, dtype=torch.bool)
        torch.ne(fp[1:], fp[:-1], out=turns[1:-1])
        corner = where_true(turns.index_fill_(0, ends, True)[1:])
        count = torch.searchsorted(corner, self._hit_bounds).diff().view(-1)
        return corner, torch.repeat_interleave(count, output_size=corner.shape[0])

    def _ends_of_ties(self) -> tuple[Tensor, Tensor]:
        """For each claim, the last rank and the last claim that share its class and score.

        Reading there charges a hit with all false positives of its tie, which makes the tie one point.
        """
        claims, ranking = self._credit.claims, self._ranking
        tie = run_starts(take(self._detections.score, ranking.row), ranking.label).cumsum(0, dtype=torch.int32)
        own = take(tie, claims.detection)
        place = own.long().add_(claims.threshold, alpha=tie.shape[0] + 1)
        return torch.searchsorted(tie, own, right=True).sub_(1), torch.searchsorted(place, place, right=True).sub_(1)


def _interpolate(precision: Tensor, curve: Tensor) -> Tensor:
    """Raise each point to the best precision from there to the end of its curve."""
    # Each curve is set lower than the one before it, so one backward pass finds the best point of all of them.
    backwards = precision.flip(0)
    best = backwards.sub(curve.flip(0), alpha=2).cummax(0).indices
    return take(backwards, best).flip(0)


def _grid_points(recall: Tensor) -> Tensor:
    """How many of COCO's 101 recalls each recall reaches. Some of those are a last bit above their hundredth."""
    nearest = (recall * 100).add_(0.5).long()
    return nearest.add_(take(send(_RECALL_GRID, recall.device, np.float64), nearest) <= recall)
