"""`aircraft-torch download` and `aircraft-torch check`."""

import argparse
from typing import Any

import aircraft_torch
from aircraft_torch.errors import DatasetError
from aircraft_torch.rendering.table import printable


def add_commands(commands: Any) -> None:
    """Add `download` and `check`."""
    summary = "fetch FGVC-Aircraft (2.75 GB; for non-commercial research only)"
    download = commands.add_parser("download", help=summary, description=summary)
    download.add_argument("root", help="the folder to put it in")
    download.add_argument("--annotations-only", action="store_true", help="fetch just the lists (375 kB)")
    download.add_argument(
        "--source", metavar="URL_OR_FILE", help="a mirror or a local archive, in place of Oxford's server"
    )
    download.add_argument("--checksum", help="the archive's MD5 or SHA-256, in place of the recorded one")
    download.set_defaults(run=_download)

    summary = "decode every photograph, compare the lists, and report all faults"
    check = commands.add_parser("check", help=summary, description=summary)
    check.add_argument("root", help="the dataset's root")
    check.add_argument("--annotations-only", action="store_true", help="leave the photographs aside")
    check.set_defaults(run=_check)


def _download(options: argparse.Namespace) -> None:
    settings = {key: getattr(options, key) for key in ("annotations_only", "source", "checksum")}
    print(aircraft_torch.download_dataset(options.root, **settings))


def _check(options: argparse.Namespace) -> None:
    faults = aircraft_torch.check_dataset(options.root, annotations_only=options.annotations_only)
    print(*map(printable, faults or ["No faults found."]), sep="\n")
    if faults:
        raise DatasetError(f"{len(faults):,} {'fault' if len(faults) == 1 else 'faults'} found in {options.root}")
