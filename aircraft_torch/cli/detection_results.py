"""What `aircraft-torch map` prints and writes, for one model and for several."""

import argparse
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from aircraft_torch.detection.report.comparison import Comparison, compare_reports
from aircraft_torch.detection.report.report import DetectionReport
from aircraft_torch.detection.report.table_cache import keep_tables
from aircraft_torch.rendering.stacking import merge_lines, stack_tables
from aircraft_torch.rendering.table import Table, plain

# What `--explain` adds to JSON, where length does not matter.
_EXPLANATION = ("recall_by_size", "smallest_size", "causes", "gains", "errors", "worst_images", "at_score", "best_f1")
_MOST_SUMMARY_ROWS = 25  # beside an explanation; the summary of VOC or DOTA has a row for each class


class _MapResults:
    """What the options ask of any number of models."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.recall = 0.5 if options.recall is None else options.recall
        self.explains = options.explain or options.recall is not None or options.score is not None
        self._analysis = (self.recall, options.score, options.resamples)
        is_asked_for = {"intervals": options.intervals, "classes": options.by_class}
        self.extra_names = [name for name in is_asked_for if is_asked_for[name]]
        self.json_names = [*self.extra_names, *(_EXPLANATION if self.explains else ())]


class OneModel(_MapResults):
    """One model's results, with those of its slices, and its difference from any baseline."""

    def __init__(self, options: argparse.Namespace, report: DetectionReport, baseline: DetectionReport | None) -> None:
        super().__init__(options)
        self.report = report
        self.baseline = baseline
        self.slices = {} if options.by is None else report.by(options.by)
        self._baseline_names = [] if baseline is None else ["comparison"]
        keep_tables([report, *self.slices.values()])

    @cached_property
    def _side_by_side(self) -> Comparison:
        whole_name = "(all)"
        while whole_name in self.slices:  # a field may have that very value
            whole_name = f"({whole_name})"
        comparison = compare_reports({whole_name: self.report, **self.slices}, self.options.by)
        keep_tables([comparison])
        return comparison

    def _slice_table(self) -> dict[str, Table]:
        return self._side_by_side.tables([], *self._analysis) if self.slices else {}

    def _tables(self, names: list[str] | None) -> dict[str, Table]:
        return self.report.tables(names, *self._analysis, self.baseline)

    def printed(self) -> list[str | Table]:
        """Sentences and tables for a person."""
        tables = self._tables(["summary", "overview"])
        is_too_long = self.explains and len(tables["summary"]) > _MOST_SUMMARY_ROWS
        if is_too_long or not self.report.protocol.has_more_than_one_figure:
            del tables["summary"]
        blocks: list[str | Table] = [*tables.values()]
        if self.explains:
            question = (self.recall, self.options.score)
            answer = f"{self.report.answer(*question)}\n{self.report.why_not_smaller(*question)}"
            blocks = [answer, *blocks, *self.report.explanation(*question).values()]
        blocks += self._slice_table().values()
        return [*blocks, *self._tables(self._baseline_names + self.extra_names).values()]

    def data(self) -> dict[str, Any]:
        """The report's JSON data, and under `slices` the same for each slice."""
        data = self._data_of(self.report, self.baseline)
        if self.options.by is not None:
            baselines = {} if self.baseline is None else self.baseline.by(self.options.by)
            data["slices"] = {key: self._data_of(part, baselines.get(key)) for key, part in self.slices.items()}
        return data

    def _data_of(self, report: DetectionReport, baseline: DetectionReport | None) -> dict[str, Any]:
        names = self.json_names if baseline is None else self._baseline_names + self.json_names
        tables = report.tables(names, *self._analysis, baseline)
        return report.to_dict() | ({"tables": plain(tables)} if tables else {})

    def tables(self) -> dict[str, Table]:
        """Every table."""
        return self._tables(None) | self._slice_table()

    def plots(self) -> dict[str, Any]:
        """Every plot."""
        figures = self.report.plots(*self._analysis)
        if self.slices:
            of_slices = self._side_by_side.plots(*self._analysis)
            figures |= {f"slices_{name}": figure for name, figure in of_slices.items()}
        return figures

    def save_html(self, path: Path, settings: Mapping[str, str]) -> None:
        """The model's page, or with `--by` that of its slices."""
        if self.slices:
            self._side_by_side.save_html(path, settings, *self._analysis, self._tables(self._baseline_names))
        else:
            recall, score, resamples = self._analysis
            self.report.save_html(path, settings, recall, score, resamples=resamples, baseline=self.baseline)


