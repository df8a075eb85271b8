"""The result of matching, which the scores and every analysis read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aircraft_torch.detection.engine.ranking import Ranking
from aircraft_torch.detection.instances import Instances
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.utils.sorting import invert
from aircraft_torch.utils.tensors import take, take_columns


class FirstAttempts(NamedTuple):
    """The columns of `Matches` for the F attempts at the first IoU threshold, which most analyses use."""

    row: Tensor  # [F] the prediction's row
    matched_gt: Tensor  # [L, F] int64
    finds_gt: Tensor  # [L, F]
    counts_as_tp: Tensor  # [L, F]


@dataclass(frozen=True)
class Matches:
    """N predictions and G objects of C classes, at L size levels. Level 0 holds all sizes.

    An *attempt* is one prediction at one IoU threshold. Only the A attempts that might match are listed, by
    threshold and then by rank. The properties give the outcome of every row at the first threshold.
    """

    protocol: Protocol
    images: int
    source_image: Tensor | None  # as in `DetectionSet`
    class_labels: Tensor  # [C] the label of each class number
    pred: Instances  # those within `max_detections`, labelled by class number
    gt: Instances  # labelled by class number
    ranking: Ranking
    left_out: dict[str, int]  # what `selection.py` dropped from the whole set

    gt_in_level: Tensor  # [L, G] the level has to find this object
    rank_in_level: Tensor  # [L, N] by rank: without a match, this prediction is a false positive of the level

    attempt_threshold: Tensor  # [A] the index of the threshold
    attempt_rank: Tensor  # [A]
    matched_gt: Tensor  # [L, A] int32 or int64: the object's row, or G for no match
    finds_gt: Tensor  # [L, A] the matched object is one that the level has to find
    # [L, A] the same, but at the level of the prediction's own size if it has one. If none has, this *is* `finds_gt`.
    counts_as_tp: Tensor

    def within_limit(self, limit: int) -> "Matches":
        """As if `max_detections` were lower. No match depends on later predictions, so these need only be ignored."""
        if self.ranking.place_in_image is None or limit >= max(self.protocol.max_detections):
            return self
        is_kept = self.ranking.place_in_image < min(limit, len(self.pred))
        is_kept_attempt = take(is_kept, self.attempt_rank)
        finds_gt = self.finds_gt & is_kept_attempt
        counts_as_tp = finds_gt if self.counts_as_tp is self.finds_gt else self.counts_as_tp & is_kept_attempt
        return replace(self, rank_in_level=self.rank_in_level & is_kept, finds_gt=finds_gt, counts_as_tp=counts_as_tp)

    def within_slice(self, in_slice: Tensor) -> "Matches":
        """Ignore the objects outside a `[G]` mask, and the predictions that match them. No match changes."""
        gt = self.gt.with_columns(in_slice=in_slice)
        is_kept_match = take(pad(in_slice, (0, 1)), self.matched_gt.reshape(-1)).view_as(self.finds_gt)
        finds_gt = self.finds_gt & is_kept_match
        counts_as_tp = finds_gt if self.counts_as_tp is self.finds_gt else self.counts_as_tp & is_kept_match
        gt_in_level = self.gt_in_level & in_slice
        return replace(self, gt=gt, gt_in_level=gt_in_level, finds_gt=finds_gt, counts_as_tp=counts_as_tp)

    @cached_property
    def first_attempts(self) -> FirstAttempts:
        """The attempts at the first threshold."""
        count = int(torch.searchsorted(self.attempt_threshold, 1))
        return FirstAttempts(
            take(self.ranking.row, self.attempt_rank[:count]),
            self.matched_gt[:, :count].long(),
            self.finds_gt[:, :count],
            self.counts_as_tp[:, :count],
        )

    def by_row(self, flags: Tensor) -> Tensor:
        """`[L, N]` bools from a table of `first_attempts`. They are False for all other predictions."""
        rows = self.first_attempts.row.expand_as(flags)
        return flags.new_zeros(flags.shape[0], len(self.pred)).scatter_(1, rows, flags)

    @cached_property
    def is_true_positive(self) -> Tensor:
        """`[L, N]` bools, by row."""
        return self.by_row(self.first_attempts.counts_as_tp)

    @cached_property
    def is_false_positive(self) -> Tensor:
        """`[L, N]` bools, by row."""
        in_level = take_columns(self.rank_in_level, invert(self.ranking.row).long())
        return in_level & ~self.by_row(self.first_attempts.matched_gt < len(self.gt))

    @cached_property
    def found_at(self) -> Tensor:
        """`[L, G]`: the score of the prediction that found each of a level's objects, and otherwise NaN."""
        attempts = self.first_attempts
        no_match = len(self.gt)
        gt_row = attempts.matched_gt.masked_fill(~attempts.finds_gt, no_match)
        score = take(self.pred.score, attempts.row).expand_as(gt_row)
        return score.new_full((gt_row.shape[0], no_match + 1), torch.nan).scatter_(1, gt_row, score)[:, :-1]

    @property
    def is_false_negative(self) -> Tensor:
        """`[L, G]` bools."""
        return self.gt_in_level & self.found_at.isnan()
