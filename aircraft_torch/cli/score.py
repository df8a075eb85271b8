"""`aircraft-torch score`."""

import argparse
from typing import Any

import aircraft_torch
from aircraft_torch.cli.output import add_output_options, check_output, emit


def add_commands(commands: Any) -> None:
    """Add `score`."""
    summary = "score (image, label, score) triplets by the official FGVC-Aircraft protocol"
    parser = commands.add_parser("score", help=summary, description=summary)
    parser.add_argument("triplets", help="a CSV, TSV or space-separated file, with or without a header")
    parser.add_argument("--root", required=True, help="the dataset's folder; only the annotation files are needed")
    splits = ("train", "val", "trainval", "test")
    parser.add_argument("--split", default="test", choices=splits, help="the split to score (default: %(default)s)")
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
    report = aircraft_torch.evaluate_triplet_file(options.triplets, options.root, options.split, options.level)
    shown = []
    if options.explain and options.json:
        shown.append("levels")  # the text output always has this table
    if options.explain:
        shown += ["error_reach", "worst_classes", "confused_pairs"]
    if options.by_class:
        shown.append("classes")
    emit(options, report, report.tables() if shown or options.csv else {}, shown)
