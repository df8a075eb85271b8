"""The headline figures: what `PixelLevelMAP.compute` returns."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.engine.average_precision import Curves, Scores, class_mean, join_classes
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.protocol import FREQUENCIES, Protocol
from aircraft_torch.utils.tensors import send


class ClassResults(NamedTuple):
    """All that the summary needs of some classes. It is small, so the `Matches` behind it can be freed."""

    ap: Tensor  # [L, T, C]
    recall: Tensor  # [L + reported limits, T, C]
    objects: Tensor  # [C]
    labels: Tensor  # [C]
    weights: Tensor | None  # [L, 1, C]


class Summary(NamedTuple):
    """The figures with their keys."""

    keys: list[str]
    values: Tensor
    unfound_share: Tensor  # of all objects, those in classes with a recall below 0.2 at the first threshold


def score_classes(matches: Matches) -> tuple[Scores, ClassResults]:
    """No match depends on later predictions, so recall under a lower `max_detections` needs no new matching."""
    curves = Curves(matches)
    scores = curves.score()
    recalls = [scores.recall]
    if limits := matches.protocol.reported_limits:
        if len(limits) > 1:
            recalls.append(curves.recall_within(limits[:-1], scores.objects[:1]))
        recalls.append(scores.recall[:1])
    objects = scores.objects[0, 0]
    return scores, ClassResults(scores.ap, torch.cat(recalls), objects, matches.class_labels, scores.class_weights)


def summarise(parts: Sequence[ClassResults], protocol: Protocol, class_frequencies: Mapping[int, str]) -> Summary:
    """Take the means over the classes of all parts."""
    suffixes = ["", *(f"_{level.name}" for level in protocol.levels)]
    keys = [f"map{suffix}" for suffix in suffixes] + [f"map_{percent}" for percent in protocol.headline_thresholds]
    keys += [f"map_{frequency}" for frequency in FREQUENCIES if protocol.reports_frequencies]
    keys += [f"mar{suffix}" for suffix in suffixes] + [f"mar_{limit}" for limit in protocol.reported_limits]

    ap, recall, objects, labels, weights = join_classes(parts)
    levels = len(ap)
    if weights is not None:  # the recalls under each limit are for all sizes
        weights = torch.cat([weights, weights, weights[:1].expand(len(recall) - levels, -1, -1)])
    by_threshold = class_mean(torch.cat([ap, recall]), weights)
    means = by_threshold.nanmean(1)
    values = [means[:levels], *(by_threshold[0, index : index + 1] for index in protocol.headline_thresholds.values())]
    if protocol.reports_frequencies:
        values.append(_map_by_frequency(ap[0], labels, class_frequencies))
    values.append(means[levels:])
    unfound_share = (objects * (recall[0, 0] < 0.2)).sum() / objects.sum()
    return Summary(keys, torch.cat(values), unfound_share)


def _map_by_frequency(ap: Tensor, labels: Tensor, class_frequencies: Mapping[int, str]) -> Tensor:
    """One mAP for each of `FREQUENCIES`, from `[T, C]` APs. It is NaN if no class is known to have that frequency."""
    of_class = [class_frequencies.get(label) for label in labels.tolist()]
    is_member = send([[own == frequency for own in of_class] for frequency in FREQUENCIES], ap.device, bool)
    return class_mean(ap[None], is_member[:, None]).nanmean(1)
