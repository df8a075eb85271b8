"""`aircraft-torch download` and `aircraft-torch check`."""

import argparse
from typing import Any

import aircraft_torch
from aircraft_torch.errors import DatasetError
from aircraft_torch.rendering.table import counted, printable


def add_commands(commands: Any) -> None:
    """Add `download` and `check`."""
    summary = "download FGVC-Aircraft (2.75 GB; for non-commercial research only)"
    download = commands.add_parser("download", help=summary, description=summary)
    download.add_argument("root", help="the folder to put it in")
    download.add_argument("--annotations-only", action="store_true", help="download only the annotation files (375 kB)")
    download.add_argument("--source", metavar="URL_OR_FILE", help="download from a mirror, or use a local archive")
    download.add_argument("--checksum", help="the archive's MD5 or SHA-256, in place of the recorded one")
    download.set_defaults(run=_download)

    summary = "decode every image, compare the annotation files, and report all errors"
    check = commands.add_parser("check", help=summary, description=summary)
    check.add_argument("root", help="the dataset's folder")
    check.add_argument("--annotations-only", action="store_true", help="do not check the images")
    check.set_defaults(run=_check)


def _download(options: argparse.Namespace) -> None:
    settings = {key: getattr(options, key) for key in ("annotations_only", "source", "checksum")}
    print(aircraft_torch.download_dataset(options.root, **settings))


def _check(options: argparse.Namespace) -> None:
    errors = aircraft_torch.check_dataset(options.root, annotations_only=options.annotations_only)
    print(*map(printable, errors or ["No errors found."]), sep="\n")
    if errors:
        raise DatasetError(f"{counted(len(errors), 'errors')} found in {options.root}")
