"""The output options that `score` and `map` share."""

import argparse
import json
import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from aircraft_torch.cli.destinations import check_page, check_tables, save_tables
from aircraft_torch.rendering.table import Table, plain

# The tables that `--csv` can write, so that a clash with a user's file is found before the work.
TABLE_NAMES = {
    "score": ("levels", "worst_classes", "confused_pairs", "error_reach", "classes", "confusion"),
    "map": (
        "levels",
        "intervals",
        "comparison",
        "smallest_size",
        "recall_by_size",
        "errors",
        "worst_images",
        "at_score",
        "best_f1",
        "classes",
    ),
}


def add_output_options(parser: argparse.ArgumentParser, explains: str) -> None:
    """Add `--by-class`, `--explain`, `--json`, `--csv` and `--report`."""
    group = parser.add_argument_group("output")
    group.add_argument("--by-class", action="store_true", help="also print a row for each class")
    group.add_argument("--explain", action="store_true", help=f"also print {explains}")
    group.add_argument("--json", action="store_true", help="print JSON, with any further tables under 'tables'")
    group.add_argument("--csv", type=Path, metavar="DIR", help="write every table as CSV into a folder")
    group.add_argument("--report", type=Path, metavar="FILE.html", help="write an HTML report (needs Matplotlib)")


def check_output(options: argparse.Namespace) -> None:
    """Raise before the work if `--csv` or `--report` cannot be written, or would replace a file of the user's."""
    inputs = _input_files(options)
    if options.csv is not None:
        check_tables(options.csv, TABLE_NAMES[options.command], inputs)
    if options.report is not None:
        check_page(options.report, inputs)
        import_module("aircraft_torch.rendering.plots")


def _given_settings(options: argparse.Namespace) -> dict[str, Any]:
    """The options that affect the result."""
    outputs = ("run", "rest", "command", "json", "csv", "report", "by_class", "explain")
    given = {key: value for key, value in vars(options).items() if value is not None and value is not False}
    return {key: value for key, value in given.items() if key not in outputs}


def _input_files(options: argparse.Namespace) -> list[Path]:
    """Every file that an option names, other than the output options."""
    files = []
    for setting in _given_settings(options).values():
        values = setting if isinstance(setting, list) else [setting]
        # Unlike `Path.is_file`, this does not raise for text that is too long to be a file's name.
        files += [Path(value) for value in map(str, values) if os.path.isfile(value)]  # noqa: PTH113
    return files


def emit(
    options: argparse.Namespace,
    report: Any,
    tables: Mapping[str, Table],
    shown: Sequence[str],
    lead: str = "",
    **page: Any,
) -> None:
    """Write the files that were asked for, then print the report and the `shown` tables."""
    check_output(options)  # a file may have appeared during the work
    if options.csv is not None:
        save_tables(tables, options.csv, _input_files(options))
    if options.report is not None:
        settings = {key.replace("_", " "): str(value) for key, value in _given_settings(options).items()}
        report.save_html(options.report, settings, **page)
    if options.json:
        extra = {"tables": {key: plain(tables[key]) for key in shown}} if shown else {}
        print(json.dumps(report.to_dict() | extra))
    else:
        if lead:
            print(lead, end="\n\n")
        print(report, *(tables[key] for key in shown), sep="\n\n")
