"""Why a prediction is a false positive, and why an object is a false negative."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.engine.overlaps import find_overlaps
from aircraft_torch.utils.tensors import take, where_true

POOR_BOX_IOU = 0.1


class ErrorType(IntEnum):
    """The first that applies counts."""

    DUPLICATE = 0  # a good box on an object that another prediction took
    WRONG_CLASS = 1  # a good box on an object of another class
    POOR_BOX = 2  # the right class, and an IoU from POOR_BOX_IOU up to the threshold
    BACKGROUND = 3  # none of those; for an object, no false positive lies on it


class ErrorTypes(NamedTuple):
    """An `ErrorType` for each row. It has a meaning only for false positives and false negatives."""

    pred: Tensor
    gt: Tensor


def find_error_types(matches: Matches) -> ErrorTypes:
    """Pair the false positives with the objects of any class, at the first IoU threshold."""
    pred_rows = where_true(matches.is_false_positive.any(0))
    gt_rows = where_true(~matches.gt.is_crowd)
    min_iou = matches.protocol.min_ious[0]
    pairs = find_overlaps(
        matches.pred.select(pred_rows), matches.gt.select(gt_rows), matches.images, min(min_iou, POOR_BOX_IOU)
    )
    pred_row = take(pred_rows, pairs.pred)
    gt_row = take(gt_rows, pairs.gt)

    same_class = take(matches.pred.label, pred_row) == take(matches.gt.label, gt_row)
    duplicate, wrong_class, poor_box, background = map(int, ErrorType)
    if_good_box = torch.where(same_class, duplicate, wrong_class)
    pair_type = torch.where(pairs.iou >= min_iou, if_good_box, torch.where(same_class, poor_box, background))
    # A duplicate on a neighbouring object is, for the object that it missed, a poor box.
    pair_type_for_gt = pair_type.masked_fill(pair_type == duplicate, poor_box)
    return ErrorTypes(
        torch.full_like(matches.pred.label, background).scatter_reduce_(0, pred_row, pair_type, "amin"),
        torch.full_like(matches.gt.label, background).scatter_reduce_(0, gt_row, pair_type_for_gt, "amin"),
    )
