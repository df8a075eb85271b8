"""The first half of a detection report: mAP, counts, intervals and confidence thresholds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from aircraft_torch.detection.analysis.intervals import Jackknife
from aircraft_torch.detection.analysis.thresholds import (
    Counts,
    as_typed,
    best_f1_threshold,
    counts_at,
    describe_score,
    with_fewest_digits,
)
from aircraft_torch.detection.engine.average_precision import join_classes
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.engine.pipeline import match_and_apply
from aircraft_torch.detection.engine.summary import score_classes, summarise
from aircraft_torch.detection.instances import DetectionSet
from aircraft_torch.detection.plausibility import check_plausible, find_warnings
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.detection.report import notes
from aircraft_torch.detection.report.crops import ReadImage
from aircraft_torch.detection.report.standard import standard_table
from aircraft_torch.detection.validation import describe_inverted, is_inverted
from aircraft_torch.errors import InputError
from aircraft_torch.rendering.table import Exact, Table, percent, plain, printable
from aircraft_torch.utils.statistics import MIN_IMAGES


class ScoreTables:
    """The base of `DetectionReport`, which describes the attributes. It matches a set, unless `matches` are given."""

    _threshold_scope = ""  # says on which data `default_score` was chosen, if not on this report's own

    def __init__(
        self,
        data: DetectionSet,
        protocol: Protocol,
        class_names: Mapping[int, str] | None = None,
        pictures: ReadImage | None = None,
        trust: bool = False,
        matches: Matches | None = None,
        input_size: tuple[int, int] | None = None,
    ) -> None:
        if data.iou_type == "segm":  # so that reports from tensors and from files have equal settings
            protocol = replace(protocol, size_rule=protocol.size_rule.for_masks())
        self._data = data
        self.protocol = protocol
        self.iou_type = data.iou_type
        self.input_size = input_size
        self.remarks = list(data.remarks)
        self.pictures = pictures
        self.image_names = data.image_names
        self._inverted = int(is_inverted(data.pred).sum())
        if matches is None:
            matches, parts = match_and_apply(score_classes, data, protocol)
        else:
            parts = [score_classes(matches)]
        self.matches = matches
        self._scores = join_classes([scores for scores, _ in parts])
        summary = summarise([results for _, results in parts], protocol, data.class_frequencies)
        self.summary = dict(zip(summary.keys, summary.values.tolist(), strict=True))
        labels = self.matches.class_labels.tolist()
        self._given_class_names = dict(class_names or {})  # also of the classes that are not scored
        self.class_names = {label: self._given_class_names.get(label, str(label)) for label in labels}
        self.warnings = find_warnings(data, protocol) + describe_inverted(self._inverted, protocol)
        if not trust:
            check_plausible(data, protocol, summary.unfound_share, self.class_names)

    def _by_level(self, title: str, columns: Mapping[str, Any], note: str = "") -> Table:
        """A table from columns that start with the level of all sizes, as the engine's do."""
        names = ["all", *(level.name for level in self.protocol.levels)]
        table = Table(title, {"level": names, **columns}, note)
        table.rows.append(table.rows.pop(0))
        return self._with_input_size(table)

    @property
    def _input_clause(self) -> str:
        return notes.describe_input_size(self.input_size)

    def _with_input_size(self, table: Table) -> Table:
        """Say in the title of a table by size if the sizes are those at the network's input."""
        if self._input_clause:
            table.title += f", {self._input_clause}"
        return table

    # Counts and mAP.

    @property
    def _class_counts(self) -> list[Tensor]:
        """Objects, TP, FP and FN, each `[L, C]`."""
        return [table[:, 0] for table in (self._scores.objects, self._scores.tp, self._scores.fp, self._scores.fn)]

    def summary_table(self) -> Table:
        """The numbers that the protocol's own tool prints, such as COCO's twelve."""
        aps = zip(self.class_names.values(), self._scores.ap[0].nanmean(0).tolist(), strict=True)
        class_aps = [row for row in aps if not math.isnan(row[1])]
        return self._with_input_size(standard_table(self.protocol, self.iou_type, self.summary, class_aps))

    def overview(self, score: float | None = None) -> Table:
        """Each size level's mAP, and its counts at a confidence threshold. The note says what was scored."""
        threshold = self._threshold(score)
        counts = self._counts_at([threshold] * (len(self.protocol.levels) + 1))
        rates = _rates(self.matches.gt_in_level.sum(1), *counts)
        columns = {"objects": rates.pop("objects"), "map": self._scores.mean_ap, **rates}
        chosen = f", which gives the best F1{self._threshold_scope}" if score is None and threshold > -math.inf else ""
        iou = self.protocol.describe_thresholds(self.iou_type, first_only=True)
        note = f"TP, FP, FN, precision and recall are at {iou} and {describe_score(threshold)}{chosen}."
        if not torch.equal(columns["objects"], counts.tp + counts.fn):
            note += (
                " A true positive with a mask or an area counts at its own size, "
                "so a size level's objects need not be its TP + FN."
            )
        return self._by_level(self._title, columns, "\n".join([note, *self._notes]))

    def describe(self, score: float | None = None) -> str:
        """`summary_table` and `overview` as text. The first is left out if it says nothing more than the second."""
        summary = [self.summary_table()] if self.protocol.has_more_than_one_figure else []
        return "\n\n".join(map(repr, [*summary, self.overview(score)]))

    def levels(self) -> Table:
        """Each size level's mAP, and its counts for predictions of any confidence."""
        columns = {**_rates(*(table.sum(1) for table in self._class_counts)), "map": self._scores.mean_ap}
        iou = self.protocol.describe_thresholds(self.iou_type, first_only=True)
        note = f"The counts are at {iou}, for predictions of any confidence."
        return self._by_level(self._title, columns, "\n".join([note, *self._notes]))

    @property
    def _title(self) -> str:
        thresholds = self.protocol.describe_thresholds(self.iou_type)
        return f"mAP by object area in pixels ({self.protocol.name} protocol, {thresholds})"

    @property
    def _notes(self) -> list[str]:
        unpaired = notes.describe_unpaired_classes(self._scores, list(self.class_names.values()))
        lines = [*map(printable, self.remarks), self.describe_scored(), self.describe_sizes(), unpaired]
        return [*filter(None, lines), *self._warning_lines]

    def classes(self) -> Table:
        """The same for each class and size level."""
        levels = [*(level.name for level in self.protocol.levels), "all"]
        *counts, ap = (table.roll(-1, 0).T.reshape(-1) for table in [*self._class_counts, self._scores.ap.nanmean(1)])
        names = [name for name in self.class_names.values() for _ in levels]
        columns: dict[str, Any] = {
            "class": names,
            "level": levels * len(self.class_names),
            **_rates(*counts),
            "map": ap,
        }
        return self._with_input_size(Table("By class", columns))

    def left_out(self) -> dict[str, int]:
        """How many things of each kind do not count in mAP, for the kinds that occur."""
        return notes.count_left_out(self._data, self.matches, self._scores)

    def describe_scored(self) -> str:
        """How many images, objects and predictions there are, and `left_out`, in words."""
        return notes.describe_scored(self._data, self.matches, self.left_out())

    def pixel_counts(self) -> dict[str, int]:
        """How many objects were sized from each source or are absent from their map, and predictions have a size."""
        return notes.count_size_sources(self._data)

    def describe_sizes(self) -> str:
        """`pixel_counts` in words."""
        return notes.describe_size_sources(self._data, self.protocol)

    @property
    def _warning_lines(self) -> list[str]:
        return [f"Warning: {printable(warning)}." for warning in self.warnings]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for what is undefined."""

        def named(table: Table) -> list[dict[str, Any]]:
            return [
                {"name": row["level"], **{k: v for k, v in row.items() if k not in ("class", "level")}} for row in table
            ]

        rows = named(self.classes())
        step = len(self.protocol.levels) + 1
        classes = []
        for number, (label, name) in enumerate(self.class_names.items()):
            *levels, overall = rows[number * step : (number + 1) * step]
            classes.append({**overall, "name": name, "label": label, "levels": levels})
        result = {
            "protocol": self.protocol.name,
            "iou_type": self.iou_type,
            "iou_thresholds": self.protocol.iou_thresholds,
            "max_detections": self.protocol.max_detections,
            "images": self._data.images,
            "predictions": len(self._data.pred),
            "inverted_predictions": self._inverted,
            "left_out": self.left_out(),
            "pixel_counts": self.pixel_counts(),
            "remarks": self.remarks,
            "warnings": self.warnings,
            "summary": self.summary,
            "levels": named(self.levels())[:-1],
            "classes": classes,
        }
        return dict(plain(result))

    def __repr__(self) -> str:
        return self.describe()

    # Intervals.

    @cached_property
    def _jackknife(self) -> Jackknife:
        return Jackknife(self.matches, self._scores)

    def _with_cautions(self, title: str, columns: Mapping[str, Any], estimate: str) -> Table:
        """The column `caution` says why a level has no interval."""
        cautions = [
            "no objects" if not images else "too few images" if images < MIN_IMAGES else ""
            for images in self._jackknife.effective_images.tolist()
        ]
        note = f"An interval is for the mean {estimate} of test sets of this size, drawn like this one."
        return self._by_level(title, {**columns, "caution": cautions}, note)

    def intervals(self, resamples: int = 1000, confidence: float = 0.95, seed: int = 0) -> Table:
        """For each size level, an interval for the mean mAP of test sets of this size, or NaN with too few images."""
        low, high = self._jackknife.interval(resamples, confidence, seed)
        columns = {"objects": self._class_counts[0].sum(1), "map": self._jackknife.mean_ap, "low": low, "high": high}
        title = f"mAP with {percent(confidence)} intervals (jackknife over images, {resamples:,} resamples)"
        return self._with_cautions(title, columns, "mAP")

    def compare(self, baseline: "ScoreTables", resamples: int = 1000, confidence: float = 0.95, seed: int = 0) -> Table:
        """This model's mAP less another's on the same ground truth, with an interval from the same resamples."""
        if self.protocol != baseline.protocol or not self._data.has_same_ground_truth(baseline._data):
            raise InputError("two models can be compared only with the same ground truth, image order and settings")
        new = self._jackknife.mean_ap
        old = baseline._jackknife.mean_ap
        low, high = self._jackknife.paired_interval(baseline._jackknife, resamples, confidence, seed)
        columns = {"map": new, "baseline": old, "difference": new - old, "low": low, "high": high}
        title = f"Paired difference from the baseline, with {percent(confidence)} intervals"
        return self._with_cautions(title, columns, "difference")

    # Confidence thresholds.

    @cached_property
    def default_score(self) -> float:
        """The confidence threshold with the best overall F1, or -inf if nothing was found."""
        score = best_f1_threshold(self.matches, 0)
        return -math.inf if math.isnan(score) else score

    def _threshold(self, score: float | None) -> Exact:
        """A confidence threshold, with the digits that select the same predictions when they are passed back."""
        if score is None:
            return self._default_threshold
        return score if isinstance(score, Exact) else as_typed(score, self.matches.pred.score)

    @cached_property
    def _default_threshold(self) -> Exact:
        return with_fewest_digits(self.default_score, self.matches.pred.score)

    def _counts_at(self, scores: Sequence[float]) -> Counts:
        """Each size level's counts at its own threshold. NaN keeps every prediction."""
        # Rounding to the scores' dtype matters: a float32 score of 0.7 is a little under 0.7, but is meant to count.
        thresholds = self.matches.pred.score.new_tensor([-math.inf if math.isnan(s) else s for s in scores])
        by_level = [counts_at(self.matches, level, threshold) for level, threshold in enumerate(thresholds.split(1))]
        return Counts(*map(torch.cat, zip(*by_level, strict=True)))

    def _at_thresholds(self, title: str, scores: Sequence[float]) -> Table:
        counts = self._counts_at(scores)
        rates = _rates(self.matches.gt_in_level.sum(1), *counts)
        return self._by_level(title, {"score": map(self._threshold, scores), **rates, "f1": counts.f1})

    def at_score(self, score: float) -> Table:
        """Precision, recall and F1 at a confidence threshold."""
        title = f"At a confidence threshold of {self._threshold(score).text}"
        return self._at_thresholds(title, [score] * (len(self.protocol.levels) + 1))

    def best_f1(self) -> Table:
        """For each size level, the confidence threshold with the highest F1."""
        best = [best_f1_threshold(self.matches, level) for level in range(len(self.protocol.levels) + 1)]
        scores = [with_fewest_digits(score, self.matches.pred.score) for score in best]
        return self._at_thresholds("At the confidence threshold with each size level's best F1", scores)


def _rates(objects: Tensor, tp: Tensor, fp: Tensor, fn: Tensor) -> dict[str, Tensor]:
    precision = tp.double() / (tp + fp)
    recall = tp.double() / (tp + fn)
    return {"objects": objects, "tp": tp, "fp": fp, "fn": fn, "precision": precision, "recall": recall}
