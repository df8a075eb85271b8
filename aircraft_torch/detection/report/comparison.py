"""Several detection results side by side: models on one ground truth, or the slices of one result."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from aircraft_torch.detection.protocol import FREQUENCIES
from aircraft_torch.detection.report.report import DetectionReport
from aircraft_torch.detection.report.smallest_size import SizeRecall
from aircraft_torch.detection.report.table_cache import HasTableCache
from aircraft_torch.errors import InputError
from aircraft_torch.rendering.progress import with_progress
from aircraft_torch.rendering.stacking import merge_lines, merge_sentences, shared_lines, stack_tables
from aircraft_torch.rendering.table import Table, percent, plain, printable, range_label, show
from aircraft_torch.utils.files import PathLike

_MOST_PLOTTED = 10  # as many as there are colours to tell them apart
_ABOUT_INTERVALS = ", with 95% intervals. A hollow marker has too few images for one."
_ABOUT_DIFFERENCES = (
    "A difference is clear if its interval leaves out 0. The intervals are not corrected for their number, "
    "so about 1 in 20 leaves out the true difference."
)


def compare_reports(reports: Mapping[str, DetectionReport], field: str | None = None) -> "Comparison":
    """Compare models that were scored on the same ground truth with the same settings. See docs/paper.md.

    Args:
        reports: each model's name and report. The first is the baseline for the paired differences.
        field: what the reports differ in, if they are not models but slices, as from `report.by(field)`.
            Slices have different ground truth, and so no paired differences.
    """
    if not isinstance(reports, Mapping) or {type(report) for report in reports.values()} != {DetectionReport}:
        raise InputError('compare_reports takes a dict of one or more detection reports, such as {"name": report}')
    (first_name, first), *others = reports.items()
    for name, report in others:
        if (report.protocol, report.iou_type) != (first.protocol, first.iou_type):
            raise InputError(
                f"{name!r} and {first_name!r} have different settings: score both with the same protocol, "
                "size levels, IoU type, IoU thresholds and max detections"
            )
        if field is None and not _have_same_objects(report, first):
            raise InputError(
                f"{name!r} and {first_name!r} were not scored on the same ground truth in the same image order. "
                "To show slices or other sets side by side, pass field= with the name of what they differ in"
            )
    return Comparison({str(name): report for name, report in reports.items()}, field)


def _have_same_objects(one: DetectionReport, other: DetectionReport) -> bool:
    """Slices by a field of objects share their rows, so the numbers of objects that count are compared too."""
    counts = [report.matches.gt_in_level.sum(1).tolist() for report in (one, other)]
    return counts[0] == counts[1] and one._data.has_same_ground_truth(other._data)


class Comparison(HasTableCache):
    """Tables, plots and a page with a row or a colour for each report. `compare_reports` makes one.

    `recall` defines the smallest size. `score` is the confidence threshold, by default each report's own best.
    A report resamples its images when an interval for mAP is first asked for, and keeps the result.

    Attributes:
        reports: each name's report.
        field: what the slices differ in, or None if the reports are those of models.
    """

    def __init__(self, reports: Mapping[str, DetectionReport], field: str | None = None) -> None:
        self.reports = dict(reports)
        self.field = field
        self._kind = "model" if field is None else "slice"
        self._first = next(iter(self.reports.values()))

    def __repr__(self) -> str:
        return repr(self.table())

    def _each_report(self) -> Iterable[tuple[str, DetectionReport]]:
        return with_progress(self.reports.items(), "Comparing", self._kind)

    def table(self, recall: float = 0.5, score: float | None = None) -> Table:
        """A row for each report: mAP overall and by size level, the headline numbers, and the smallest size."""
        protocol = self._first.protocol
        numbers = {"map": "mAP"}
        numbers |= {f"map_{level.name}": range_label(level.name) for level in protocol.levels}
        if len(protocol.iou_thresholds) > 1:
            numbers |= {f"map_{threshold}": f"mAP{threshold}" for threshold in protocol.headline_thresholds}
        numbers |= {f"map_{name}": name for name in FREQUENCIES if protocol.reports_frequencies}
        if self.field is None:
            numbers["mar"] = "mAR"

        rows = []
        thresholds = {}
        for name, report in self._each_report():
            size_recall = report._size_recall(recall, score)
            thresholds[name] = f"Recall is measured {size_recall.at_threshold}"
            row: dict[str, Any] = {self._kind: name}
            if self.field is not None:
                overall = report.at_score(size_recall.score)[-1]
                row |= {"objects": overall["objects"], "recall": overall["recall"]}
            rows.append(row | {key: report.summary[key] for key in numbers} | _limit_columns(size_recall))

        rules = f"{protocol.name} protocol, {protocol.describe_thresholds(self._first.iou_type)}"
        title = f"mAP by {printable(self.field or 'model')} and object area in pixels ({rules})"
        if self._input_clause:
            title += f", {self._input_clause}"
        legend = (
            f"'smallest' is the area in pixels down to which recall reaches {percent(recall)}, "
            "and 'low' to 'high' is its 95% interval."
        )
        note = "\n".join([legend, f"{merge_sentences(thresholds)}.", *self._remarks()])
        return Table.of_rows(title, list(rows[0]), rows, note, numbers | {"slice": self.field or ""})

    @property
    def _input_clause(self) -> str:
        """Reports that are shown side by side may differ in their input size."""
        clauses = {report._input_clause for report in self.reports.values()}
        return clauses.pop() if len(clauses) == 1 else "with sizes at each one's own input"

    def _remarks(self) -> list[str]:
        if self.field is None:
            lines = {name: [*r.remarks, r.describe_scored(), *r._warning_lines] for name, r in self.reports.items()}
            return merge_lines(lines)
        remarks = [*map(printable, shared_lines({name: report.remarks for name, report in self.reports.items()}))]
        remarks += merge_lines({name: report._warning_lines for name, report in self.reports.items()})
        if any("in_slice" in report.matches.gt.columns for report in self.reports.values()):
            remarks.append(
                "A false positive belongs to no object, so it counts in every slice and lowers the mAP of a small "
                "slice most. Compare these slices by recall."
            )
        return remarks

    def differences(self, resamples: int = 1000, confidence: float = 0.95, seed: int = 0) -> Table:
        """Each later model's mAP less the first one's, for each size level, with paired intervals."""
        if not self._is_paired:
            raise InputError("paired differences need two or more models on the same ground truth")
        (baseline_name, baseline), *others = self.reports.items()
        tables = {name: report.compare(baseline, resamples, confidence, seed) for name, report in others}
        table = stack_tables(tables, "model")
        table.title = f"Paired difference in mAP from {printable(baseline_name)}, with {percent(confidence)} intervals"
        return baseline._with_input_size(table)

    @property
    def _is_paired(self) -> bool:
        return self.field is None and len(self.reports) > 1

    def answer(self, recall: float = 0.5, score: float | None = None) -> str:
        """The range of the models' mAP, or of the slices' recall, in words. It does not claim that they differ."""
        measure = "mAP" if self.field is None else "Recall"
        table = self._table_cache.get(partial(self.table, recall, score))
        values = dict(zip(table[self._kind], table[measure.lower()], strict=True))
        ranked = sorted((name for name in values if not math.isnan(values[name])), key=values.__getitem__)
        if not ranked:
            return "There are no objects to score."
        low = show(values[ranked[0]])
        high = show(values[ranked[-1]])
        if low == high:
            return f"{measure} is {low} for every {self._kind} with objects."
        prefix = "" if self.field is None else f"{self.field}: "
        return printable(f"{measure} runs from {low} ({prefix}{ranked[0]}) to {high} ({prefix}{ranked[-1]}).")

    def tables(
        self, names: Sequence[str] | None = None, recall: float = 0.5, score: float | None = None, resamples: int = 1000
    ) -> dict[str, Table]:
        """`table` as `models` or `slices`, `differences`, and the reports' own tables, stacked.

        `names` chooses among the reports' own tables, which by default are all. `resamples=0` leaves intervals out.
        """
        tables = {f"{self._kind}s": self._table_cache.get(partial(self.table, recall, score))}
        if resamples and self._is_paired:
            tables["differences"] = self._table_cache.get(partial(self.differences, resamples))
        own = {name: report.tables(names, recall, score, resamples) for name, report in self._each_report()}
        for key in next(iter(own.values())):
            tables[key] = stack_tables({name: own[name][key] for name in own}, self._kind)
        return tables

    def to_dict(self, recall: float = 0.5, score: float | None = None, resamples: int = 1000) -> dict[str, Any]:
        """Plain JSON data: each report's own under `models` or `slices`, and `table` and `differences` in `tables`."""
        reports = {name: report.to_dict() for name, report in self._each_report()}
        return {f"{self._kind}s": reports, "tables": plain(self.tables([], recall, score, resamples))}

    def by(self, field: str) -> dict[str, "Comparison"]:
        """The same comparison within each slice by a field, at each model's threshold for the whole set."""
        slices = {name: report.by(field) for name, report in self.reports.items()}
        values = [value for value in next(iter(slices.values())) if all(value in own for own in slices.values())]
        return {value: Comparison({name: slices[name][value] for name in slices}, self.field) for value in values}

    # Plots are imported late, since matplotlib is optional.

    @property
    def _plotted(self) -> dict[str, DetectionReport]:
        """Those with the most objects, and among equals the first."""
        objects = {name: int(report.matches.gt_in_level[0].sum()) for name, report in self.reports.items()}
        largest = sorted(objects, key=lambda name: -objects[name])[:_MOST_PLOTTED]
        return {name: report for name, report in self.reports.items() if name in largest}

    @property
    def _legend_title(self) -> str:
        left_out = len(self.reports) > _MOST_PLOTTED
        return (self.field or "") + (f" ({_MOST_PLOTTED} of {len(self.reports):,})" if left_out else "")

    def plot(self, ax: Any = None, resamples: int = 0) -> Any:
        """Plot mAP by size level, with 95% intervals if `resamples` is given. Returns the figure and the axes."""
        from aircraft_torch.detection.report import comparison_plots, plots

        tables = {name: report._map_table(resamples) for name, report in self._plotted.items()}
        return plots.mark_input_size(comparison_plots.map_by_size(tables, self._legend_title, ax), self._input_clause)

    def plot_recall(self, ax: Any = None, recall: float = 0.5, score: float | None = None) -> Any:
        """Plot recall against size, with each smallest size marked. Returns the figure and the axes."""
        from aircraft_torch.detection.report import comparison_plots, plots

        size_recalls = {name: report._size_recall(recall, score) for name, report in self._plotted.items()}
        plot = comparison_plots.recall_by_size(size_recalls, self._legend_title, ax)
        return plots.mark_input_size(plot, self._input_clause)

    def plots(self, recall: float = 0.5, score: float | None = None, resamples: int = 0) -> dict[str, Any]:
        """Both plots as Matplotlib figures, by name."""
        from aircraft_torch.rendering.plots import detached_axes

        return {
            "map_by_size": self.plot(detached_axes(), resamples)[0],
            "recall_by_size": self.plot_recall(detached_axes(), recall, score)[0],
        }

    def save_html(
        self,
        path: PathLike,
        settings: Mapping[str, Any] | None = None,
        recall: float = 0.5,
        score: float | None = None,
        resamples: int = 1000,
        more_tables: Mapping[str, Table] | None = None,
    ) -> None:
        """Write one self-contained page. `settings` are listed on it, and `more_tables` follow the main table."""
        from aircraft_torch.detection.report.page import protocol_settings
        from aircraft_torch.rendering.page import Page, Picture, Section

        tables = self.tables(["summary", "overview", "causes", "gains"], recall, score, resamples)
        tables["overview"].note = ""  # the main table has the remarks
        captions = {
            "map_by_size": "mAP at each size level" + (_ABOUT_INTERVALS if resamples else "."),
            "recall_by_size": f"Recall by object area. A marker shows where it reaches {percent(recall)}.",
        }
        figures = self.plots(recall, score, resamples)
        pictures = [Picture.of_plot((figures[name], None), caption) for name, caption in captions.items()]

        def some(*keys: str) -> dict[str, Table]:
            return {key: tables[key] for key in keys if key in tables}

        sections = [
            Section("Side by side", plots=pictures, tables={**some("models", "slices"), **(more_tables or {})}),
            Section("Are the differences more than chance?", _ABOUT_DIFFERENCES, tables=some("differences")),
            Section("Why not smaller?", tables=some("causes", "gains")),
            Section("In detail", tables=some("summary", "overview")),
        ]
        answers = merge_lines({name: [report.answer(recall, score)] for name, report in self._plotted.items()})
        settings = {**protocol_settings(self._first.protocol, self._first.iou_type), **(settings or {})}
        title = f"Detection by {self.field or 'model'} and object size"
        Page(title, self.answer(recall, score), answers, {}, sections, settings).save(path)


def _limit_columns(size_recall: SizeRecall) -> dict[str, Any]:
    """The lower limit with its interval. Without one, the verdict says whether all sizes are seen or none."""
    row = size_recall.row()
    limit = size_recall.lower_limit
    high = None if limit is None else row["sure_pixels"]
    verdict = "no lower limit" if limit is None and row["verdict"] == "reached" else row["verdict"]
    return {"smallest": limit, "low": row["low_pixels"], "high": high, "verdict": verdict}
