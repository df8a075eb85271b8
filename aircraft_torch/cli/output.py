"""The output options that `score` and `map` share."""

import argparse
import json
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from aircraft_torch.errors import InputError
from aircraft_torch.reports.table import Table, plain, save_tables


def add_output_options(parser: argparse.ArgumentParser, explains: str) -> None:
    """Add `--by-class`, `--explain`, `--json`, `--csv` and `--report`."""
    group = parser.add_argument_group("output")
    group.add_argument("--by-class", action="store_true", help="also print a row for each class")
    group.add_argument("--explain", action="store_true", help=f"also print {explains}")
    group.add_argument(
        "--json", action="store_true", help="print JSON; tables that other options add go under 'tables'"
    )
    group.add_argument("--csv", type=Path, metavar="DIR", help="write every table into a folder")
    group.add_argument("--report", type=Path, metavar="FILE.html", help="write one self-contained page (extra: plot)")


def check_output(options: argparse.Namespace) -> None:
    """Fail before the work, not after it. The suffix keeps a slip from replacing an input file."""
    if options.report is not None:
        if options.report.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"the report's name must end in .html: {options.report}")
        import_module("aircraft_torch.reports.plots")


def _given_settings(options: argparse.Namespace) -> dict[str, str]:
    """The options that shape the result, for a page to record."""
    outputs = ("run", "rest", "command", "json", "csv", "report", "by_class", "explain")
    given = {
        key: value
        for key, value in vars(options).items()
        if key not in outputs and value is not None and value is not False
    }
    return {key.replace("_", " "): str(value) for key, value in given.items()}


def emit(
    options: argparse.Namespace,
    report: Any,
    tables: Mapping[str, Table],
    shown: Sequence[str],
    lead: str = "",
    **page: Any,
) -> None:
    """Write the files that were asked for, then print the report and the `shown` tables.

    The files come first, since a reader such as `head` may end the program by closing its output.
    """
    if options.csv is not None:
        save_tables(tables, options.csv)
    if options.report is not None:
        report.save_html(options.report, _given_settings(options), **page)
    if options.json:
        extra = {"tables": {key: plain(tables[key]) for key in shown}} if shown else {}
        print(json.dumps(report.to_dict() | extra))
    else:
        print(*filter(None, [lead]), report, *(tables[key] for key in shown), sep="\n\n")
