"""Average precision for every size level, IoU threshold and class at once.

A *curve* is the precision-recall curve of one (level, threshold, class). For a class with 4 objects:

    rank        0     1     2     3     4
    outcome     TP    FP    TP    TP    FP
    precision   1/1         2/3   3/4         at each true positive
    envelope    1           3/4   3/4         the best precision from there on      AP = (1 + 3/4 + 3/4) / 4

All curves are laid end to end, and only their true positives are visited. The false positives before one are the
level's predictions so far, less those of them that have a match: two running totals.

Shapes: L levels, T thresholds, C classes, N ranks, A attempts (see `Matches`), and H true positives on all curves.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from aircraft_torch.detection.engine.envelope import CurvePoints
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.utils.tensors import positions, run_starts, running_total, send, take, take_columns, where_true

Tables = TypeVar("Tables", bound=NamedTuple)


class Scores(NamedTuple):
    """`[L, T, C]` tables. `ap` and `recall` are NaN where a class is left out of a level."""

    ap: Tensor
    recall: Tensor
    objects: Tensor
    tp: Tensor
    fp: Tensor
    fn: Tensor
    class_weights: Tensor | None  # [L, 1, C], or None if all classes weigh the same

    @property
    def mean_ap(self) -> Tensor:
        """`[L]`."""
        return class_mean(self.ap, self.class_weights).nanmean(1)


class SampledCurves(NamedTuple):
    """The curves at R recalls. They are NaN where a class is left out of a level."""

    precision: Tensor  # [L, T, C, R] the envelope, which is 0 at a recall that is never reached
    confidence: Tensor  # [L, T, C, R] the score of the prediction that reaches the recall, or 0
    recall: Tensor  # [L, T, C] the highest
    objects: Tensor  # [L, T, C] this one is never NaN


class _RunningTotal(NamedTuple):
    """A count along all curves. It may wrap around 32 bits, but its differences, which are all that is used, do not."""

    through: Tensor  # in the shape of what is counted: up to and including each place
    before_curve: Tensor  # [L, T or 1, C]
    in_curve: Tensor  # [L, T or 1, C]


def join_classes(parts: Sequence[Tables]) -> Tables:
    """Join named tuples of tables whose last dimension is the classes. A table that is None stays None."""
    if len(parts) == 1:
        return parts[0]
    joined = (None if tables[0] is None else torch.cat(tables, dim=-1) for tables in zip(*parts, strict=True))
    return parts[0]._make(joined)


def class_mean(table: Tensor, weights: Tensor | None) -> Tensor:
    """`[L, T]` means of an `[L, T, C]` table, over the classes that are not NaN."""
    if weights is None:
        return table.nanmean(2)
    return (table * weights).nansum(2) / (weights * ~table.isnan()).sum(2)


def count_positives(objects: Tensor, tp: Tensor | None = None, found: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`[L, T, C]` TP + FN: as counts, and as float64 that is NaN where a class is left out of a level.

    A true positive at another level than its object's moves one positive from that level to its own. Where that
    can happen, give the numbers of true positives and of found objects.
    """
    if tp is None or found is None:
        return objects, objects.double().masked_fill_(objects == 0, torch.nan)
    positives = objects + tp - found
    return positives, positives.double().masked_fill_((objects == 0) | (positives == 0), torch.nan)


