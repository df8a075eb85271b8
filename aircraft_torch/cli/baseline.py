"""`aircraft-torch train` and `aircraft-torch predict`."""

import argparse
import json
from typing import Any

import aircraft_torch
from aircraft_torch.errors import needs_extra
from aircraft_torch.rendering.table import Table, printable


def add_commands(commands: Any) -> None:
    """Add `train` and `predict`."""
    summary = "train a ResNet baseline and test it once; with no options, on synthetic demo data"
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
            "  --print_config     list every setting"
        ),
    )
    train.set_defaults(run=_train)

    summary = "predict the variant, family and manufacturer of the aircraft in each image"
    predict = commands.add_parser("predict", help=summary, description=summary)
    predict.add_argument("checkpoint", help="last.ckpt of a training run")
    predict.add_argument("images", nargs="+", metavar="image")
    predict.add_argument(
        "--top", type=int, default=3, help="classes to show at each hierarchy level (default: %(default)s)"
    )
    predict.add_argument("--no-banner", action="store_true", help="keep the bottom 20 rows: the images have no banner")
    predict.add_argument("--device", default="cpu", help="a torch device, such as cuda (default: %(default)s)")
    predict.add_argument("--json", action="store_true", help="print JSON")
    predict.set_defaults(run=_predict)


def _train(options: argparse.Namespace) -> None:
    with needs_extra("train"):
        from aircraft_torch.training.run import train

    report = train(options.rest)
    if report is not None:
        tables = [report.error_reach(), report.worst_classes(), report.confused_pairs()]
        print(report, *(table for table in tables if len(table)), sep="\n\n")


def _predict(options: argparse.Namespace) -> None:
    predictor = aircraft_torch.Predictor(options.checkpoint, options.device)
    results = zip(options.images, predictor.predict(options.images, options.top, not options.no_banner), strict=True)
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
