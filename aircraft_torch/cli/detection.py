"""`aircraft-torch map`."""

import argparse
from dataclasses import replace
from typing import Any

import aircraft_torch
from aircraft_torch.cli.output import add_output_options, check_output, emit
from aircraft_torch.detection.formats.source import FORMATS, MAP_VALUES, Source
from aircraft_torch.errors import InputError

_EXPLANATION = ("recall_by_size", "smallest_size", "errors", "worst_images", "at_score", "best_f1")


def add_commands(commands: Any) -> None:
    """Add `map`."""
    summary = "score detection files by object size in pixels"
    parser = commands.add_parser("map", help=summary, description=summary)
    parser.set_defaults(run=_map)
    parser.add_argument(
        "--truth", required=True, metavar="PATH", help="COCO JSON, or a folder of VOC XML, YOLO or other text"
    )
    parser.add_argument(
        "--predictions", required=True, metavar="PATH", help="COCO or Ultralytics JSON, or YOLO or other text"
    )
    parser.add_argument(
        "--images", metavar="DIR", help="the images to score, with their sizes and for crops in a report"
    )
    parser.add_argument("--sizes", metavar="FILE", help="a table of image, width, height, in place of --images")

    sizing = parser.add_argument_group("pixel counts")
    sizing.add_argument("--maps", metavar="DIR", help="a map of objects for each image, named like it")
    sizing.add_argument("--map-values", choices=MAP_VALUES, help="an object's value in its map")
    sizing.add_argument(
        "--size-by", default="auto", choices=("auto", "area", "box"), help="auto takes the best that there is"
    )

    rules = parser.add_argument_group("protocol")
    rules.add_argument("--protocol", default="pixel", choices=("pixel", "coco", "aitod"), help="default: %(default)s")
    rules.add_argument("--levels", nargs="+", metavar="EDGE", help="edges such as 64 256, or ranges such as tiny=0:64")
    rules.add_argument("--iou-thresholds", nargs="+", metavar="T")
    rules.add_argument("--max-detections", nargs="+", metavar="N", help="caps for each image and class")
    rules.add_argument("--no-difficult", action="store_true", help="count difficult objects like any other")

    reading = parser.add_argument_group("what the files do not say")
    for side in ("truth", "prediction"):
        example = "class x1 y1 x2 y2" if side == "truth" else "class score x y w h"
        reading.add_argument(f"--{side}-format", choices=FORMATS)
        reading.add_argument(f"--{side}-columns", metavar="NAMES", help=f"of text rows, such as '{example}'")
        reading.add_argument(f"--{side}-names", metavar="FILE", help="class names, one a line, or a data.yaml")
    reading.add_argument("--truth-first-class", type=int, metavar="N", help="the number of the list's first class")
    reading.add_argument(
        "--prediction-first-class",
        type=_first_class,
        metavar="N",
        help="likewise, or 'same' for the ground truth's own numbers, or 'coco' for COCO's ids from 1 to 90",
    )
    reading.add_argument(
        "--inclusive",
        nargs="?",
        const="both",
        choices=("both", "truth", "prediction"),
        help="x2 and y2 are inside the box",
    )
    reading.add_argument(
        "--one-based",
        nargs="?",
        const="both",
        choices=("both", "truth", "prediction"),
        help="pixels are counted from 1, as in Pascal VOC",
    )

    reading.add_argument("--images-by", choices=("id", "name"), help="what the predictions' image_id is in the truth")
    reading.add_argument("--trust", action="store_true", help="score the files even if they seem to be misread")

    analysis = parser.add_argument_group("analysis")
    analysis.add_argument("--recall", type=float, help="the recall that counts as seeing (default: 0.5)")
    analysis.add_argument("--score", type=float, help="the least score of a detection (default: that of the best F1)")
    analysis.add_argument("--intervals", action="store_true", help="also print intervals for mAP")
    analysis.add_argument("--resamples", type=int, default=1000, metavar="N", help="default: %(default)s")
    analysis.add_argument("--baseline", metavar="PATH", help="another model's predictions, for a paired difference")
    add_output_options(parser, "the smallest size that is seen, the causes of loss, and score thresholds")


def _first_class(word: str) -> int | str:
    return word if word in ("same", "coco") else int(word)


def _numbers(words: list[str] | None, kind: type, option: str) -> Any:
    try:
        return words and [kind(part) for word in words for part in word.split(",") if part]
    except ValueError:
        raise InputError(f"{option} cannot be {' '.join(words or ())}: see --help") from None


def _levels(words: list[str] | None) -> Any:
    if not words or not any("=" in word for word in words):
        return _numbers(words, float, "--levels")
    return {
        name: _numbers(span.split(":"), float, "--levels") for name, _, span in (word.rpartition("=") for word in words)
    }


def _source(options: argparse.Namespace, side: str, path: str) -> Source:
    format_, columns, names, first_class = (
        getattr(options, f"{side}_{key}") for key in ("format", "columns", "names", "first_class")
    )
    inclusive = options.inclusive in ("both", side)
    one_based = options.one_based in ("both", side)
    return Source(path, format_, columns, names, first_class, inclusive, options.images_by, one_based)


def _map(options: argparse.Namespace) -> None:
    check_output(options)
    truth, predictions = _source(options, "truth", options.truth), _source(options, "prediction", options.predictions)
    settings = {
        key: getattr(options, key) for key in ("maps", "map_values", "images", "sizes", "size_by", "trust", "protocol")
    }
    settings |= {
        "difficult": not options.no_difficult,
        "levels": _levels(options.levels),
        "iou_thresholds": _numbers(options.iou_thresholds, float, "--iou-thresholds"),
        "max_detections": _numbers(options.max_detections, int, "--max-detections"),
    }
    report = aircraft_torch.evaluate_detection_files(truth, predictions, **settings)
    baseline = options.baseline and aircraft_torch.evaluate_detection_files(
        truth, replace(predictions, path=options.baseline), **settings
    )

    explain = options.explain or options.recall is not None or options.score is not None
    shown = ["intervals"] * options.intervals + ["comparison"] * bool(baseline)
    shown += [*_EXPLANATION] * explain + ["classes"] * options.by_class
    question = {"recall": 0.5 if options.recall is None else options.recall, "score": options.score}
    analysis = {**question, "resamples": options.resamples, "baseline": baseline}
    tables = report.tables(None if options.csv else shown, **analysis)
    emit(options, report, tables, shown, report.answer(**question) if explain else "", **analysis)