class Curves:
    """The precision-recall curves of some `Matches`.

    Attributes:
        shape: L, T and C.
        has_match_in_level: `[L, A]`, the attempts that have a match and whose prediction is of the level.
        tp_cells: `[H]`, the true positives' positions in the flattened `[L, A]`.
        tie_ends: see `_find_tie_ends`. None if the protocol does not merge equal scores.
        rank_bounds, attempt_bounds: `[L, C + 1]` and `[L, T × C + 1]`, where each curve starts and ends among the
            flattened ranks and the flattened attempts.
    """

    def __init__(self, matches: Matches) -> None:
        self.matches = matches
        levels, ranks = matches.rank_in_level.shape
        thresholds = len(matches.protocol.iou_thresholds)
        classes = matches.class_labels.shape[0]
        self.shape = (levels, thresholds, classes)

        has_match = matches.matched_gt < len(matches.gt)
        self.has_match_in_level = take_columns(matches.rank_in_level, matches.attempt_rank).logical_and_(has_match)
        self.tp_cells = where_true(matches.counts_as_tp)
        self.tie_ends = self._find_tie_ends() if matches.protocol.merges_equal_scores else None

        level = positions(matches.rank_in_level)[:, None]
        curve = take(matches.ranking.label, matches.attempt_rank).long().add_(matches.attempt_threshold, alpha=classes)
        curve_start = torch.searchsorted(curve, torch.arange(thresholds * classes + 1, device=curve.device))
        self.rank_bounds = level * ranks + matches.ranking.class_start
        self.attempt_bounds = level * curve.shape[0] + curve_start
        self._tp_bounds = torch.searchsorted(self.tp_cells, self.attempt_bounds)

    def score(self) -> Scores:
        """Score the curves."""
        matches = self.matches
        fp = self._false_positives
        tp = self._tp_bounds.diff().view(self.shape)
        objects = self._count_by_class(matches.gt_in_level).expand(self.shape)
        positives, divisor = self._count_positives(objects, tp)
        peaks, peaks_per_curve = self.find_peaks()
        points = CurvePoints(peaks_per_curve, peaks.shape[0])
        tp_so_far, predictions_so_far = self._counts_at(peaks, points.curve)
        recall_points = matches.protocol.recall_points
        ap = points.average_precision(tp_so_far, predictions_so_far, divisor.reshape(1, -1), recall_points)
        weights = self._count_by_class(self.is_last_in_image) if matches.protocol.weighs_classes_by_images else None
        return Scores(ap.view(self.shape), tp / divisor, objects, tp, fp.in_curve, positives - tp, weights)

    def sample(self, recalls: Tensor) -> SampledCurves:
        """Read every curve at `[R]` float64 recalls."""
        matches = self.matches
        tp = self._tp_bounds.diff().view(self.shape)
        points = CurvePoints(tp.view(-1), self.tp_cells.shape[0])
        envelope = points.envelope(torch.div(*self._counts_at(positions(self.tp_cells), points.curve)))[0]
        tp_attempts = self.tp_cells % max(matches.attempt_rank.shape[0], 1)
        tp_score = take(matches.pred.score, take(matches.ranking.row, take(matches.attempt_rank, tp_attempts)))

        # The fewest true positives that reach each recall. The product may be off by a last bit, so it is checked.
        objects = self._count_by_class(matches.gt_in_level).expand(self.shape)
        positives = self._count_positives(objects, tp)[1][..., None]
        needed = (recalls * positives).round_()
        needed = needed.add_(needed / positives < recalls).nan_to_num_().long()
        is_reached = (tp[..., None] >= needed) & (tp[..., None] > 0)
        tp_before_curve = self._tp_bounds[:, :-1].view(self.shape)
        point = needed.clamp(min=1).add_(tp_before_curve[..., None]).mul_(is_reached).view(-1)
        precision, confidence = (take(pad(values, (1, 0)), point).view_as(needed) for values in (envelope, tp_score))
        confidence = torch.where(needed > 0, confidence, self._top_scores()[:, None])
        nan_if_left_out = positives * 0
        recall = tp / positives[..., 0]
        return SampledCurves(precision.add_(nan_if_left_out), confidence + nan_if_left_out, recall, objects)

    def _top_scores(self) -> Tensor:
        """`[C]`: the score of each class's first prediction, or 0."""
        start = self.matches.ranking.class_start
        score = self.matches.pred.score
        if not score.shape[0]:
            return score.new_zeros(self.shape[2])
        first_row = take(self.matches.ranking.row, start[:-1].clamp(max=score.shape[0] - 1))
        return take(score, first_row).masked_fill_(start.diff() == 0, 0)

    def _count_positives(self, objects: Tensor, tp: Tensor) -> tuple[Tensor, Tensor]:
        if self.matches.counts_as_tp is self.matches.finds_gt:
            return count_positives(objects)
        return count_positives(objects, tp, self._running_total(self.matches.finds_gt, self.attempt_bounds).in_curve)

    def recall_within(self, limits: Sequence[int], objects: Tensor) -> Tensor:
        """`[limits, T, C]` recall of all sizes under each lower `max_detections`, given `[1, T, C]` objects."""
        matches = self.matches
        is_found = matches.counts_as_tp[:1].expand(len(limits), -1)
        if (place := matches.ranking.place_in_image) is not None:
            limit = send([min(limit, len(matches.pred)) for limit in limits], place.device, np.int32)
            is_found = (take(place, matches.attempt_rank) < limit[:, None]).logical_and_(is_found)
        bounds = self.attempt_bounds[:1].add(positions(is_found)[:, None], alpha=is_found.shape[1])
        return self._running_total(is_found, bounds).in_curve / objects.double()

    def _running_total(self, is_counted: Tensor, bounds: Tensor) -> _RunningTotal:
        total = running_total(is_counted, torch.int32)
        at_bounds = take(total, bounds.view(-1)).view_as(bounds)
        classes = self.shape[2]
        shape = (bounds.shape[0], -1 if classes else 1, classes)
        return _RunningTotal(total[1:].view_as(is_counted), at_bounds[:, :-1].view(shape), at_bounds.diff().view(shape))

    @cached_property
    def is_last_in_image(self) -> Tensor:
        """`[L, G]`: marks one of a level's objects for each image and class that has any."""
        gt = self.matches.gt
        group = gt.label.add(gt.image, alpha=self.shape[2]).unique(return_inverse=True)[1]
        number = self.matches.gt_in_level * positions(group).add_(1)
        last = torch.zeros_like(number).scatter_reduce_(1, group.expand_as(number), number, "amax")
        return self.matches.gt_in_level & (take_columns(last, group) == number)

    def _count_by_class(self, is_counted: Tensor) -> Tensor:
        """`[L, 1, C]` counts of the objects in an `[L, G]` mask."""
        ones = is_counted.long()
        levels, _, classes = self.shape
        return ones.new_zeros(levels, classes).index_add_(1, self.matches.gt.label, ones)[:, None]

    @cached_property
    def _false_positives(self) -> _RunningTotal:
        """Its `through` is `[H]`: the total at each true positive."""
        predicted = self._running_total(self.matches.rank_in_level, self.rank_bounds)
        matched = self._running_total(self.has_match_in_level, self.attempt_bounds)
        if self.tie_ends is None:
            through = take_columns(predicted.through, self.matches.attempt_rank).sub_(matched.through)
        else:
            last_rank, last_attempt = self.tie_ends
            through = take_columns(predicted.through, last_rank).sub_(take_columns(matched.through, last_attempt))
        return _RunningTotal(
            take(through.view(-1), self.tp_cells),
            predicted.before_curve - matched.before_curve,
            predicted.in_curve - matched.in_curve,
        )

    def _find_tie_ends(self) -> tuple[Tensor, Tensor]:
        """For each attempt, the last rank and the last attempt that share its class and score.

        Reading the totals there charges a true positive with all false positives of its tie, which makes it one point.
        """
        matches = self.matches
        score = take(matches.pred.score, matches.ranking.row)
        tie_of_rank = run_starts(score, matches.ranking.label).cumsum(0, dtype=torch.int32)
        tie = take(tie_of_rank, matches.attempt_rank)
        tie_at_threshold = tie.long().add_(matches.attempt_threshold, alpha=tie_of_rank.shape[0] + 1)
        last_rank = torch.searchsorted(tie_of_rank, tie, right=True).sub_(1)
        return last_rank, torch.searchsorted(tie_at_threshold, tie_at_threshold, right=True).sub_(1)

    def find_peaks(self) -> tuple[Tensor, Tensor]:
        """The true positives that a false positive or the end of the curve follows, and how many each curve has.

        This is only for speed. Precision rises along a row of true positives, so the envelope hides all but the last.
        """
        fp = self._false_positives.through
        is_break = fp.new_zeros(fp.shape[0] + 1, dtype=torch.bool)
        torch.ne(fp[1:], fp[:-1], out=is_break[1:-1])
        is_break.index_fill_(0, self._tp_bounds.view(-1), True)
        peaks = where_true(is_break[1:])
        return peaks, torch.searchsorted(peaks, self._tp_bounds).diff().view(-1)

    def _counts_at(self, point: Tensor, curve: Tensor) -> tuple[Tensor, Tensor]:
        """At some true positives of some curves, `[1, P]` float64: the true positives so far, and the predictions."""
        fp = self._false_positives
        tp_so_far = (point - take((self._tp_bounds[:, :-1] - 1).view(-1), curve)).double()
        fp_so_far = take(fp.through, point).sub_(take(fp.before_curve.reshape(-1), curve))
        return tp_so_far[None], fp_so_far.double().add_(tp_so_far)[None]
