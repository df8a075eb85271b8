"""Cut a large set into ranges of classes, and join their matches again.

Classes are independent. So the ranges bound the working memory, and the CPU works on several at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.engine.ranking import Ranking, only_ranked
from aircraft_torch.detection.instances import DetectionSet, Instances
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.utils.tensors import (
    chunk_rows,
    compact,
    large_empty,
    positions,
    running_total,
    send,
    take,
    where_true,
)

_SAMPLE_STEP = 13  # a prime, so that it does not pick the same places in every image
_MAX_THREADS = 4  # the Python between the tensor operations runs in one thread at a time
_ROW = "row_in_whole_set"


class Task(NamedTuple):
    """Some or all of the instances in `data`, labelled by their position in `class_labels`."""

    data: DetectionSet
    protocol: Protocol
    pred: Instances
    gt: Instances
    class_labels: Tensor
    fills: Tensor | None  # [C]
    left_out: dict[str, int]


def class_ranges(label: Tensor, classes: int) -> list[slice]:
    """Ranges of class numbers with about equal numbers of predictions. A small set is one range."""
    chunks = label.shape[0] // chunk_rows(label)
    for_memory = 1 if chunks < 8 else min(chunks // 2, 16)  # each range costs a pass over all rows
    for_threads = min(1 + chunks, torch.get_num_threads(), _MAX_THREADS) if label.is_cpu else 1
    ranges = math.ceil(for_memory / for_threads) * for_threads
    if ranges == 1:
        return [slice(0, classes)]
    sample = label[::_SAMPLE_STEP]
    before_class = running_total(torch.bincount(sample)).cpu()
    even_cuts = torch.arange(1, ranges) * sample.shape[0] // ranges
    cuts = sorted({0, *(before_class - even_cuts[:, None]).abs().argmin(1).tolist(), classes})
    return [slice(first, last) for first, last in pairwise(cuts)]


def of_classes(instances: Instances, numbers: slice) -> Instances:
    """The instances of a range of classes, which are numbered from 0 again."""
    nearest = instances.label.clamp(numbers.start, numbers.stop - 1)
    rows = where_true(nearest.eq_(instances.label).bool())  # the CPU vectorises a comparison only within one type
    chosen = instances.select(rows)
    return replace(chosen, label=chosen.label.long().sub_(numbers.start)).with_columns(**{_ROW: rows})


class Part(NamedTuple):
    """What `join_matches` needs of the `Matches` of one range, in narrow types. Rows are those of the whole set."""

    ranking: Ranking
    rank_in_level: Tensor
    gt_row: Tensor  # of each column of `gt_in_level`
    gt_in_level: Tensor
    attempts_per_threshold: list[int]
    attempt_rank: Tensor
    matched_gt: Tensor  # with a single level if one matching serves all
    finds_gt: Tensor
    counts_as_tp: Tensor

    @classmethod
    def of(cls, matches: Matches, objects: int) -> "Part":
        """Given the number of objects in the whole set."""
        protocol = matches.protocol
        gt_row = matches.gt.columns[_ROW]
        matched_gt = matches.matched_gt if protocol.matches_each_level else matches.matched_gt[:1]
        row_or_no_match = pad(gt_row, (0, 1), value=objects).int()
        return cls(
            matches.ranking._replace(row=take(matches.pred.columns[_ROW], matches.ranking.row)),
            matches.rank_in_level,
            gt_row,
            matches.gt_in_level,
            torch.bincount(matches.attempt_threshold, minlength=len(protocol.iou_thresholds)).tolist(),
            matches.attempt_rank.int(),
            take(row_or_no_match, matched_gt.reshape(-1)).view_as(matched_gt),
            matches.finds_gt,
            matches.counts_as_tp,
        )


def join_matches(parts: Sequence[Part], whole: Task) -> Matches:
    """What matching all classes at once would give."""
    first = parts[0]
    device = first.finds_gt.device
    pred, ranking = only_ranked(whole.pred, _joined_ranking([part.ranking for part in parts]))
    gt_in_level = first.gt_in_level.new_empty(first.gt_in_level.shape[0], len(whole.gt))
    attempt_ranks = []
    first_rank = 0
    for part in parts:
        gt_in_level.index_copy_(1, part.gt_row, part.gt_in_level)
        attempt_ranks.append(part.attempt_rank + first_rank)
        first_rank += part.ranking.row.shape[0]

    per_threshold = send([part.attempts_per_threshold for part in parts], device).sum(0)
    attempts = sum(part.attempt_rank.shape[0] for part in parts)

    def by_attempt(tables: list[Tensor], dtype: torch.dtype) -> Tensor:
        """The attempts are in order of threshold, and then of rank."""
        pieces = [table.split(part.attempts_per_threshold, -1) for table, part in zip(tables, parts, strict=True)]
        joined = large_empty([*tables[0].shape[:-1], attempts], dtype, device)
        return torch.cat([piece for of_parts in zip(*pieces, strict=True) for piece in of_parts], -1, out=joined)

    finds_gt = by_attempt([part.finds_gt for part in parts], torch.bool)
    counts_as_tp = finds_gt
    if first.counts_as_tp is not first.finds_gt:
        counts_as_tp = by_attempt([part.counts_as_tp for part in parts], torch.bool)
    return Matches(
        protocol=whole.protocol,
        images=whole.data.images,
        source_image=whole.data.source_image,
        class_labels=whole.class_labels,
        pred=pred,
        gt=whole.gt,
        ranking=ranking,
        left_out=whole.left_out,
        gt_in_level=gt_in_level,
        rank_in_level=torch.cat([part.rank_in_level for part in parts], dim=1),
        attempt_threshold=torch.repeat_interleave(per_threshold, output_size=attempts),
        attempt_rank=by_attempt(attempt_ranks, torch.int64),
        matched_gt=by_attempt([part.matched_gt for part in parts], torch.int32).expand_as(finds_gt),
        finds_gt=finds_gt,
        counts_as_tp=counts_as_tp,
    )


def _joined_ranking(rankings: Sequence[Ranking]) -> Ranking:
    row = torch.cat([ranking.row for ranking in rankings])
    class_size = torch.cat([ranking.class_start.diff() for ranking in rankings])
    numbers = compact(positions(class_size), class_size.shape[0] + 1)
    label = numbers.repeat_interleave(class_size, output_size=row.shape[0])
    places = [ranking.place_in_image for ranking in rankings if ranking.place_in_image is not None]
    return Ranking(row, label, running_total(class_size), torch.cat(places) if places else None)
