"""From a `DetectionSet` to `Matches`: select, rank, find overlaps, match, and count each outcome at its size level."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from aircraft_torch.detection.engine.fills import median_fills
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.engine.matching import MatchRules, list_choices
from aircraft_torch.detection.engine.overlaps import find_overlaps
from aircraft_torch.detection.engine.parts import Part, Task, class_ranges, join_matches, of_classes
from aircraft_torch.detection.engine.ranking import number_classes, rank_predictions
from aircraft_torch.detection.engine.selection import select_rows
from aircraft_torch.detection.engine.shortcuts import match_quickly
from aircraft_torch.detection.geometry.chunks import map_on
from aircraft_torch.detection.instances import DetectionSet, Instances, SizeSource
from aircraft_torch.detection.levels import level_membership
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.utils.sorting import invert
from aircraft_torch.utils.tensors import compact, send, take, take_columns

Result = TypeVar("Result")


def match_all(data: DetectionSet, protocol: Protocol) -> Matches:
    """Match a set that has passed `validate`."""
    return match_and_apply(lambda matches: None, data, protocol)[0]


def match_in_parts(function: Callable[[Matches], Result], data: DetectionSet, protocol: Protocol) -> list[Result]:
    """A function of the matches of each range of classes (see `parts.py`). The matches themselves are not kept."""
    return _apply_to_parts(function, *_prepare(data, protocol))


def match_and_apply(
    function: Callable[[Matches], Result], data: DetectionSet, protocol: Protocol
) -> tuple[Matches, list[Result]]:
    """The results of `match_all` and of `match_in_parts`, from one matching."""
    whole, ranges = _prepare(data, protocol)
    if len(ranges) == 1:
        matches = _match(whole)
        return matches, [function(matches)]
    parts = _apply_to_parts(lambda matches: (Part.of(matches, len(whole.gt)), function(matches)), whole, ranges)
    return join_matches([part for part, _ in parts], whole), [result for _, result in parts]


def _prepare(data: DetectionSet, protocol: Protocol) -> tuple[Task, list[slice]]:
    """The steps that look at all classes, and the ranges of classes for the others."""
    pred, gt, left_out = select_rows(data, protocol)
    classes = number_classes(pred.label, gt.label)
    count = classes.labels.shape[0]
    pred = replace(pred, label=classes.pred)
    gt = replace(gt, label=classes.gt)
    fills = None
    if protocol.scales_boxes_by_fill and gt.has_sizes:
        fills = median_fills(gt.without_column("in_slice"), count)
    pred = data.with_scaled_sizes(pred)
    gt = data.with_scaled_sizes(gt)
    return Task(data, protocol, pred, gt, classes.labels, fills, left_out), class_ranges(pred.label, count)


def _apply_to_parts(function: Callable[[Matches], Result], whole: Task, ranges: list[slice]) -> list[Result]:
    if len(ranges) == 1:
        return [function(_match(whole))]
    bound = whole.class_labels.shape[0] + 1
    sides = [replace(side, label=compact(side.label, bound)) for side in (whole.pred, whole.gt)]

    @torch.inference_mode(torch.is_inference_mode_enabled())  # a new thread does not inherit the mode
    def of_range(numbers: slice) -> Result:
        pred, gt = (of_classes(side, numbers) for side in sides)
        fills = None if whole.fills is None else whole.fills[numbers]
        return function(_match(whole._replace(pred=pred, gt=gt, class_labels=whole.class_labels[numbers], fills=fills)))

    return map_on(whole.class_labels.device, of_range, ranges)


def _match(task: Task) -> Matches:
    data, protocol, pred, gt, class_labels, fills, left_out = task

    def in_level(sizes: Tensor) -> Tensor:
        return level_membership(sizes, protocol.levels, closed=protocol.levels_are_closed)

    # A slice by a field of objects is matched like the whole set, and its other objects are ignored afterwards.
    in_slice = gt.columns.get("in_slice")
    gt = gt.without_column("in_slice")
    images = data.images
    classes = class_labels.shape[0]
    pred, ranking = rank_predictions(pred, images, classes, max(protocol.max_detections, default=None))
    overlaps = find_overlaps(pred, gt, images, min(protocol.min_ious), classes)
    overlaps = overlaps._replace(pred=take(invert(ranking.row), overlaps.pred))
    choices = list_choices(overlaps, len(pred), gt.is_crowd, protocol)

    gt_in_level = in_level(gt.pixels).logical_and_(gt.is_required)
    rules = MatchRules(
        min_iou=send(protocol.min_ious, class_labels.device, np.float64),
        is_last_resort=~(gt_in_level if protocol.matches_each_level else gt_in_level[:1]),
        is_shared=~gt.is_required if protocol.difficult_is_shared else gt.is_crowd,
    )
    attempts, matched_gt = match_quickly(choices, rules)
    matched_gt = matched_gt.expand(gt_in_level.shape[0], -1)
    attempt_rank = take(choices.rank, attempts.pred)

    # A true positive counts at its object's level, unless one matching serves all levels and it has its own size.
    finds_gt = take_columns(pad(gt_in_level, (0, 1)), matched_gt)
    rank_in_level = in_level(take(_size_without_match(pred, fills), ranking.row))
    counts_as_tp = finds_gt
    if pred.has_sizes and not protocol.matches_each_level:
        has_no_size = take(pred.is_sized_by(SizeSource.BOX), take(ranking.row, attempt_rank))
        counts_as_tp = torch.where(has_no_size, finds_gt, take_columns(rank_in_level, attempt_rank) & finds_gt[0])
    if "may_be_unlabelled" in pred.columns:
        rank_in_level.logical_and_(~take(pred.columns["may_be_unlabelled"], ranking.row))
    matches = Matches(
        protocol=protocol,
        images=images,
        source_image=data.source_image,
        class_labels=class_labels,
        pred=pred,
        gt=gt,
        ranking=ranking,
        left_out=left_out,
        gt_in_level=gt_in_level,
        rank_in_level=rank_in_level,
        attempt_threshold=attempts.threshold,
        attempt_rank=attempt_rank,
        matched_gt=matched_gt,
        finds_gt=finds_gt,
        counts_as_tp=counts_as_tp,
    )
    return matches if in_slice is None else matches.within_slice(in_slice)


def _size_without_match(pred: Instances, fills: Tensor | None) -> Tensor:
    """`[N]`: a prediction's own pixel count if it has one, and otherwise its area times its class's fill."""
    size = pred.pixels if pred.has_sizes else pred.geometry.area()
    if fills is None:
        return size
    scaled = take(fills, pred.label).mul_(size)
    return torch.where(pred.is_sized_by(SizeSource.BOX), scaled, size) if pred.has_sizes else scaled
