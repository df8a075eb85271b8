"""Why a prediction is a false positive, and why an object is a false negative."""

import math
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.analysis.whole_set import WholeSet
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.engine.overlaps import Overlaps, find_overlaps
from aircraft_torch.detection.instances import Instances
from aircraft_torch.rendering.progress import with_progress
from aircraft_torch.utils.sorting import falling, order_by, rising
from aircraft_torch.utils.tensors import chunk_rows, run_starts, take, where_true

POOR_BOX_IOU = 0.1
NO_ROW = -1


class ErrorType(IntEnum):
    """The first that applies counts."""

    UNDER_THRESHOLD = 0  # only for an object: a true positive found it, but with too low a confidence
    MAX_DETECTIONS = 1  # only for an object: a good box of its class lies on it, but is past `max_detections`
    DUPLICATE = 2  # only for a prediction: a good box on an object that another prediction took
    WRONG_CLASS = 3  # a good box on an object of another class
    POOR_BOX = 4  # the right class, and an IoU from POOR_BOX_IOU up to the threshold
    LOW_SCORE_ERROR = 5  # only for an object: a wrong class or a poor box, with too low a confidence
    BACKGROUND = 6  # none of those; for an object, no prediction of any confidence lies on it in those ways


class ErrorTypes(NamedTuple):
    """An `ErrorType` for each row of some matches, and the row of the other side that it is due to, or `NO_ROW`.

    The types have a meaning only for false positives and false negatives.
    """

    pred: Tensor  # [N] uint8
    gt: Tensor  # [G] uint8
    gt_of_pred: Tensor  # [N] in `WholeSet.gt`: of several objects, the one with the highest IoU
    pred_of_gt: Tensor  # [G] in `WholeSet.pred`: the most confident unmatched prediction of the object's type
    found_by: Tensor  # [G] in `Matches.pred`: the object's true positive, of any confidence


def find_error_types(matches: Matches, whole: WholeSet, score: float = -math.inf) -> ErrorTypes:
    """The types of the errors at a confidence threshold and the first IoU threshold."""
    pred_type, gt_of_pred = _false_positive_types(matches, whole, score)
    gt_type, pred_of_gt = _false_negative_types(matches, whole, score)
    gt_type.masked_fill_(matches.found_at[0] < score, int(ErrorType.UNDER_THRESHOLD))
    return ErrorTypes(pred_type, gt_type, gt_of_pred, pred_of_gt, _true_positive_of_each_object(matches))


def is_missed(matches: Matches, score: float) -> Tensor:
    """`[L, G]`: the false negatives at a confidence threshold."""
    return matches.gt_in_level & ~(matches.found_at >= score)


def _false_positive_types(matches: Matches, whole: WholeSet, score: float) -> tuple[Tensor, Tensor]:
    """Pair the false positives from the threshold up with the objects of every class."""
    pred = matches.pred
    is_error = matches.is_false_positive.any(0) & (pred.score >= score)
    first = _FirstTypes(pred)
    for pairs in _overlaps_in_parts(pred, is_error, whole.gt, ~whole.gt.is_crowd, matches):
        pred_label = take(matches.class_labels, take(pred.label, pairs.pred))
        pair_type = _pair_types(pred_label == take(whole.gt.label, pairs.gt), pairs.iou, matches)
        first.record(pairs.pred, pairs.gt, pair_type, merit=pairs.iou)
    return first.types, first.other_rows


def _false_negative_types(matches: Matches, whole: WholeSet, score: float) -> tuple[Tensor, Tensor]:
    """Pair the objects that have no true positive with every unmatched prediction, whether or not it is scored."""
    gt = matches.gt
    first = _FirstTypes(gt)
    for pairs in _overlaps_in_parts(whole.pred, whole.is_unmatched, gt, matches.is_false_negative.any(0), matches):
        gt_label = take(matches.class_labels, take(gt.label, pairs.gt))
        pair_type = _pair_types(take(whole.pred.label, pairs.pred) == gt_label, pairs.iou, matches)
        confidence = take(whole.pred.score, pairs.pred)
        is_correct = pair_type == int(ErrorType.DUPLICATE)
        is_weak = (pair_type != int(ErrorType.BACKGROUND)) & (confidence < score)
        is_past_limit = take(whole.is_past_max_detections, pairs.pred)
        # A correct prediction that lies better on a neighbour or in an ignored region is a poor box for this object.
        pair_type.masked_fill_(is_correct, int(ErrorType.POOR_BOX))
        pair_type.masked_fill_(is_weak, int(ErrorType.LOW_SCORE_ERROR))
        pair_type.masked_fill_(is_correct & is_past_limit, int(ErrorType.MAX_DETECTIONS))
        first.record(pairs.gt, pairs.pred, pair_type, merit=confidence)
    return first.types, first.other_rows


