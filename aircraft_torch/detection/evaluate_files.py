"""Score detection files."""

from collections.abc import Sequence

from aircraft_torch.detection.formats.assemble import SIZE_BY, detection_set, predicted_instances
from aircraft_torch.detection.formats.predictions import read_predictions
from aircraft_torch.detection.formats.source import Source
from aircraft_torch.detection.formats.splits import check_same_images
from aircraft_torch.detection.formats.truth import Truth
from aircraft_torch.detection.levels import LevelsArgument
from aircraft_torch.detection.protocol import create_protocol
from aircraft_torch.detection.report.report import DetectionReport
from aircraft_torch.detection.validation import validate
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike


def evaluate_detection_files(
    truth: Source | PathLike,
    predictions: Source | PathLike,
    *,
    maps: PathLike | None = None,
    map_values: str | None = None,
    images: PathLike | None = None,
    sizes: PathLike | None = None,
    size_by: str = "auto",
    difficult: bool = True,
    trust: bool = False,
    protocol: str = "pixel",
    levels: LevelsArgument | None = None,
    iou_thresholds: float | Sequence[float] | None = None,
    max_detections: int | Sequence[int] | None = None,
) -> DetectionReport:
    """What `aircraft-torch map` does. docs/commands.md describes the formats.

    Args:
        truth: a path, or a `Source` that also says how to read it.
        predictions: likewise.
        maps: a folder with a map for each image that has objects.
        map_values: an object's value in its map: its `"position"` from 1, its `"id"`, or its `"class"`.
            Where there is a class 0, say `"class+1"`, or `"class+0"` if 0 is not the background.
        images: a folder of images, for their sizes and for the crops of a report. If it holds every predicted
            image, the ground truth of other images is left out.
        sizes: a table of image, width and height. It selects images in the same way.
        size_by: `"auto"` counts pixels from maps, else segmentations, else `area`, else boxes; COCO's
            protocols try `area` first. `"area"` leaves segmentations aside, and `"box"` uses nothing but boxes.
        difficult: whether objects that are marked difficult are ignored.
        trust: score the files even if the result looks as though they were misread.
        protocol: this and the rest are as in `PixelLevelMAP`.
    """
    rules = create_protocol(protocol, levels, iou_thresholds, max_detections)
    if size_by not in SIZE_BY or (maps is not None and size_by != "auto"):
        raise InputError(f"size by one of {', '.join(SIZE_BY)}, and by auto if there are maps; not by {size_by!r}")
    if map_values is not None and maps is None:
        raise InputError("map values were given without maps")
    known = Truth(truth, images, sizes, maps, map_values, difficult)
    predicted = read_predictions(predictions, known, trust)

    data = detection_set(predicted_instances(predicted, known, rules, size_by), known, rules, size_by)
    validate(data, rules)
    if not trust:
        check_same_images(known, predicted, data)
    pictures = None if images is None else known.catalogue.picture
    return DetectionReport(data, rules, predicted.class_names, pictures, trust)
