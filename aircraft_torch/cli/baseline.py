"""`aircraft-torch train`, `aircraft-torch test` and `aircraft-torch predict`."""

import argparse
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import aircraft_torch
from aircraft_torch.cli.destinations import check_page
from aircraft_torch.datasets.splits import SPLITS
from aircraft_torch.errors import InputError, needs_extra
from aircraft_torch.rendering.table import Table, printable


def add_commands(commands: Any) -> None:
    """Add `train`, `test` and `predict`."""
    _add_train(commands)
    _add_test(commands)
    _add_predict(commands)


def _add_train(commands: Any) -> None:
    summary = "train a timm classifier and test it once; with no options, on synthetic demo data"
    train = commands.add_parser(
        "train",
        help=summary,
        description=summary,
        usage="%(prog)s [--config FILE] [--out DIR] [--resume | --overwrite] [--GROUP.KEY VALUE ...]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        epilog=(
            "  --config FILE      a YAML recipe, such as configs/resnet50.yaml\n"
            "  --out DIR          the folder for the results (default: a new one under runs)\n"
            "  --resume           continue the run in --out from its last checkpoint\n"
            "  --overwrite        replace the run in --out\n"
            "  --GROUP.KEY VALUE  override a setting, such as --data.root DIR or --trainer.max_epochs 10\n"
            "  --optimizer CLASS  such as AdamW, then --optimizer.lr 1e-3; likewise --lr_scheduler\n"
            "  --test false       leave the test split unscored, as when tuning on a validation split\n"
            "  --pixels N ...     also score the test split at these box areas\n"
            "  --print_config     list every setting"
        ),
    )
    train.set_defaults(run=_train)


def _add_test(commands: Any) -> None:
    summary = "score a training run's checkpoint by the official FGVC-Aircraft protocol"
    test = commands.add_parser("test", help=summary, description=summary)
    _add_checkpoint_options(test)
    test.add_argument("--root", help="the dataset's folder; only a checkpoint of the demo needs none")
    test.add_argument("--split", default="test", choices=SPLITS, help="the split to score (default: %(default)s)")
    test.add_argument(
        "--pixels",
        type=int,
        nargs="+",
        metavar="N",
        help="also score each image reduced until its aircraft's box has this area, such as 1024 for 32×32",
    )
    test.add_argument("--report", type=Path, metavar="FILE.html", help="write an HTML report")
    test.set_defaults(run=_test)


def _add_predict(commands: Any) -> None:
    summary = "predict the variant, family and manufacturer of the aircraft in each image"
    predict = commands.add_parser("predict", help=summary, description=summary)
    _add_checkpoint_options(predict)
    predict.add_argument("images", nargs="+", metavar="image")
    predict.add_argument(
        "--top", type=int, default=3, help="classes to show at each hierarchy level (default: %(default)s)"
    )
    predict.add_argument("--no-banner", action="store_true", help="keep the bottom 20 rows: the images have no banner")
    predict.add_argument(
        "--box",
        type=int,
        nargs=4,
        action="append",
        metavar=("X1", "Y1", "X2", "Y2"),
        help="crop to the aircraft's box, for a run with data.crop_to_box; give one for each image",
    )
    predict.set_defaults(run=_predict)


def _add_checkpoint_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="last.ckpt of a training run")
    parser.add_argument("--device", default="cpu", help="a torch device, such as cuda (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _train(options: argparse.Namespace) -> None:
    with needs_extra("train"):
        from aircraft_torch.training.run import train

    report = train(options.rest)
    if report is not None:
        _print_report(report)


def _test(options: argparse.Namespace) -> None:
    inputs = [Path(options.checkpoint)]
    if options.report is not None:
        check_page(options.report, inputs)
        import_module("aircraft_torch.rendering.plots")  # a missing extra must fail before the work
    predictor = aircraft_torch.Predictor(options.checkpoint, options.device)
    root = _demo_root(predictor) if options.root is None else options.root
    with _warnings_as_lines():
        report = predictor.evaluate(root, options.split, options.pixels)
    if options.report is not None:
        check_page(options.report, inputs)  # a file may have appeared during the work
        report.save_html(options.report, {"checkpoint": options.checkpoint, "root": str(root)})
    if options.json:
        about = {"split": report.split, "synthetic": report.annotations.synthetic}
        print(json.dumps(report.summary() | about))
    else:
        _print_report(report)


def _demo_root(predictor: "aircraft_torch.Predictor") -> Path:
    if not predictor.synthetic:
        raise InputError("pass --root with the dataset's folder")
    with needs_extra("train"):
        from aircraft_torch.training.data import AircraftDataModule

    return AircraftDataModule().annotations().folder


def _print_report(report: "aircraft_torch.ClassificationReport") -> None:
    tables = [report.error_reach(), report.worst_classes(), report.confused_pairs()]
    print(report, *(table for table in tables if len(table)), sep="\n\n")


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    """Print warnings without Python's file names and source lines."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        yield
    for warning in caught:
        print(warning.message, file=sys.stderr)


def _predict(options: argparse.Namespace) -> None:
    predictor = aircraft_torch.Predictor(options.checkpoint, options.device)
    with _warnings_as_lines():
        predictions = predictor.predict(options.images, options.top, not options.no_banner, options.box)
    results = zip(options.images, predictions, strict=True)
    if options.json:
        records = [{"image": image, **levels, "synthetic": predictor.synthetic} for image, levels in results]
        print(json.dumps(records, indent=2))
        return
    if predictor.synthetic:
        print("This checkpoint was trained on synthetic data, and knows only the drawn aircraft.\n")
    for image, levels in results:
        rows = []
        for level, probabilities in levels.items():
            rows += [{"level": level, "name": name, "probability": value} for name, value in probabilities.items()]
        print(Table.of_rows(printable(image), list(rows[0]), rows), end="\n\n")
