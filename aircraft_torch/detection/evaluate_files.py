"""Score detection files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from aircraft_torch.detection.formats.predictions import Predictions, read_predictions
from aircraft_torch.detection.formats.segmentations import measure_segmentations
from aircraft_torch.detection.formats.source import Source
from aircraft_torch.detection.formats.splits import check_same_images
from aircraft_torch.detection.formats.truth import Truth
from aircraft_torch.detection.geometry.pixel_counts import measure_in_maps
from aircraft_torch.detection.instances import Detections, Objects, Rows, Scenes, SizeSource, size_sources
from aircraft_torch.detection.levels import LevelsArgument
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.detection.report.report import DetectionReport
from aircraft_torch.detection.validation import check_scenes
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike

SIZE_BY = ("auto", "area", "box")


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
    rules = Protocol.create(protocol, levels, iou_thresholds, max_detections)
    if size_by not in SIZE_BY or (maps is not None and size_by != "auto"):
        raise InputError(f"size by one of {', '.join(SIZE_BY)}, and by auto if there are maps; not by {size_by!r}")
    if map_values is not None and maps is None:
        raise InputError("map values were given without maps")
    known = Truth(truth, images, sizes, maps, map_values, difficult)
    predicted = read_predictions(predictions, known, trust)

    detections = _detections(predicted, known, rules, size_by)
    scenes = known_scenes(known, rules, size_by, detections)
    check_scenes(scenes, by_pixels=rules.by_pixels)
    if not trust:
        check_same_images(known, predicted, scenes)
    pictures = None if images is None else known.catalogue.picture
    return DetectionReport(scenes, rules, predicted.class_names, pictures, trust)


def known_scenes(truth: Truth, rules: Protocol, size_by: str, detections: Detections) -> Scenes:
    """Some detections with the ground truth of files."""
    names = [str(image) for image in truth.images]
    sizes = np.array([image.size or (np.inf, np.inf) for image in truth.images], np.float64).reshape(-1, 2)
    objects = _objects(truth, rules, size_by)
    warnings = []
    if truth.repeated.any() and rules.by_pixels:
        objects = objects.select(torch.from_numpy(np.flatnonzero(~truth.repeated)))
    elif truth.repeated.any():
        warnings.append(
            f"{truth.repeated.sum():,} label rows repeat an earlier row, and each counts as an object, as it would "
            "for pycocotools: remove them, or use the pixel protocol"
        )
    left_out = truth.left_out(drop_repeated=rules.by_pixels)
    return Scenes(detections, _in_image_order(objects), names, left_out, torch.from_numpy(sizes), warnings)


def _in_image_order(rows: Rows) -> Rows:
    return rows if (rows.image.diff() >= 0).all() else rows.select(rows.image.argsort(stable=True))


def _detections(predicted: Predictions, truth: Truth, rules: Protocol, size_by: str) -> Detections:
    records = predicted.records
    boxes = truth.place(records, predicted.image)
    image = torch.from_numpy(predicted.image.astype(np.int32))
    detections = Detections(image, boxes, torch.from_numpy(predicted.label), torch.from_numpy(records.extra["score"]))

    counts = None
    size_source = SizeSource.MASK
    if records.segmentations is not None and size_by == "auto":
        # As in pycocotools, COCO's protocols size a result by its mask only if it has no bbox.
        rows = np.flatnonzero(records.extra["box_from_mask"] | rules.by_pixels)
        counts = np.full(len(image), np.nan)
        misplaced = np.zeros(len(image), bool)
        counts[rows], misplaced[rows] = measure_segmentations(records, rows)
        detections = detections._replace(misplaced=torch.from_numpy(misplaced))
    elif records.kind == "text" and rules.by_pixels and size_by != "box":
        # Only an `area` column of text is a pixel count. In JSON, tools fill `area` with the box's.
        counts = records.extra.get("area")
        size_source = SizeSource.AREA
    if counts is not None and (sized := ~np.isnan(counts)).any():
        pixels = torch.from_numpy(np.where(sized, counts, boxes.area().numpy()))
        detections = detections._replace(pixels=pixels, source=torch.from_numpy(sized).byte() * int(size_source))
    return _in_image_order(detections)


def _objects(truth: Truth, rules: Protocol, size_by: str) -> Objects:
    records, by_map, mask, area = truth.records, SizeSource.MAP, SizeSource.MASK, SizeSource.AREA
    preferred = {"auto": size_sources(rules.by_pixels), "area": (area,), "box": ()}
    pixels, source = truth.boxes.area().numpy().copy(), np.full(len(truth.classes.label), int(SizeSource.BOX))
    misplaced = np.zeros(len(source), bool)
    for option in preferred[size_by]:
        open_rows = source == SizeSource.BOX
        counts: NDArray[Any] = records.column("area", np.nan) if option is area else np.full(len(source), np.nan)
        if option is mask:
            counts[open_rows], misplaced[open_rows] = measure_segmentations(records, np.flatnonzero(open_rows))
        if option is by_map and truth.map_value is not None and open_rows.any():
            counts, misplaced = _measure_maps(truth, truth.map_value)
        taken = open_rows & ~np.isnan(counts)
        pixels[taken], source[taken] = counts[taken], option
    image, *others = map(
        torch.from_numpy,
        (records.image.astype(np.int32), truth.classes.label, pixels, source, truth.crowd, truth.difficult, misplaced),
    )
    return Objects(image, truth.boxes, *others)


def _measure_maps(truth: Truth, values: NDArray[np.int64]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    counts = np.zeros(len(values))
    misplaced = np.zeros(len(values), bool)

    def measure(index: int) -> None:
        rows = truth.rows_of[index]
        if len(rows) and (semantic_map := truth.read_map(index)) is not None:
            ids = torch.from_numpy(values[rows])
            measured = measure_in_maps([semantic_map[None]], torch.zeros_like(ids), ids, truth.boxes.corners[rows])
            counts[rows] = measured.pixels.numpy()
            misplaced[rows] = measured.misplaced.numpy()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # decoding releases the GIL
        jobs = pool.map(measure, range(len(truth.images)))
        list(tqdm(jobs, "Counting pixels", len(truth.images), unit="map", delay=1, leave=False))
    return counts, misplaced
