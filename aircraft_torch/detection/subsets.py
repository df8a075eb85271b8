"""Score only some of the classes."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from aircraft_torch.detection.instances import DetectionSet
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.errors import InputError
from aircraft_torch.utils.names import Lookup, names_or_numbers
from aircraft_torch.utils.tensors import send, where_true


@dataclass(frozen=True, kw_only=True)
class ClassSubset(DetectionSet):
    """A set of some classes. It keeps the set that they were chosen from, which is needed to find wrong classes."""

    all_classes: DetectionSet


def find_classes(wanted: Iterable[str | int] | str | int, class_names: Mapping[int, str]) -> list[int]:
    """The labels of some classes. A string is a name, or else a number in digits. An integer is a label."""
    labels = list(class_names)
    lookup = Lookup(class_names.values())
    found = []
    for key in names_or_numbers(wanted, "the classes to score"):
        if isinstance(key, str) and (position := lookup.find(key)) is not None:
            found.append(labels[position])
        elif isinstance(key, str) and (key in lookup or not key.isdecimal()):
            raise InputError(f"the classes to score: {lookup.why_not_found('class', key)}")
        elif (label := int(key)) in class_names:
            found.append(label)
        else:
            span = f"{min(labels, default=0)} to {max(labels, default=0)}"
            raise InputError(f"the classes to score: {label} is not among the ground truth's class numbers ({span})")
    if not found:
        raise InputError("the list of classes to score is empty")
    return found


def select_classes(
    data: DetectionSet, labels: Collection[int], protocol: Protocol, reason: str = "of_other_classes"
) -> DetectionSet:
    """The set with only some classes, as with pycocotools' `params.catIds`.

    Args:
        data: a set on any device.
        labels: the classes to keep.
        protocol: if its limit on an image's predictions spans the classes, the other predictions still use up
            places. They then stay in the set, and the engine drops and counts them after it has applied the limit.
        reason: ends the keys under which `left_out` counts the objects and the predictions.
    """
    data = _as_subset(data)
    kept = send(list(labels), data.gt.label.device)
    gt = data.gt.select(where_true(torch.isin(data.gt.label, kept)))
    data = replace(data, gt=gt, left_out={**data.left_out, f"objects_{reason}": len(data.gt) - len(gt)})
    is_kept = torch.isin(data.pred.label, kept)
    if protocol.limit_spans_classes:
        return replace(data, pred=data.pred.with_columns(is_chosen=is_kept), unchosen_are=f"predictions_{reason}")
    return _keep_predictions(data, is_kept, reason)


def set_aside(data: DetectionSet, is_aside: Tensor, protocol: Protocol, reason: str) -> DetectionSet:
    """The set without some predictions, which only explain errors. They use up no places of `max_detections`.

    Args:
        data: a set from which no classes have been chosen yet.
        is_aside: a flag for each prediction.
        protocol: if its limit spans the classes, the flags become the column `uses_no_place` for `WholeSet`.
        reason: ends the key under which `left_out` counts the predictions.
    """
    if not is_aside.any():
        return data
    whole = replace(data, pred=data.pred.with_columns(uses_no_place=is_aside)) if protocol.limit_spans_classes else data
    left_out = {**data.left_out, f"objects_{reason}": 0}  # the notes name objects first, as after `select_classes`
    return _keep_predictions(replace(_as_subset(data), all_classes=whole, left_out=left_out), ~is_aside, reason)


def _as_subset(data: DetectionSet) -> ClassSubset:
    if isinstance(data, ClassSubset):
        return data
    return ClassSubset(**{field.name: getattr(data, field.name) for field in fields(data)}, all_classes=data)


def _keep_predictions(data: DetectionSet, is_kept: Tensor, reason: str) -> DetectionSet:
    pred = data.pred.select(where_true(is_kept))
    key = f"predictions_{reason}"
    dropped = data.left_out.get(key, 0) + len(data.pred) - len(pred)
    return replace(data, pred=pred, left_out={**data.left_out, key: dropped})
