"""What became of each detection and object at the first IoU threshold, and what follows from that."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.engine.overlaps import find_overlaps
from aircraft_torch.detection.engine.pipeline import Part
from aircraft_torch.detection.geometry.boxes import Boxes
from aircraft_torch.detection.instances import Detections, Objects
from aircraft_torch.utils.tensors import take, take_columns, where_true

POOR_BOX_IOU = 0.1


class Cause(IntEnum):
    """Why a detection is false or an object is missed. The first that applies counts."""

    DUPLICATE = 0  # a good box on an object that was taken
    WRONG_CLASS = 1  # a good box on an object of another class
    POOR_BOX = 2  # the right class, and an IoU from POOR_BOX_IOU up to the threshold
    BACKGROUND = 3  # none of those; for an object, nothing was detected there


class Outcomes(NamedTuple):
    """Row 0 of each table is the level that holds everything. Rows carry their own labels."""

    detections: Detections
    objects: Objects
    tp: Tensor  # [L, N] bool
    fp: Tensor  # [L, N] bool
    holds: Tensor  # [L, G] bool, the level has to find the object
    found_at: Tensor  # [L, G] float64, the score of the detection that found it, or NaN

    @property
    def missed(self) -> Tensor:
        """`[L, G]` bool."""
        return self.holds & self.found_at.isnan()


class Counts(NamedTuple):
    """True positives, false positives and misses."""

    tp: Tensor
    fp: Tensor
    fn: Tensor

    @property
    def f1(self) -> Tensor:
        """NaN where all three are 0."""
        return 2 * self.tp.double() / (2 * self.tp + self.fp + self.fn)


def gather_outcomes(parts: Sequence[Part]) -> Outcomes:
    """The outcomes of all classes."""
    detections, objects, *tables = zip(*map(_outcomes_of, parts), strict=True)
    return Outcomes(_stack_rows(detections), _stack_rows(objects), *(torch.cat(table, dim=1) for table in tables))


def _stack_rows(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Detections | Objects | Boxes):
        return type(parts[0])(*map(_stack_rows, zip(*parts, strict=True)))
    return None if parts[0] is None else torch.cat(list(parts))


def _outcomes_of(part: Part) -> Outcomes:
    credit, nothing = part.credit, part.objects.label.shape[0]
    first = int((credit.claims.threshold == 0).sum())
    rank, taken = credit.claims.detection[:first], credit.claims.object[:, :first]
    place = rank.expand_as(taken)
    tp = torch.zeros_like(credit.liable).scatter_(1, place, credit.hit[:, :first])
    fp = credit.liable.scatter(1, place, take_columns(credit.liable, rank) & (taken == nothing))

    ranked = part.detections.select(part.ranking.row)
    found_at = torch.full((tp.shape[0], nothing + 1), torch.nan, dtype=torch.float64, device=tp.device)
    found_at.scatter_(
        1, taken.masked_fill(~credit.found[:, :first], nothing), take(ranked.score, rank).double().expand_as(taken)
    )
    detections = ranked._replace(label=take(part.labels, ranked.label))
    objects = part.objects._replace(label=take(part.labels, part.objects.label))
    return Outcomes(detections, objects, tp, fp, credit.holds, found_at[:, :-1])


def counts_above(outcomes: Outcomes, level: int, scores: Tensor) -> Counts:
    """A level's counts if only detections with at least some score were kept, for each of some float64 scores.

    Dropping later detections changes no earlier match, so this needs no new matching.
    """

    def reaching(values: Tensor) -> Tensor:
        return values.shape[0] - torch.searchsorted(values.double().sort().values, scores)

    found_at, holds = outcomes.found_at[level], outcomes.holds[level]
    tp, fp = (reaching(outcomes.detections.score[kind[level]]) for kind in (outcomes.tp, outcomes.fp))
    return Counts(tp, fp, holds.sum() - reaching(found_at[~found_at.isnan()]))


def best_f1_score(outcomes: Outcomes, level: int) -> float:
    """The score threshold with a level's highest F1, and the highest such threshold. NaN if the level has no hit."""
    hits, found_at = outcomes.detections.score[outcomes.tp[level]].double(), outcomes.found_at[level]
    if not hits.shape[0]:
        return torch.nan
    scores = torch.cat([hits, found_at[~found_at.isnan()]]).unique().flip(0)
    return scores[counts_above(outcomes, level, scores).f1.nan_to_num().argmax()].item() + 0.0  # never -0.0


def find_causes(outcomes: Outcomes, images: int, floor: float) -> tuple[Tensor, Tensor]:
    """A `Cause` for each detection and each object; it has a meaning only for false positives and misses.

    `floor` is the least IoU that passes the first threshold.
    """
    false, solid = where_true(outcomes.fp.any(0)), where_true(~outcomes.objects.crowd)
    ours, theirs = outcomes.detections.select(false), outcomes.objects.select(solid)
    classless = ours._replace(label=torch.zeros_like(ours.label)), theirs._replace(label=torch.zeros_like(theirs.label))
    detection, thing, iou = find_overlaps(*classless, images, 1, min(floor, POOR_BOX_IOU))
    same, good = take(ours.label, detection) == take(theirs.label, thing), iou >= floor
    duplicate, wrong_class, poor_box, background = map(int, Cause)
    cause = torch.where(good, torch.where(same, duplicate, wrong_class), torch.where(same, poor_box, background))

    def first_cause(rows: Detections | Objects, row: Tensor, cause: Tensor) -> Tensor:
        return torch.full_like(rows.label, background).scatter_reduce_(0, row, cause, "amin")

    # A good box that fits a neighbour better was, for the object that it missed, a poor one.
    of_object = first_cause(outcomes.objects, take(solid, thing), cause.masked_fill(cause == duplicate, poor_box))
    return first_cause(outcomes.detections, take(false, detection), cause), of_object
