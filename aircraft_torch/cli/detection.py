"""`aircraft-torch map`."""

import argparse
import re
from typing import Any

from aircraft_torch.cli.model_names import model_names
from aircraft_torch.cli.output import add_output_options, check_output, emit
from aircraft_torch.detection.formats.registry import FORMATS
from aircraft_torch.detection.formats.source import IOU_TYPES, MAP_VALUES, Source
from aircraft_torch.errors import InputError

# The keys of `protocol.PRESETS`, which cannot be imported without torch.
PROTOCOLS = ("pixel", "coco", "aitod", "lvis", "voc", "voc07", "dota", "visdrone")


def add_commands(commands: Any) -> None:
    """Add `map`."""
    summary = "score detection files by object size in pixels"
    parser = commands.add_parser("map", help=summary, description=summary)
    parser.set_defaults(run=_map)
    add = parser.add_argument
    add("--truth", required=True, metavar="PATH", help="a data.yaml, a dataset's root, or a file or folder of labels")
    add(
        "--predictions",
        required=True,
        nargs="+",
        metavar="PATH",
        help="for each model, an Ultralytics run, or a file or folder of results",
    )
    add("--images", metavar="DIR", help="the images, for their sizes and for crops in a report")
    add("--sizes", metavar="FILE", help="a table of image, width and height, in place of --images")

    add = parser.add_argument_group("what to score").add_argument
    add("--split", metavar="NAME", help="such as val or test (default: the one that the predictions belong to)")
    add("--only", metavar="LIST_OR_FOLDER", help="only these images: a file of names or ids, or a folder of images")
    add("--classes", nargs="+", metavar="NAME", help="only these classes, by name or number")

    add = parser.add_argument_group("object sizes").add_argument
    add("--maps", metavar="DIR", help="a map of the objects in each image, with the name of that image")
    add("--map-values", choices=MAP_VALUES, help="which value an object has in its map")
    add("--size-by", default="auto", choices=("auto", "area", "box"), help="auto uses the best available pixel count")
    add("--input-size", metavar="N_OR_WxH", help="count pixels as the network sees them, in images scaled to fit this")

    add = parser.add_argument_group("protocol").add_argument
    add("--protocol", default="pixel", metavar="NAME", help=f"{', '.join(PROTOCOLS)} (default: %(default)s)")
    add("--iou-type", choices=IOU_TYPES, help="segm compares masks (default: rotated if both sides are, else bbox)")
    add("--levels", nargs="+", metavar="AREA", help="size levels, by area in pixels: edges (64 256) or tiny=0:64")
    add("--iou-thresholds", nargs="+", metavar="T", help="such as 0.5 0.75")
    add(
        "--max-detections",
        nargs="+",
        metavar="N",
        help="the most predictions for each class in an image; under lvis and visdrone, for the whole image",
    )
    add("--no-difficult", action="store_true", help="count difficult objects like any other")

    add = parser.add_argument_group("how to read the files").add_argument
    for side, example in (("truth", "class x1 y1 x2 y2"), ("prediction", "class score x y w h")):
        add(f"--{side}-format", choices=FORMATS, help="default: recognised from the files")
        add(f"--{side}-columns", metavar="NAMES", help=f"the columns of text rows, such as '{example}'")
        add(f"--{side}-names", metavar="FILE", help="the class names: one on each line, or a data.yaml")
    add("--truth-first-class", type=int, metavar="N", help="the number of the first class in the class list")
    add(
        "--prediction-first-class",
        type=_first_class,
        metavar="N",
        help="likewise, or 'same' for the ground truth's own numbers, or 'coco' for COCO's ids (default: found out)",
    )
    sides = ("both", "truth", "prediction")
    add("--inclusive", nargs="?", const="both", choices=sides, help="x2 and y2 are the last pixel inside the box")
    add("--one-based", nargs="?", const="both", choices=sides, help="pixels are counted from 1, as in Pascal VOC")
    add("--images-by", choices=("id", "name"), help="whether a prediction's image_id is an id or a file name")
    add("--trust", action="store_true", help="score the files even if they seem to be misread")

    add = parser.add_argument_group("analysis").add_argument
    add("--recall", type=float, help="the recall that defines the smallest detected size (default: 0.5)")
    add("--score", type=float, help="the confidence threshold (default: the one with the best F1)")
    add("--by", metavar="FIELD", help="also score each value of a field of the images, the objects or the classes")
    add("--intervals", action="store_true", help="also print confidence intervals for mAP")
    add("--resamples", type=int, default=1000, metavar="N", help="resamples for an interval (default: %(default)s)")
    add("--baseline", metavar="PATH", help="another model's predictions, to compare with on the same images")
    add_output_options(parser, "the smallest detected size, and why smaller objects are missed")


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


def _input_size(word: str) -> tuple[int, int]:
    sides = re.fullmatch(r"([1-9][0-9]{0,8})(?:[xX×]([1-9][0-9]{0,8}))?", word)
    if sides is None:
        raise InputError(f"--input-size must be a side in pixels such as 640, or WxH such as 1333x800, not {word!r}")
    return int(sides[1]), int(sides[2] or sides[1])


def _source(options: argparse.Namespace, side: str, path: str) -> Source:
    format_, columns, names, first_class = (
        getattr(options, f"{side}_{key}") for key in ("format", "columns", "names", "first_class")
    )
    inclusive = options.inclusive in ("both", side)
    one_based = options.one_based in ("both", side)
    return Source(path, format_, columns, names, first_class, inclusive, options.images_by, one_based)


def _map(options: argparse.Namespace) -> None:
    # These load torch, which --help must not wait for.
    from aircraft_torch.cli.detection_results import ManyModels, OneModel
    from aircraft_torch.detection.evaluate_files import evaluate_sources
    from aircraft_torch.detection.formats.image_subset import read_image_list
    from aircraft_torch.detection.formats.projects.choice import TruthOptions
    from aircraft_torch.detection.protocol import create_protocol

    check_output(options)
    input_size = None if options.input_size is None else _input_size(options.input_size)
    iou_thresholds = _numbers(options.iou_thresholds, float, "--iou-thresholds")
    max_detections = _numbers(options.max_detections, int, "--max-detections")
    protocol = create_protocol(options.protocol, _levels(options.levels), iou_thresholds, max_detections)
    truth = TruthOptions(
        _source(options, "truth", options.truth),
        options.images,
        options.sizes,
        options.maps,
        options.map_values,
        difficult=not options.no_difficult,
        split=options.split,
        only=None if options.only is None else read_image_list(options.only),
    )
    paths = options.predictions if options.baseline is None else [options.baseline, *options.predictions]
    sources = [_source(options, "prediction", path) for path in paths]
    reports = evaluate_sources(
        truth,
        sources,
        protocol,
        options.size_by,
        options.trust,
        options.iou_type,
        options.classes,
        fields=[] if options.by is None else [options.by],
        input_size=input_size,
    )
    if len(options.predictions) > 1:
        emit(options, ManyModels(options, dict(zip(model_names(paths), reports, strict=True))))
    else:
        emit(options, OneModel(options, reports[-1], None if options.baseline is None else reports[0]))
