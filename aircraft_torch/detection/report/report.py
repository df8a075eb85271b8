"""Everything that can be said about one detection result, from one matching."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from aircraft_torch.detection.analysis.error_types import (
    POOR_BOX_IOU,
    Cause,
    Counts,
    Outcomes,
    best_f1_score,
    counts_above,
    find_causes,
    gather_outcomes,
)
from aircraft_torch.detection.analysis.size_bins import SizedObjects
from aircraft_torch.detection.engine.average_precision import class_mean
from aircraft_torch.detection.engine.pipeline import match_scenes, score_parts, summarise
from aircraft_torch.detection.instances import Scenes, SizeSource
from aircraft_torch.detection.levels import LevelsArgument, parse_levels
from aircraft_torch.detection.plausibility import area_warnings, check_plausible
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.detection.report.smallest_size import SizeRecall, smallest_sizes
from aircraft_torch.errors import InputError
from aircraft_torch.rendering.table import Exact, Table, counted, percent, plain, printable
from aircraft_torch.utils.files import PathLike
from aircraft_torch.utils.statistics import (
    MIN_IMAGES,
    Evidence,
    difference_interval,
    effective_count,
    half_samples,
    score_interval,
)
from aircraft_torch.utils.tensors import where_true

_WHAT_IS_COVERED = "An interval is for the mean {} of test sets of this size, drawn like this one."
_SOURCES = {SizeSource.MAP: "maps", SizeSource.MASK: "masks", SizeSource.AREA: "area", SizeSource.BOX: "boxes"}


class DetectionReport:
    """Tables and plots of a detection result. `PixelLevelMAP.report()` and the `evaluate_*` functions make one.

    Counts are at the first IoU threshold. Tables by level end with the row `all`.

    Attributes:
        summary: what `PixelLevelMAP.compute()` gives, as floats.
        warnings: what looks wrong in the input, although the protocol's rules say to score it as it is.
        class_names: label -> name, for the classes that occur.
        image_names: what to call each image.
        pictures: gives an image's photograph by its index, for the crops of `save_html`; or None.
    """

    def __init__(
        self,
        scenes: Scenes,
        protocol: Protocol,
        class_names: Mapping[int, str] | None = None,
        pictures: Callable[[int], Image.Image | None] | None = None,
        trust: bool = False,
    ) -> None:
        self.protocol, self.pictures, self.image_names = protocol, pictures, scenes.names
        self._scenes, self._parts = scenes, list(match_scenes(scenes, protocol))
        self._scores = score_parts(self._parts)
        self._resampled: dict[tuple[int, int], Tensor] = {}
        summary = summarise(self._parts, protocol)
        self.summary = dict(zip(summary.keys, summary.values.tolist(), strict=True))
        self.warnings = [*scenes.warnings, *area_warnings(scenes, protocol)]
        labels = torch.cat([part.labels for part in self._parts]).tolist()
        self.class_names = {label: (class_names or {}).get(label, str(label)) for label in labels}
        if not trust:
            check_plausible(scenes, protocol, summary.unfound_share, self.class_names)

    @cached_property
    def outcomes(self) -> Outcomes:
        """What became of each detection and object."""
        return gather_outcomes(self._parts)

    @cached_property
    def causes(self) -> tuple[Tensor, Tensor]:
        """The `Cause` of each of the outcomes' detections and objects."""
        return find_causes(self.outcomes, len(self.image_names), self.protocol.floors[0])

    def with_levels(self, levels: LevelsArgument) -> "DetectionReport":
        """The same detections and objects, in other levels."""
        scenes, protocol = (
            self._scenes._replace(names=self.image_names),
            replace(self.protocol, levels=parse_levels(levels)),
        )
        return DetectionReport(scenes, protocol, self.class_names, self.pictures, trust=True)

    def _by_level(self, title: str, columns: Mapping[str, Any], note: str = "") -> Table:
        """A table of columns that start with the level that holds everything, as the engine's do."""
        names = ["all", *(level.name for level in self.protocol.levels)]
        table = Table(title, {"level": names, **columns}, note)
        table.rows.append(table.rows.pop(0))
        return table

    def levels(self) -> Table:
        """Counts and mAP for each level. The note says what was scored, and where the sizes came from."""
        scores = self._scores
        counts = _rates(*(table[:, 0].sum(1) for table in (scores.objects, scores.tp, scores.fp, scores.fn)))
        title = f"mAP by object area in pixels ({self.protocol.name} protocol, {self.protocol.describe_thresholds()})"
        warnings = [f"Warning: {printable(warning)}." for warning in self.warnings]
        notes = [self.describe_scored(), self.describe_sizes(), self._unpaired_classes(), *warnings]
        return self._by_level(title, {**counts, "map": class_mean(scores.ap)}, "\n".join(filter(None, notes)))

    @property
    def _matched_predictions(self) -> int:
        return sum(part.ranking.row.shape[0] for part in self._parts)

    def left_out(self) -> dict[str, int]:
        """How many things of each kind do not count in the scores, for the kinds that occur."""
        objects, scores = self._scenes.objects, self._scores
        predicted = (scores.tp + scores.fp)[0, 0]
        counts = {
            **self._scenes.left_out,
            "crowd_regions": int(objects.crowd.sum()),
            "difficult_objects": int((objects.difficult & ~objects.crowd).sum()),
            "predictions_on_crowd_or_difficult_objects": self._matched_predictions - int(predicted.sum()),
            "predictions_beyond_the_limit_per_image": len(self._scenes.detections.label) - self._matched_predictions,
            "predictions_of_classes_without_objects": int((predicted * (scores.objects[0, 0] == 0)).sum()),
        }
        return {kind: count for kind, count in counts.items() if count}

    def describe_scored(self) -> str:
        """How many images, objects and predictions there are, and `left_out`, in words."""
        images = counted(len(self._scenes.names), "images")
        objects = counted(int(self._scores.objects[0, 0].sum()), "objects")
        predictions = counted(len(self._scenes.detections.label), "predictions")
        left_out = ", ".join(counted(count, kind.replace("_", " ")) for kind, count in self.left_out().items())
        return f"Scored {images} with {objects} and {predictions}. Left out of mAP: {left_out or 'nothing'}."

    def classes(self) -> Table:
        """The same for each class and level."""
        scores, names = self._scores, [*(level.name for level in self.protocol.levels), "all"]
        tables = [table[:, 0] for table in (scores.objects, scores.tp, scores.fp, scores.fn)] + [scores.ap.nanmean(1)]
        *counts, ap = (table.roll(-1, 0).T.reshape(-1) for table in tables)
        keys = {
            "class": [name for name in self.class_names.values() for _ in names],
            "level": names * len(self.class_names),
        }
        return Table("By class", {**keys, **_rates(*counts), "map": ap})

    def pixel_counts(self) -> dict[str, int]:
        """How many objects were sized from each source or are absent from their map, and predictions have a size."""
        objects, sized = self._scenes.objects, self._scenes.detections.sized
        counts = {name: int((objects.source == int(source)).sum()) for source, name in _SOURCES.items()}
        absent = int(objects.absent.sum())
        return {**counts, "absent_from_map": absent, "sized_predictions": 0 if sized is None else int(sized.sum())}

    def describe_sizes(self) -> str:
        """`pixel_counts` in words."""
        counts, detections = self.pixel_counts(), self._scenes.detections.label.shape[0]
        objects = ", ".join(f"{counts[name]:,} from {name}" for name in _SOURCES.values() if counts[name]) or "none"
        absent = f" ({counts['absent_from_map']:,} absent from their map count 0)" if counts["absent_from_map"] else ""
        filled = self.protocol.by_pixels and any(counts[name] for name in ("maps", "masks", "area"))
        ways = {
            "their masks or area": counts["sized_predictions"],
            "their objects, or if false from boxes times the usual fill" if filled else "boxes": detections
            - counts["sized_predictions"],
        }
        predictions = ", ".join(f"{count:,} from {way}" for way, count in ways.items() if count) or "none"
        return f"Pixel counts of objects: {objects}{absent}. Of predictions: {predictions}."

    def _unpaired_classes(self) -> str:
        """Classes that only one side has may be one class under two names."""
        scores, names = self._scores, list(self.class_names.values())
        true, predicted = scores.objects[0, 0] > 0, (scores.tp + scores.fp)[0, 0] > 0
        sides = [[names[i] for i in where_true(mask).tolist()] for mask in (predicted & ~true, true & ~predicted)]
        if not all(sides):
            return ""
        extra, missing = (printable(", ".join(some[:5])) + ", …" * (len(some) > 5) for some in sides)
        return f"Classes that are only predicted: {extra}. Never predicted: {missing}."

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with None for what is undefined."""

        def named(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
            return [
                {"name": row["level"], **{key: row[key] for key in row if key not in ("class", "level")}}
                for row in rows
            ]

        rows, step = named(self.classes().rows), len(self.protocol.levels) + 1
        classes = [
            {**rows[(i + 1) * step - 1], "name": name, "label": label, "levels": rows[i * step : (i + 1) * step - 1]}
            for i, (label, name) in enumerate(self.class_names.items())
        ]
        settings = {
            "protocol": self.protocol.name,
            "iou_thresholds": self.protocol.thresholds,
            "max_detections": self.protocol.caps,
        }
        results = {"summary": self.summary, "levels": named(self.levels().rows[:-1]), "classes": classes}
        scored = {
            "images": len(self.image_names),
            "predictions": len(self._scenes.detections.label),
            "left_out": self.left_out(),
            "pixel_counts": self.pixel_counts(),
            "warnings": self.warnings,
        }
        return dict(plain({**settings, **scored, **results}))

    def __repr__(self) -> str:
        return repr(self.levels())

    def _resample(self, resamples: int, seed: int) -> Tensor:
        """`[resamples, L]` mAP of random halves of the images, on the CPU."""
        if (resamples, seed) not in self._resampled:
            draws = half_samples(len(self._scenes.names), resamples, seed, self._scores.ap.device)
            with torch.inference_mode():
                samples = [class_mean(score_parts(self._parts, weights).ap) for weights in draws]
            self._resampled[resamples, seed] = torch.stack(samples).cpu()
        return self._resampled[resamples, seed]

    @cached_property
    def _evidence(self) -> Evidence:
        """Every class weighs the same in mAP, so an object weighs one over its class's number at that level."""
        by_image, by_object = [], []
        for part in self._parts:
            class_sizes = part.curves.scores.objects[:, 0].clamp(min=1).double()
            weights = part.credit.holds / class_sizes[:, part.objects.label]
            empty = weights.new_zeros(len(weights), len(self._scenes.names))
            by_image.append(empty.index_add_(1, part.objects.image.long(), weights))
            by_object.append(weights)
        images = effective_count(torch.stack(by_image).sum(0))
        return Evidence(images.cpu(), effective_count(torch.cat(by_object, dim=1)).cpu())

    def _cautions(self) -> list[str]:
        """Why a level has no interval."""
        return [
            "no objects" if not images else "too few images" if images < MIN_IMAGES else ""
            for images in self._evidence.images.tolist()
        ]

    def intervals(self, resamples: int = 1000, confidence: float = 0.95, seed: int = 0) -> Table:
        """For each level, an interval for the mean mAP of test sets of this size. NaN if its images are too few."""
        mean_ap = class_mean(self._scores.ap).cpu()
        low, high = score_interval(mean_ap, self._resample(resamples, seed), self._evidence, confidence)
        columns = {"objects": self._scores.objects[:, 0].sum(1), "map": mean_ap, "low": low, "high": high}
        title = f"mAP with {percent(confidence)} intervals (jackknife over images, {resamples:,} resamples)"
        return self._by_level(title, {**columns, "caution": self._cautions()}, _WHAT_IS_COVERED.format("mAP"))

    def compare(
        self, baseline: "DetectionReport", resamples: int = 1000, confidence: float = 0.95, seed: int = 0
    ) -> Table:
        """This model's mAP less another's on the same ground truth, with an interval from the same resamples."""
        if self.protocol != baseline.protocol or not self._scenes.has_same_ground_truth(baseline._scenes):
            raise InputError(
                "two models can be compared only on the same truth, in the same order, with the same settings"
            )
        new = class_mean(self._scores.ap).cpu()
        old = class_mean(baseline._scores.ap).cpu()
        differences = self._resample(resamples, seed) - baseline._resample(resamples, seed)
        low, high = difference_interval(new, old, differences, self._evidence, confidence)
        columns = {"map": new, "baseline": old, "difference": new - old, "low": low, "high": high}
        title = f"Paired difference from the baseline, with {percent(confidence)} intervals"
        return self._by_level(title, {**columns, "caution": self._cautions()}, _WHAT_IS_COVERED.format("difference"))

    def _operating_points(self, title: str, scores: Sequence[float]) -> Table:
        outcomes = self.outcomes
        thresholds = torch.tensor(scores, dtype=torch.float64, device=outcomes.tp.device)
        # A float32 score of 0.7 is a little under 0.7, and whoever asks for 0.7 means it to count.
        cuts = thresholds.nan_to_num(-math.inf, math.inf, -math.inf).to(outcomes.detections.score.dtype).double()
        by_level = [counts_above(outcomes, level, cut) for level, cut in enumerate(cuts.split(1))]
        counts = Counts(*map(torch.cat, zip(*by_level, strict=True)))
        rates = _rates(outcomes.holds.sum(1), *counts)
        return self._by_level(title, {"score": map(self._threshold, scores), **rates, "f1": counts.f1})

    def at_score(self, score: float) -> Table:
        """Precision, recall and F1 of the detections with at least some score."""
        title = f"At a confidence threshold of {self._threshold(score).text}"
        return self._operating_points(title, [score] * (len(self.protocol.levels) + 1))

    def best_f1(self) -> Table:
        """For each level, the score threshold with the highest F1."""
        scores = [best_f1_score(self.outcomes, level) for level in range(len(self.protocol.levels) + 1)]
        return self._operating_points("At each level's best-F1 score", scores)

    @cached_property
    def default_score(self) -> float:
        """The score threshold with the best overall F1, or -inf if nothing was found."""
        score = best_f1_score(self.outcomes, 0)
        return -math.inf if math.isnan(score) else score

    def _threshold(self, score: float | None) -> Exact:
        """A confidence threshold, by default `default_score`, with the digits that select the same predictions."""
        score = self.default_score if score is None else score
        is_narrow = self.outcomes.detections.score.dtype == torch.float32 and abs(score) < 1e38
        return Exact.shown_as(score, str(np.float32(score) if is_narrow else float(score)).removesuffix(".0"))

    def _sized_objects(self, score: float) -> tuple[SizedObjects, NDArray[np.int64]]:
        """The objects that have to be found, in order of size, and their labels."""
        outcomes = self.outcomes
        rows = where_true(outcomes.holds[0])
        rows = rows[outcomes.objects.pixels[rows].argsort(stable=True)]
        found = outcomes.found_at[0].to(outcomes.detections.score.dtype) >= score
        columns = outcomes.objects.pixels.round().clamp(max=2**62).long(), found, outcomes.objects.image.long()
        objects = SizedObjects(*(column[rows].cpu().numpy() for column in columns))
        return objects, outcomes.objects.label[rows].cpu().numpy()

    def _size_recall(
        self, recall: float, score: float | None, confidence: float = 0.95, label: int | None = None
    ) -> SizeRecall:
        threshold = self._threshold(score)
        objects, labels = self._sized_objects(threshold)
        return SizeRecall(objects if label is None else objects.select(labels == label), threshold, recall, confidence)

    def recall_by_size(
        self, score: float | None = None, label: int | None = None, confidence: float = 0.95, recall: float = 0.5
    ) -> Table:
        """Recall in bins of the objects' own pixel count, with intervals, for all classes or one label.

        `score` is the confidence threshold, by default `default_score`. No bin reaches across a limit that
        `smallest_size` finds for `recall`.
        """
        if label is not None and label not in self.class_names:
            raise InputError(f"no object or prediction has the label {label!r}")
        return self._size_recall(recall, score, confidence, label).by_size()

    def smallest_size(self, recall: float = 0.5, score: float | None = None, confidence: float = 0.95) -> Table:
        """The pixel counts between which recall reaches a value: for all objects, then by class.

        `pixels` is the lower limit, and `sure_pixels` the cautious end of its interval.
        """
        threshold = self._threshold(score)
        objects, labels = self._sized_objects(threshold)
        by_class = (
            (self.class_names[label], SizeRecall(objects.select(labels == label), threshold, recall, confidence))
            for label in np.unique(labels).tolist()
        )
        return smallest_sizes(SizeRecall(objects, threshold, recall, confidence), by_class)

    def answer(self, recall: float = 0.5, score: float | None = None) -> str:
        """How small an object the detector sees, in words."""
        return self._size_recall(recall, score).in_words()

    def errors(self) -> Table:
        """Each level's false positives and misses by cause. They add up to the FP and FN of `levels()`."""
        (of_detection, of_object), fp, missed = self.causes, self.outcomes.fp, self.outcomes.missed
        false = {cause.name.lower(): (fp & (of_detection == int(cause))).sum(1) for cause in Cause}
        kinds = {
            "missed_wrong_class": Cause.WRONG_CLASS,
            "missed_poor_box": Cause.POOR_BOX,
            "missed_unseen": Cause.BACKGROUND,
        }
        misses = {name: (missed & (of_object == int(cause))).sum(1) for name, cause in kinds.items()}
        note = f"Detections of any score count. A poor box has the right class and an IoU from {POOR_BOX_IOU}."
        return self._by_level("Why each level loses", {"fp": fp.sum(1), **false, "fn": missed.sum(1), **misses}, note)

    def worst_images(self, count: int = 10) -> Table:
        """The images with the most misses."""
        outcomes, images = self.outcomes, len(self.image_names)
        masks = (
            (outcomes.objects, outcomes.holds),
            (outcomes.objects, outcomes.missed),
            (outcomes.detections, outcomes.fp),
        )
        objects, misses, fp = (torch.bincount(rows.image[mask[0]], minlength=images) for rows, mask in masks)
        worst = misses.argsort(descending=True, stable=True)[: min(count, int((misses > 0).sum()))]
        names = [self.image_names[index] for index in worst.tolist()]
        return Table(
            "Images with the most misses",
            {"image": names, "objects": objects[worst], "fn": misses[worst], "fp": fp[worst]},
        )

    def tables(
        self,
        names: Sequence[str] | None = None,
        recall: float = 0.5,
        score: float | None = None,
        resamples: int = 1000,
        baseline: "DetectionReport | None" = None,
    ) -> dict[str, Table]:
        """Some tables by name, or all. A `baseline` adds `comparison`, and `resamples=0` leaves `intervals` out."""
        makers: dict[str, Callable[[], Table]] = {"levels": self.levels}
        if resamples or names is not None:
            makers["intervals"] = lambda: self.intervals(resamples)
        if baseline is not None:
            makers["comparison"] = lambda: self.compare(baseline, resamples)
        makers |= {
            "smallest_size": lambda: self.smallest_size(recall, score),
            "recall_by_size": lambda: self.recall_by_size(score, recall=recall),
            "errors": self.errors,
            "worst_images": self.worst_images,
            "at_score": lambda: self.at_score(self.default_score if score is None else score),
            "best_f1": self.best_f1,
            "classes": self.classes,
        }
        return {name: makers[name]() for name in (makers if names is None else names)}

    def plot(self, ax: Any = None, resamples: int = 0) -> Any:
        """Plot mAP by level, with intervals if `resamples` is given. Returns the figure and the axes."""
        from aircraft_torch.rendering import plots

        return plots.map_by_size(self.intervals(resamples) if resamples else self.levels(), plots.axes_or_new(ax))

    def plot_recall(self, ax: Any = None, recall: float = 0.5, score: float | None = None) -> Any:
        """Plot `recall_by_size`, with `smallest_size` marked. Returns the figure and the axes."""
        from aircraft_torch.rendering import plots

        seen = self._size_recall(recall, score)
        return plots.recall_by_size(seen.by_size(), recall, seen.lower_limit, seen.upper_limit, plots.axes_or_new(ax))

    def save_html(self, path: PathLike, settings: Mapping[str, Any] | None = None, **options: Any) -> None:
        """Write one self-contained page. `settings` are listed on it, and `options` are those of `tables`."""
        from aircraft_torch.detection.report.page import detection_page

        detection_page(self, settings or {}, **options).save(path)


def _rates(objects: Tensor, tp: Tensor, fp: Tensor, fn: Tensor) -> dict[str, Tensor]:
    return {
        "objects": objects,
        "tp": tp,
        "fp": fp,
        "fn": fn,
        "precision": tp.double() / (tp + fp),
        "recall": tp.double() / (tp + fn),
    }
