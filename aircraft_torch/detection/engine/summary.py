"""The headline figures: what `PixelLevelMAP.compute` returns."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.engine.average_precision import Curves, Scores, class_mean
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.utils.tensors import take


class ClassResults(NamedTuple):
    """All that the summary needs of some classes. It is small, so the `Matches` behind it can be freed."""

    ap: Tensor  # [L, T, C]
    recall: Tensor  # [L + reported limits, T, C]
    objects: Tensor  # [C]


class Summary(NamedTuple):
    """The figures with their keys."""

    keys: list[str]
    values: Tensor
    unfound_share: Tensor  # of all objects, those in classes with a recall below 0.2 at the first threshold


def class_results(matches: Matches, curves: Curves, scores: Scores) -> ClassResults:
    """No match depends on later predictions, so recall under a lower `max_detections` needs no new matching."""
    recalls = [scores.recall]
    if matches.ranking.place_in_image is not None:
        place = take(matches.ranking.place_in_image, matches.attempt_rank)
        objects = scores.objects[:1].double()
        for limit in matches.protocol.reported_limits:
            recalls.append(curves.true_positives_among(place < min(limit, len(matches.pred))) / objects)
    return ClassResults(scores.ap, torch.cat(recalls), scores.objects[0, 0])


def summarise(parts: Sequence[ClassResults], protocol: Protocol) -> Summary:
    """Take the means over the classes of all parts."""
    suffixes = ["", *(f"_{level.name}" for level in protocol.levels)]
    keys = [f"map{suffix}" for suffix in suffixes] + [f"map_{percent}" for percent in protocol.headline_thresholds]
    keys += [f"mar{suffix}" for suffix in suffixes] + [f"mar_{limit}" for limit in protocol.reported_limits]

    ap, recall, objects = parts[0] if len(parts) == 1 else (torch.cat(t, dim=-1) for t in zip(*parts, strict=True))
    by_threshold = ap[0].nanmean(1)
    headlines = [by_threshold[index : index + 1] for index in protocol.headline_thresholds.values()]
    unfound_share = (objects * (recall[0, 0] < 0.2)).sum() / objects.sum()
    return Summary(keys, torch.cat([class_mean(ap), *headlines, class_mean(recall)]), unfound_share)