def _pair_types(same_class: Tensor, iou: Tensor, matches: Matches) -> Tensor:
    """`[P]` uint8: what each pair's prediction would be if it were a false positive on that object alone."""
    is_good_box = iou >= matches.protocol.min_ious[0]
    types = torch.full_like(same_class, int(ErrorType.BACKGROUND), dtype=torch.uint8)
    types.masked_fill_(same_class, int(ErrorType.POOR_BOX))
    types.masked_fill_(is_good_box, int(ErrorType.WRONG_CLASS))
    return types.masked_fill_(same_class & is_good_box, int(ErrorType.DUPLICATE))


class _FirstTypes:
    """For each row of one side: the first type among its pairs, and the other row of the best pair of that type."""

    def __init__(self, side: Instances) -> None:
        self.types = torch.full_like(side.label, int(ErrorType.BACKGROUND), dtype=torch.uint8)
        self.other_rows = torch.full_like(side.label, NO_ROW, dtype=torch.int32)

    def record(self, row: Tensor, other_row: Tensor, pair_type: Tensor, merit: Tensor) -> None:
        """Take in `[P]` pairs. All the pairs of a row must come in one call."""
        telling = where_true(pair_type != int(ErrorType.BACKGROUND))
        row, other_row, pair_type, merit = (take(column, telling) for column in (row, other_row, pair_type, merit))
        order = order_by(rising(row, len(self.types)), rising(pair_type.long(), len(ErrorType)), falling(merit))
        best = take(order, where_true(run_starts(take(row, order))))
        self.types.scatter_(0, take(row, best), take(pair_type, best))
        self.other_rows.scatter_(0, take(row, best), take(other_row, best).int())


def _overlaps_in_parts(
    pred: Instances, is_paired_pred: Tensor, gt: Instances, is_paired_gt: Tensor, matches: Matches
) -> Iterator[Overlaps]:
    """The pairs among some rows of both sides that overlap enough to explain an error, whatever their classes.

    They come for a range of images at a time. The work then stays in the CPU's cache, so its time grows linearly.
    """
    min_iou = min(matches.protocol.min_ious[0], POOR_BOX_IOU)
    part_size = 2 * chunk_rows(pred.image)
    image_cuts = sorted({0, *pred.image[part_size::part_size].tolist(), matches.images})
    pred_parts = _parts(pred, is_paired_pred, image_cuts)
    gt_parts = _parts(gt, is_paired_gt, image_cuts)
    image_ranges = with_progress(list(pairwise(image_cuts)), "Explaining errors", "part")
    for (first, last), (some_pred, pred_rows), (some_gt, gt_rows) in zip(
        image_ranges, pred_parts, gt_parts, strict=True
    ):
        pairs = find_overlaps(some_pred, some_gt, last - first, min_iou)
        yield Overlaps(take(pred_rows, pairs.pred), take(gt_rows, pairs.gt), pairs.iou)


def _parts(side: Instances, is_paired: Tensor, image_cuts: list[int]) -> Iterator[tuple[Instances, Tensor]]:
    """For each range of images: the shapes to pair, with their images numbered from 0 again, and their rows."""
    shapes = replace(side, columns={})
    row_cuts = torch.searchsorted(side.image, side.image.new_tensor(image_cuts)).tolist()
    for first_image, (start, stop) in zip(image_cuts, pairwise(row_cuts), strict=False):
        rows = where_true(is_paired[start:stop]) + start
        part = shapes.select(rows)
        yield replace(part, image=part.image - first_image), rows


def _true_positive_of_each_object(matches: Matches) -> Tensor:
    """`[G]` rows of predictions, over all sizes."""
    attempts = matches.first_attempts
    found = where_true(attempts.finds_gt[0])
    gt_row = take(attempts.matched_gt[0], found)
    return torch.full_like(matches.gt.label, NO_ROW).scatter_(0, gt_row, take(attempts.row, found))
