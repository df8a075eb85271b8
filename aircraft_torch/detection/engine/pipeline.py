"""The detection engine, start to end: rank, find overlaps, match, credit, score."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aircraft_torch.detection.engine.average_precision import Curves, Scores, class_mean
from aircraft_torch.detection.engine.counting import Credit, credit_by_coco, credit_by_pixels, median_fills
from aircraft_torch.detection.engine.matching import by_preference
from aircraft_torch.detection.engine.overlaps import find_overlaps
from aircraft_torch.detection.engine.ranking import Ranking, number_classes, rank_detections
from aircraft_torch.detection.instances import Detections, Objects, Rows, Scenes
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.utils.sorting import invert
from aircraft_torch.utils.tensors import chunk_rows, compact, send, take, where_true


class Part(NamedTuple):
    """The matching of some classes. Its detections and objects are labelled by position in `labels`."""

    labels: Tensor
    detections: Detections
    objects: Objects
    ranking: Ranking
    credit: Credit
    curves: Curves


def match_scenes(scenes: Scenes, protocol: Protocol) -> Iterator[Part]:
    """Match scenes that have passed `check_scenes`.

    Classes do not affect each other, so a large set is matched a range of classes at a time. That
    keeps the working memory to the size of one part. Most sets are one part.
    """
    detections, objects, images = scenes.detections, scenes.objects, len(scenes.names)
    labels, (predicted, true), load = number_classes(detections.label, objects.label)
    detections, objects = (
        detections._replace(label=predicted, score=_narrowed(detections.score)),
        objects._replace(label=true),
    )
    fills = median_fills(objects, labels.shape[0]) if protocol.by_pixels else None

    cuts = _class_ranges(load, 8 * chunk_rows(load))
    for (first, last), ours, theirs in zip(
        pairwise(cuts), _split(detections, cuts), _split(objects, cuts), strict=True
    ):
        yield _match(ours, theirs, images, labels[first:last], protocol, None if fills is None else fills[first:last])


def _narrowed(scores: Tensor) -> Tensor:
    """Scores in float32 if they are float32 values, as they still are after a file or a gather. Those sort faster."""
    narrow = scores.float()
    return narrow if narrow is scores or torch.equal(narrow.double(), scores) else scores


def _class_ranges(load: Tensor, budget: int) -> list[int]:
    """Cut classes into ranges with about `budget` detections, or one class that has more."""
    cuts, held, total = [0], 0, int(load.sum())
    if total > budget:
        budget = max(budget, total // 8)  # each part costs a pass over all rows
        for number, count in enumerate(load.tolist()):
            if held and held + count > budget:
                cuts.append(number)
                held = 0
            held += count
    return [*cuts, load.shape[0]]


def _split(rows: Rows, cuts: list[int]) -> Iterator[Rows]:
    if len(cuts) == 2:
        yield rows
        return
    rows = rows._replace(label=compact(rows.label, cuts[-1] + 1))
    for first, last in pairwise(cuts):
        chosen = rows.select(where_true((rows.label >= first).logical_and_(rows.label < last)))
        yield chosen._replace(label=chosen.label.long().sub_(first))


def _match(
    detections: Detections, objects: Objects, images: int, labels: Tensor, protocol: Protocol, fills: Tensor | None
) -> Part:
    classes = labels.shape[0]
    detections, ranking = rank_detections(detections, images, classes, max(protocol.caps, default=None))
    overlaps = find_overlaps(detections, objects, images, classes, min(protocol.floors))
    overlaps = overlaps._replace(detection=take(invert(ranking.row), overlaps.detection))
    overlaps = by_preference(overlaps, ranking.row.shape[0])

    floors = send(protocol.floors, labels.device, np.float64)
    if fills is None:
        credit = credit_by_coco(detections, objects, ranking, overlaps, floors, protocol.levels)
    else:
        credit = credit_by_pixels(detections, objects, ranking, overlaps, floors, protocol.levels, fills)
    curves = Curves(detections, objects, ranking, credit, floors.shape[0], protocol.by_pixels)
    return Part(labels, detections, objects, ranking, credit, curves)


def join_classes(tables: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
    """Join each part's `[..., C]` tables along the classes."""
    return [parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1) for parts in zip(*tables, strict=True)]


def score_parts(parts: Iterable[Part], weights: Tensor | None = None) -> Scores:
    """The scores of all classes. `weights`, int32 `[images]`, counts each image that many times."""
    return Scores(
        *join_classes(part.curves.scores if weights is None else part.curves.score(weights) for part in parts)
    )


class Summary(NamedTuple):
    """The headline figures."""

    keys: list[str]
    values: Tensor
    unfound_share: Tensor  # of all objects, those in classes that are hardly ever found


@torch.inference_mode()
def summarise(parts: Iterable[Part], protocol: Protocol) -> Summary:
    """Reduce the matching to its headline figures, a part at a time."""
    suffixes = ["", *(f"_{level.name}" for level in protocol.levels)]
    keys = [f"map{suffix}" for suffix in suffixes] + [f"map_{percent}" for percent in protocol.headline_thresholds]
    keys += [f"mar{suffix}" for suffix in suffixes] + [f"mar_{cap}" for cap in protocol.reported_caps]
    ap, recall, objects = join_classes(
        (*_ap_and_recall(part, protocol.reported_caps), part.curves.scores.objects[0, 0]) for part in parts
    )
    at_threshold = ap[0].nanmean(1)
    headlines = [at_threshold[i : i + 1] for i in protocol.headline_thresholds.values()]
    unfound_share = (objects * (recall[0, 0] < 0.2)).sum() / objects.sum()
    return Summary(keys, torch.cat([class_mean(ap), *headlines, class_mean(recall)]), unfound_share)


def _ap_and_recall(part: Part, caps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Recall gets one more row for each cap. No match depends on later detections, so a cap needs no new matching."""
    scores = part.curves.scores
    if part.ranking.depth is None:
        return scores.ap, scores.recall
    depth, objects = take(part.ranking.depth, part.credit.claims.detection), scores.objects[:1].double()
    return scores.ap, torch.cat([scores.recall, *(part.curves.overall_hits(depth < cap) / objects for cap in caps)])
