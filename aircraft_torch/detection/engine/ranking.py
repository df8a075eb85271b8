"""Number the classes, and put the predictions in the order in which they choose objects."""

from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.instances import Instances
from aircraft_torch.utils.sorting import falling, order_by, order_by_small_key, rising
from aircraft_torch.utils.tensors import compact, run_starts, running_total, take, where_true


class ClassNumbers(NamedTuple):
    """Labels may be any integers. The engine numbers those that occur from 0."""

    labels: Tensor  # [C] the label of each class number, rising
    pred: Tensor  # [N] each prediction's class number
    gt: Tensor  # [G] each object's


class Ranking(NamedTuple):
    """Predictions by class, then falling score, then arrival. A *rank* is a position in this order."""

    row: Tensor  # [N] the row of the prediction at each rank
    label: Tensor  # [N] its class number, in a narrow dtype
    class_start: Tensor  # [C + 1] the first rank of each class
    place_in_image: Tensor | None  # [N] how many that share its limit come before it; None without a limit


def number_classes(pred_label: Tensor, gt_label: Tensor, may_be_negative: bool = False) -> ClassNumbers:
    """The CPU counts small labels in a table, which is faster than a sort. On a GPU the sort needs fewer syncs."""
    sides = pred_label, gt_label
    bound = _table_size(sides, may_be_negative) if pred_label.is_cpu else None
    if bound is None:
        labels, numbers = torch.cat(sides).unique(return_inverse=True)
        return ClassNumbers(labels, *numbers.split([label.shape[0] for label in sides]))
    occurs = torch.bincount(gt_label, minlength=bound) > 0
    if not occurs.all():
        occurs |= torch.bincount(pred_label, minlength=bound) > 0
    labels = where_true(occurs)
    if labels.shape[0] == bound:
        return ClassNumbers(labels, pred_label, gt_label)
    number = occurs.cumsum(0).sub_(1)
    return ClassNumbers(labels, take(number, pred_label), take(number, gt_label))


def _table_size(sides: tuple[Tensor, Tensor], may_be_negative: bool) -> int | None:
    """A bound on all labels, or None if they cannot index a table."""
    bound = max((int(label.max()) + 1 for label in sides if label.shape[0]), default=1)
    has_negative = may_be_negative and any(label.shape[0] and label.min() < 0 for label in sides)
    return None if has_negative or bound > 1 << 20 else bound


def rank_predictions(pred: Instances, images: int, classes: int, limit: int | None) -> tuple[Instances, Ranking]:
    """Drop all but the `limit` most confident predictions of each image and class, and rank the rest."""
    label = compact(pred.label, classes + 1)
    row = order_by(rising(label, classes), falling(pred.score))
    label = take(label, row)
    place = None
    if "place_in_image" in pred.columns:  # a limit that spans the classes has been applied already
        place = take(pred.columns["place_in_image"], row)
    elif limit is not None:
        place = _places_in_image(pred.image, images, row, label)
        if len(pred) and int(place.max()) >= limit:
            kept_ranks = where_true(place < limit)
            row, label, place = (take(column, kept_ranks) for column in (row, label, place))
    class_start = torch.searchsorted(label, torch.arange(classes + 1, dtype=label.dtype, device=label.device))
    return only_ranked(pred, Ranking(row, label, class_start, place))


def only_ranked(pred: Instances, ranking: Ranking) -> tuple[Instances, Ranking]:
    """Drop the predictions that have no rank."""
    if ranking.row.shape[0] == len(pred):
        return pred, ranking
    is_kept = torch.zeros_like(pred.label, dtype=torch.bool).index_fill_(0, ranking.row, True)
    kept = pred.select(where_true(is_kept, ranking.row.shape[0]))
    return kept, ranking._replace(row=take(running_total(is_kept), ranking.row))


def _places_in_image(image: Tensor, images: int, row: Tensor, label: Tensor) -> Tensor:
    """`image` is by row, and so it is sorted already. `row`, `label` and the result are by rank."""
    # The ranks by image, then class, then falling score.
    by_image = order_by_small_key(take(compact(image, images), row), images)
    starts_group = run_starts(image, take(label, by_image))
    group_start = where_true(starts_group, image.shape[0]).int()  # a bound on their number saves a GPU a sync
    position = torch.arange(image.shape[0], dtype=torch.int32, device=image.device)
    group = starts_group.cumsum(0, dtype=torch.int32).sub_(1)
    return group.scatter_(0, by_image, position.sub_(take(group_start, group)))  # reuses the memory
