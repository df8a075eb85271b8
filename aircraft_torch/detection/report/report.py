"""Everything that can be said about one detection result, from one matching."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from aircraft_torch.detection.analysis.error_types import POOR_BOX_IOU
from aircraft_torch.detection.analysis.size_bins import SizedObjects
from aircraft_torch.detection.analysis.slices import slice_matches, slice_pictures
from aircraft_torch.detection.analysis.thresholds import describe_score
from aircraft_torch.detection.analysis.whole_set import WholeSet
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.input_size import InputSize, at_input_size, parse_input_size
from aircraft_torch.detection.instances import DetectionSet
from aircraft_torch.detection.levels import LevelsArgument, parse_levels
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.detection.report.causes import Causes
from aircraft_torch.detection.report.commonest import smallest_sizes_of_commonest
from aircraft_torch.detection.report.crops import Cropper, ReadImage
from aircraft_torch.detection.report.exports import confusion_table, pr_curve_table
from aircraft_torch.detection.report.scores import ScoreTables
from aircraft_torch.detection.report.smallest_size import SizeRecall, smallest_sizes
from aircraft_torch.detection.report.table_cache import HasTableCache
from aircraft_torch.errors import InputError
from aircraft_torch.rendering.page import Page
from aircraft_torch.rendering.progress import with_progress
from aircraft_torch.rendering.table import Table, show
from aircraft_torch.utils.files import PathLike

_CLASSES_EXPLAINED = 8


class DetectionReport(ScoreTables, HasTableCache):
    """Tables and plots of a detection result. `PixelLevelMAP.report()` and the `evaluate_*` functions make one.

    Counts are at the first IoU threshold. Tables by size level end with the row `all`. An argument `score` is a
    confidence threshold, and is `default_score` if it is None.

    Attributes:
        summary: what `PixelLevelMAP.compute()` gives, as floats.
        warnings: what looks wrong in the input, although the protocol's rules say to score it as it is.
        iou_type: what was matched: `"bbox"`, `"rotated"` or `"segm"`.
        input_size: the width and the height of the network's input, if sizes are stated at one; or None.
        remarks: what was found or decided while the files were read.
        class_names: label -> name, for the classes that occur.
        image_names: what to call each image.
        pictures: gives an image by its index, for the crops of `save_html`; or None.
        matches: the outcome of every prediction and object.
    """

    _last_size_recall: SizeRecall | None = None
    _recent_causes: tuple[Causes, ...] = ()

    # Other views of the same result.

    def with_levels(self, levels: LevelsArgument) -> "DetectionReport":
        """The same predictions and ground truth, in other size levels."""
        protocol = replace(self.protocol, levels=parse_levels(levels))
        return self._view(self._named_data, protocol, self.pictures)

    def at_input_size(self, size: InputSize) -> "DetectionReport":
        """The same, with sizes as the network sees them: each image scaled to a longer side, or a width and height."""
        report = self._view(at_input_size(self._named_data, size), self.protocol, self.pictures)
        report.input_size = parse_input_size(size)
        return report

    def by(self, field: str) -> dict[str, "DetectionReport"]:
        """A report for each value of a field of the images, the objects or the classes. See docs/slices.md.

        A model runs with one confidence threshold, so each slice's `default_score` is that of the whole set.
        """
        reports = {}
        slices = slice_matches(self._named_data, self.matches, field)
        for value, (data, matches) in with_progress(slices.items(), "Scoring slices", "slice"):
            report = self._view(data, self.protocol, slice_pictures(self.pictures, data), matches)
            report._threshold_scope = " on the whole set"
            if data.parent_images is None:  # it has the same images, so the work on the whole set can be shared
                report._whole_set = self._whole_set
            reports[value] = report
        return reports

    @property
    def _named_data(self) -> DetectionSet:
        return replace(self._data, image_names=self.image_names)

    def _view(
        self, data: DetectionSet, protocol: Protocol, pictures: ReadImage | None, matches: Matches | None = None
    ) -> "DetectionReport":
        """A report of all or some of this one's rows, with the same names, input size and confidence threshold."""
        names = self._given_class_names | self.class_names
        report = DetectionReport(data, protocol, names, pictures, True, matches, self.input_size)
        report.default_score = self.default_score
        report._default_threshold = self._default_threshold
        report._threshold_scope = self._threshold_scope
        return report

    def _class_name(self, label: int) -> str:
        """The name of any class, whether or not it is scored."""
        return self.class_names.get(label, self._given_class_names.get(label, str(label)))

    # The smallest size.

    def _size_recall(self, recall: float, score: float | None, confidence: float = 0.95) -> SizeRecall:
        """The last one is kept, since the sentence, the tables and the page all need its resampling."""
        threshold = self._threshold(score)
        last = self._last_size_recall
        if last is None or (last.score.text, last.target, last.confidence) != (threshold.text, recall, confidence):
            last = SizeRecall(SizedObjects.of_matches(self.matches, threshold), threshold, recall, confidence)
            self._last_size_recall = last
        return last

    def recall_by_size(
        self, score: float | None = None, label: int | None = None, confidence: float = 0.95, recall: float = 0.5
    ) -> Table:
        """Recall in bins of the objects' own pixel count, with intervals, for all classes or one label.

        No bin reaches across a limit that `smallest_size` finds for `recall`.
        """
        if label is not None and label not in self.class_names:
            raise InputError(f"no object or prediction has the label {label!r}")
        overall = self._size_recall(recall, score, confidence)
        return self._with_input_size((overall if label is None else overall.of_class(label)).by_size())

    def smallest_size(self, recall: float = 0.5, score: float | None = None, confidence: float = 0.95) -> Table:
        """The pixel counts between which recall reaches a value: for all objects, and then by class.

        `pixels` is the lower limit, and `sure_pixels` the cautious end of its interval.
        """
        return self._with_input_size(smallest_sizes(self._size_recall(recall, score, confidence), self.class_names))

    def answer(self, recall: float = 0.5, score: float | None = None) -> str:
        """How small an object the detector sees, in words, with any `warnings`."""
        return " ".join([self._limits_in_words(recall, score), *self._warning_lines])

    def _limits_in_words(self, recall: float, score: float | None) -> str:
        words = self._size_recall(recall, score).in_words()
        return f"{words} The result is stated {self._input_clause}." if self._input_clause else words

    # Errors.

    @cached_property
    def _whole_set(self) -> WholeSet:
        return WholeSet(self._data, self.matches)

    def _causes(self, score: float | None) -> Causes:
        threshold = self._threshold(score)
        for causes in self._recent_causes:
            if causes.score.text == threshold.text:
                return causes
        causes = Causes(self.matches, self._whole_set, threshold)
        self._recent_causes = (causes, *self._recent_causes[:1])  # a page needs two
        return causes

    def why_not_smaller(self, recall: float = 0.5, score: float | None = None) -> str:
        """Why the objects below the limit of `answer` are missed, at the same threshold, in words."""
        return self._causes(score).in_words(self._size_recall(recall, score))

    def causes(self, recall: float = 0.5, score: float | None = None) -> Table:
        """Each size level's false negatives at a confidence threshold, by cause. The note is `why_not_smaller`."""
        causes = self._causes(score)
        columns = {"objects": self.matches.gt_in_level.sum(1), **causes.false_negative_columns()}
        title = f"Why objects are missed at {describe_score(causes.score)}"
        return self._by_level(title, columns, self.why_not_smaller(recall, score))

    def gains(self, score: float | None = None) -> Table:
        """How much mAP each size level would gain if one type of error at a confidence threshold were fixed."""
        causes = self._causes(score)
        title = (
            f"mAP at {self.protocol.describe_thresholds(self.iou_type, first_only=True)}, and its gain from each fix"
        )
        note = "Each fix is made alone, so the gains do not add up. The last two only remove false positives."
        return self._by_level(title, causes.gain_columns, note)

    def errors(self) -> Table:
        """Each size level's false positives and false negatives by type. They add up to the FP and FN of `levels()`."""
        causes = self._causes(-math.inf)
        missed = causes.false_negative_columns()
        columns = {**causes.false_positive_columns(), "fn": missed["fn"]}
        keys = ("wrong_class", "poor_box", "unseen", "max_detections")
        columns |= {f"missed_{key}": missed[key] for key in keys if key in missed}
        note = f"Predictions of any confidence count. A poor box has the right class and an IoU from {POOR_BOX_IOU}."
        return self._by_level("False positives and false negatives by type", columns, note)

    def worst_images(self, count: int = 10) -> Table:
        """The images with the most false negatives."""
        matches = self.matches
        objects = torch.bincount(matches.gt.image[matches.gt_in_level[0]], minlength=matches.images)
        fn = torch.bincount(matches.gt.image[matches.is_false_negative[0]], minlength=matches.images)
        fp = torch.bincount(matches.pred.image[matches.is_false_positive[0]], minlength=matches.images)
        worst = fn.argsort(descending=True, stable=True)[: min(count, int((fn > 0).sum()))]
        names = [self.image_names[index] for index in worst.tolist()]
        columns: dict[str, Any] = {"image": names, "objects": objects[worst], "fn": fn[worst], "fp": fp[worst]}
        return Table("Images with the most false negatives", columns)

    def confusion(self, score: float | None = None) -> Table:
        """The cells of the confusion matrix at a confidence threshold that are not 0, with the background."""
        return confusion_table(self.matches, self._whole_set, self._class_name, self._threshold(score))

    def pr_curves(self) -> Table:
        """Precision at 101 recalls and the first IoU threshold, for each size level and class and for their mean."""
        return self._with_input_size(pr_curve_table(self.matches, self.class_names))

    # Everything at once. Plots are imported late, since matplotlib is optional.

    def tables(
        self,
        names: Sequence[str] | None = None,
        recall: float = 0.5,
        score: float | None = None,
        resamples: int = 1000,
        baseline: "DetectionReport | None" = None,
    ) -> dict[str, Table]:
        """Some tables by name, or all. A `baseline` adds `comparison`, and `resamples=0` leaves `intervals` out."""
        makers: dict[str, partial[Table]] = {
            "summary": partial(self.summary_table),
            "overview": partial(self.overview, score),
            "levels": partial(self.levels),
        }
        if resamples or names is not None:
            makers["intervals"] = partial(self.intervals, resamples)
        if baseline is not None:
            makers["comparison"] = partial(self.compare, baseline, resamples or 1000)
        makers |= {
            "smallest_size": partial(self.smallest_size, recall, score),
            "recall_by_size": partial(self.recall_by_size, score, recall=recall),
            "causes": partial(self.causes, recall, score),
            "gains": partial(self.gains, score),
            "errors": partial(self.errors),
            "worst_images": partial(self.worst_images),
            "at_score": partial(self._at_score_or_default, score),
            "best_f1": partial(self.best_f1),
            "classes": partial(self.classes),
            "confusion": partial(self.confusion, score),
            "pr_curves": partial(self.pr_curves),
        }
        if unknown := {*(names or ())} - makers.keys():
            raise InputError(f"there is no table {min(unknown)!r}: choose from {', '.join(makers)}, or pass a baseline")
        chosen = with_progress(makers if names is None else names, "Tables", "table")
        return {name: self._table_cache.get(makers[name]) for name in chosen}

    def _at_score_or_default(self, score: float | None) -> Table:
        return self.at_score(self._threshold(score))

    def explanation(self, recall: float = 0.5, score: float | None = None) -> dict[str, Table]:
        """The few short tables that explain `answer`."""
        tables = self.tables(["recall_by_size", "causes", "gains"], recall, score)
        tables["causes"].note = ""  # `why_not_smaller` goes with the answer
        by_class = smallest_sizes_of_commonest(self._size_recall(recall, score), self.class_names, _CLASSES_EXPLAINED)
        if len(by_class):
            tables["smallest_size"] = self._with_input_size(by_class)
        return tables | {"worst_images": self.worst_images(3)}

    def plot(self, ax: Any = None, resamples: int = 0) -> Any:
        """Plot mAP by size level, with intervals if `resamples` is given. Returns the figure and the axes."""
        from aircraft_torch.detection.report import plots

        return plots.mark_input_size(plots.map_by_size(self._map_table(resamples), ax), self._input_clause)

    def _map_table(self, resamples: int) -> Table:
        """What a plot of mAP by size level shows."""
        name = "intervals" if resamples else "levels"
        return self.tables([name], resamples=resamples)[name]

    def plot_recall(self, ax: Any = None, recall: float = 0.5, score: float | None = None) -> Any:
        """Plot `recall_by_size`, with the limits of `smallest_size` marked. Returns the figure and the axes."""
        from aircraft_torch.detection.report import plots

        return plots.mark_input_size(plots.recall_by_size(self._size_recall(recall, score), ax), self._input_clause)

    def plots(self, recall: float = 0.5, score: float | None = None, resamples: int = 0) -> dict[str, Any]:
        """Every plot as a Matplotlib figure, by name. Save one with `savefig`, as PDF or SVG for a paper."""
        from aircraft_torch.detection.report import page

        names = ["intervals" if resamples else "levels", "causes", "errors", "pr_curves", "confusion"]
        tables = self.tables(names, recall, score, resamples)
        drawn = page.draw_plots(tables, self._size_recall(recall, score), self._input_clause)
        return {name: figure for name, (figure, _) in drawn.items()}

    def save_html(
        self,
        path: PathLike,
        settings: Mapping[str, Any] | None = None,
        recall: float = 0.5,
        score: float | None = None,
        **options: Any,
    ) -> None:
        """Write one self-contained page. `settings` are listed on it, and the other arguments are those of `tables`."""
        from aircraft_torch.detection.report import page

        tables = self.tables(None, recall, score, **options)
        size_recall = self._size_recall(recall, score)
        pictures = self.pictures or (lambda _: None)
        cropper = Cropper(self._causes(score), pictures, self.image_names, self._class_name)
        sections = page.sections(tables, size_recall, cropper, self._input_clause)

        overall = tables["levels"][-1]
        remarks = [self.why_not_smaller(recall, score), *self._warning_lines]
        if score is None and overall["tp"]:
            # The remark follows the first sentence that names the threshold.
            place = 0 if size_recall.enough_objects else 1
            remarks.insert(place, f"That confidence threshold gives the best overall F1{self._threshold_scope}.")
        figures = {"mAP, all sizes": show(overall["map"])}
        if len(self.protocol.iou_thresholds) > 1 and "map_50" in self.summary:
            figures["mAP50"] = show(self.summary["map_50"])
        figures["Objects"] = show(overall["objects"])
        figures["Images"] = show(self._data.images)
        figures["Classes"] = show(len(self.class_names))
        settings = {**page.protocol_settings(self.protocol, self.iou_type), **(settings or {})}
        answer = self._limits_in_words(recall, score)
        Page("Detection by object size", answer, remarks, figures, sections, settings).save(path)
