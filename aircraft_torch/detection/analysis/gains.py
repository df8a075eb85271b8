"""How much mAP each size level would gain if one type of error were fixed, at the first IoU threshold.

This follows TIDE (Bolya et al., 2020), but only for the errors at a confidence threshold. Fixing a type removes its
false positives, and gives each object that was missed for that reason a true positive. That has the score of the
prediction that lay on the object, or else the threshold itself. Nothing is matched again.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aircraft_torch.detection.analysis.error_types import ErrorType, ErrorTypes, is_missed
from aircraft_torch.detection.analysis.whole_set import WholeSet
from aircraft_torch.detection.engine.average_precision import Curves
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.engine.ranking import rank_predictions
from aircraft_torch.detection.geometry.boxes import Boxes
from aircraft_torch.detection.instances import Instances
from aircraft_torch.utils.sorting import order_by, rising
from aircraft_torch.utils.tensors import positions, take, take_columns, where_true

# Each fix, with the types of the objects and of the false positives that it concerns.
FIXES = {
    "under_threshold": (ErrorType.UNDER_THRESHOLD, None),
    "max_detections": (ErrorType.MAX_DETECTIONS, None),
    "wrong_class": (ErrorType.WRONG_CLASS, ErrorType.WRONG_CLASS),
    "poor_box": (ErrorType.POOR_BOX, ErrorType.POOR_BOX),
    "low_score_error": (ErrorType.LOW_SCORE_ERROR, None),
    "unseen": (ErrorType.BACKGROUND, None),
    "duplicate": (None, ErrorType.DUPLICATE),
    "background": (None, ErrorType.BACKGROUND),
}
_NO_TYPE = len(ErrorType)


class _Predictions(NamedTuple):
    """N predictions, with their outcomes at each size level."""

    image: Tensor  # [N]
    label: Tensor  # [N]
    score: Tensor  # [N]
    place: Tensor  # [N] orders the predictions of one image that have equal scores
    added_by: Tensor  # [N] the type of the objects whose fix adds the prediction, or `_NO_TYPE` for the model's own
    is_tp: Tensor  # [L, N]
    is_fp: Tensor  # [L, N]
    finds_gt: Tensor  # [L, N]

    def select(self, rows: Tensor) -> "_Predictions":
        return _Predictions._make((take if column.ndim == 1 else take_columns)(column, rows) for column in self)


class Fixes:
    """Scores some matches with one type of error fixed. `types` are those at the confidence threshold `score`.

    The model's predictions and all those that any fix adds are ranked together, once. A fix then only chooses which
    of them count.
    """

    def __init__(self, matches: Matches, whole: WholeSet, types: ErrorTypes, score: float) -> None:
        is_lost = is_missed(matches, score)[0]
        is_under_threshold = types.gt == int(ErrorType.UNDER_THRESHOLD)
        own = _own_predictions(matches)
        weak_rows = take(types.found_by, where_true(is_lost & is_under_threshold))
        raised = _raised_to(own.select(weak_rows), score)
        new = _new_predictions(matches, whole, types, score, where_true(is_lost & ~is_under_threshold))
        pred = _Predictions._make(torch.cat(columns, dim=-1) for columns in zip(own, raised, new, strict=True))
        self._unfixed = _as_matches(matches, pred)

        ranked_row = self._unfixed.ranking.row
        self._added_by = take(pred.added_by, ranked_row)
        self._is_weak = take(torch.zeros_like(pred.label, dtype=torch.bool).index_fill_(0, weak_rows, True), ranked_row)
        fp_type = types.pred.masked_fill(own.score < score, _NO_TYPE)
        self._fp_type = take(pad(fp_type, (0, len(ranked_row) - len(fp_type)), value=_NO_TYPE), ranked_row)

    def mean_ap(self, gt_type: ErrorType | None, pred_type: ErrorType | None) -> Tensor:
        """`[L]` mAP with the errors of some types fixed, or of none."""
        is_present = self._added_by == _NO_TYPE
        if gt_type is not None:
            is_present |= self._added_by == int(gt_type)
        if gt_type is ErrorType.UNDER_THRESHOLD:  # the copies with a higher score take their place
            is_present &= ~self._is_weak
        may_be_fp = is_present if pred_type is None else is_present & (self._fp_type != int(pred_type))

        matches = self._unfixed
        is_attempted = take(is_present, matches.attempt_rank)
        fixed = replace(
            matches,
            rank_in_level=matches.rank_in_level & may_be_fp,
            finds_gt=matches.finds_gt & is_attempted,
            counts_as_tp=matches.counts_as_tp & is_attempted,
        )
        return Curves(fixed).score().mean_ap


def _own_predictions(matches: Matches) -> _Predictions:
    pred = matches.pred
    return _Predictions(
        image=pred.image,
        label=pred.label,
        score=pred.score,
        place=positions(pred.label),
        added_by=torch.full_like(pred.label, _NO_TYPE, dtype=torch.uint8),
        is_tp=matches.is_true_positive,
        is_fp=matches.is_false_positive,
        finds_gt=matches.by_row(matches.first_attempts.finds_gt),
    )


def _raised_to(weak: _Predictions, score: float) -> _Predictions:
    """Copies of the true positives under the threshold, which only need a higher score."""
    added_by = torch.full_like(weak.added_by, int(ErrorType.UNDER_THRESHOLD))
    return weak._replace(score=torch.full_like(weak.score, score), added_by=added_by)


def _new_predictions(
    matches: Matches, whole: WholeSet, types: ErrorTypes, score: float, objects: Tensor
) -> _Predictions:
    """One for each of some objects. It is a true positive in the levels that lack one."""
    gt_type = take(types.gt, objects)
    scores = matches.pred.score.new_full(objects.shape, score)
    has_own_score = (gt_type != int(ErrorType.LOW_SCORE_ERROR)) & (gt_type != int(ErrorType.BACKGROUND))
    scores[has_own_score] = take(whole.pred.score, take(types.pred_of_gt, objects)[has_own_score]).to(scores.dtype)
    is_tp = take_columns(matches.is_false_negative, objects)
    return _Predictions(
        image=take(matches.gt.image, objects),
        label=take(matches.gt.label, objects),
        score=scores,
        place=torch.full_like(objects, len(matches.pred)),
        added_by=gt_type,
        is_tp=is_tp,
        is_fp=torch.zeros_like(is_tp),
        finds_gt=is_tp,
    )


def _as_matches(matches: Matches, pred: _Predictions) -> Matches:
    """As much of `Matches` as AP needs, for other predictions at one IoU threshold."""
    no_boxes = Boxes(pred.score.new_zeros(1, 4).expand(len(pred.score), -1))
    instances = Instances(pred.image, pred.label, no_boxes, {"score": pred.score})
    by_image = order_by(rising(pred.image, matches.images), rising(pred.place, len(matches.pred) + 1))
    _, ranking = rank_predictions(instances.select(by_image), matches.images, len(matches.class_labels), limit=None)
    ranking = ranking._replace(row=take(by_image, ranking.row))
    attempt_rank = where_true(take((pred.is_tp | pred.finds_gt).any(0), ranking.row))
    attempt_row = take(ranking.row, attempt_rank)
    no_match = torch.full_like(attempt_rank, len(matches.gt))
    return replace(
        matches,
        protocol=replace(matches.protocol, iou_thresholds=matches.protocol.iou_thresholds[:1]),
        pred=instances,
        ranking=ranking,
        rank_in_level=take_columns(pred.is_fp, ranking.row),
        attempt_threshold=torch.zeros_like(attempt_rank),
        attempt_rank=attempt_rank,
        matched_gt=no_match.expand(len(pred.is_tp), -1),  # `rank_in_level` holds only false positives
        finds_gt=take_columns(pred.finds_gt, attempt_row),
        counts_as_tp=take_columns(pred.is_tp, attempt_row),
    )
