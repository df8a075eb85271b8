"""`aircraft-torch score`."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aircraft_torch
from aircraft_torch.cli.output import add_output_options, check_output, emit
from aircraft_torch.datasets.splits import SPLITS
from aircraft_torch.rendering.table import Table, plain


def add_commands(commands: Any) -> None:
    """Add `score`."""
    summary = "score (image, label, score) triplets, or a matrix of scores, by the official FGVC-Aircraft protocol"
    parser = commands.add_parser("score", help=summary, description=summary)
    parser.add_argument(
        "predictions",
        help="triplets in a CSV, TSV or space-separated file, or an [images, classes] matrix in a .npy file",
    )
    parser.add_argument("--root", required=True, help="the dataset's folder; only the annotation files are needed")
    parser.add_argument("--split", default="test", choices=SPLITS, help="the split to score (default: %(default)s)")
    parser.add_argument(
        "--level",
        default="variant",
        choices=("variant", "family", "manufacturer"),
        help="the hierarchy level to score; the labels may be of a finer one (default: %(default)s)",
    )
    add_output_options(parser, "the worst classes, the most confused pairs, and the errors by hierarchy level")
    parser.set_defaults(run=_score)


def _score(options: argparse.Namespace) -> None:
    check_output(options)
    if Path(options.predictions).suffix.lower() == ".npy":
        from aircraft_torch.classification.score_matrix import evaluate_scores, read_scores  # imports torch

        report = evaluate_scores(read_scores(options.predictions), options.root, options.split, options.level)
    else:
        report = aircraft_torch.evaluate_triplet_file(options.predictions, options.root, options.split, options.level)
    emit(options, _ScoreResults(options, report))


class _ScoreResults:
    """A classification report as `output.Results`."""

    def __init__(self, options: argparse.Namespace, report: "aircraft_torch.ClassificationReport") -> None:
        self.report = report
        self.shown = ["levels", "error_reach", "worst_classes", "confused_pairs"] if options.explain else []
        if options.by_class:
            self.shown.append("classes")

    def _shown_tables(self) -> dict[str, Table]:
        tables = self.tables() if self.shown else {}
        return {key: tables[key] for key in self.shown}

    def printed(self) -> list[str | Table]:
        tables = {"levels": self.report.levels()} | self._shown_tables()
        return ["\n".join([self.report.answer(), *self.report.remarks()]), *tables.values()]

    def data(self) -> dict[str, Any]:
        return self.report.to_dict() | ({"tables": plain(self._shown_tables())} if self.shown else {})

    def tables(self) -> dict[str, Table]:
        return self.report.tables()

    def plots(self) -> dict[str, Any]:
        from aircraft_torch.rendering.plots import detached_axes, matrix_size  # needs the extra `plot`

        return {"confusion": self.report.plot(detached_axes(matrix_size(len(self.report.classes))))[0]}

    def save_html(self, path: Path, settings: Mapping[str, str]) -> None:
        self.report.save_html(path, settings)