class ManyModels(_MapResults):
    """Several models side by side, overall and in each slice."""

    def __init__(self, options: argparse.Namespace, reports: Mapping[str, DetectionReport]) -> None:
        super().__init__(options)
        self.comparison = compare_reports(reports)
        self.slices = {} if options.by is None else self.comparison.by(options.by)
        for comparison in (self.comparison, *self.slices.values()):
            keep_tables([comparison, *comparison.reports.values()])

    @cached_property
    def _slices_of_each_model(self) -> dict[str, Comparison]:
        return {
            name: compare_reports({key: part.reports[name] for key, part in self.slices.items()}, self.options.by)
            for name in self.comparison.reports
        }

    @cached_property
    def _slice_table(self) -> dict[str, Table]:
        if not self.slices:
            return {}
        of_models = self._slices_of_each_model.items()
        tables = {name: slices.table(self.recall, self.options.score) for name, slices in of_models}
        return {"slices": stack_tables(tables, "model")}

    def printed(self) -> list[str | Table]:
        """Sentences and tables for a person."""
        names = ["summary", "causes", "gains", *self.extra_names] if self.explains else self.extra_names
        tables = self.comparison.tables(names, *self._analysis) | self._slice_table
        if not self.explains:
            return [*tables.values()]
        if len(tables["summary"]) > _MOST_SUMMARY_ROWS:
            del tables["summary"]
        question = (self.recall, self.options.score)
        reports = self.comparison.reports.items()
        answers = {name: [report.answer(*question)] for name, report in reports}
        return ["\n".join(merge_lines(answers)), *tables.values()]

    def data(self) -> dict[str, Any]:
        """The comparison's JSON data, and under `slices` the same for each slice."""
        data = self._data_of(self.comparison)
        if self.options.by is not None:
            data["tables"] |= plain(self._slice_table)
            data["slices"] = {key: self._data_of(part) for key, part in self.slices.items()}
        return data

    def _data_of(self, comparison: Comparison) -> dict[str, Any]:
        tables = comparison.tables(self.json_names, *self._analysis)
        return comparison.to_dict(*self._analysis) | {"tables": plain(tables)}

    def tables(self) -> dict[str, Table]:
        """Every table."""
        return self.comparison.tables(None, *self._analysis) | self._slice_table

    def plots(self) -> dict[str, Any]:
        """Every plot."""
        return self.comparison.plots(*self._analysis) | (self._slice_plots() if self.slices else {})

    def _slice_plots(self) -> dict[str, Any]:
        """The plots of one model's slices, with a panel for each model."""
        from aircraft_torch.detection.report.comparison_plots import panels  # needs the extra `plot`

        recall, score, resamples = self._analysis
        names = list(self._slices_of_each_model)
        map_figure, map_axes = panels(names)
        recall_figure, recall_axes = panels(names)
        for slices, map_ax, recall_ax in zip(self._slices_of_each_model.values(), map_axes, recall_axes, strict=True):
            slices.plot(map_ax, resamples)
            slices.plot_recall(recall_ax, recall, score)
        return {"slices_map_by_size": map_figure, "slices_recall_by_size": recall_figure}

    def save_html(self, path: Path, settings: Mapping[str, str]) -> None:
        """The comparison's page."""
        self.comparison.save_html(path, settings, *self._analysis, self._slice_table)
