"""Turn the ground truth and the predictions of files into a `DetectionSet`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from aircraft_torch.detection.formats.predictions import Predictions
from aircraft_torch.detection.formats.records import Records
from aircraft_torch.detection.formats.segmentations import measure_segmentations
from aircraft_torch.detection.formats.truth import Truth
from aircraft_torch.detection.geometry.pixel_counts import measure_in_maps
from aircraft_torch.detection.instances import DetectionSet, Instances, SizeSource
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.detection.sizes import Measurement, assign_sizes

# The sources that each value of `size_by` allows.
SIZE_BY = {"auto": (SizeSource.MAP, SizeSource.MASK, SizeSource.AREA), "area": (SizeSource.AREA,), "box": ()}


def predicted_instances(predicted: Predictions, truth: Truth, protocol: Protocol, size_by: str) -> Instances:
    """The predictions with their sizes, in image order."""
    records = predicted.records
    image = torch.from_numpy(predicted.image.astype(np.int32))
    boxes = truth.place(records, predicted.image)
    pred = Instances(
        image, torch.from_numpy(predicted.label), boxes, {"score": torch.from_numpy(records.extra["score"])}
    )

    def measure(source: SizeSource, _: Tensor | None) -> Measurement | None:
        if source is SizeSource.AREA:
            # Only an `area` column of text is a pixel count. In JSON, tools fill `area` with the box's.
            return _stated_area(records) if records.kind == "text" else None
        if records.segmentations is None:
            return None
        # As in pycocotools, a result that has no bbox is sized by its mask under every protocol.
        is_wanted = records.extra["box_from_mask"] | (SizeSource.MASK in protocol.size_rule.pred)
        return _measure_masks(records, torch.from_numpy(is_wanted))

    sources = [source for source in protocol.size_rule.pred or [SizeSource.MASK] if source in SIZE_BY[size_by]]
    return assign_sizes(pred, sources, measure).in_image_order()


def detection_set(pred: Instances, truth: Truth, protocol: Protocol, size_by: str = "auto") -> DetectionSet:
    """Some predictions on the CPU, with the ground truth of files."""
    flags = {"iscrowd": torch.from_numpy(truth.crowd), "difficult": torch.from_numpy(truth.difficult)}
    image = torch.from_numpy(truth.records.image.astype(np.int32))
    gt = Instances(image, torch.from_numpy(truth.classes.label), truth.boxes, flags)
    sources = [source for source in protocol.size_rule.gt if source in SIZE_BY[size_by]]
    gt = assign_sizes(gt, sources, partial(_measure_objects, truth))

    warnings = []
    if truth.repeated.any() and protocol.takes_annotations_as_given:
        warnings.append(
            f"{truth.repeated.sum():,} label rows repeat an earlier row, and each counts as an object, as it would "
            "for pycocotools: remove them, or use the pixel protocol"
        )
    elif truth.repeated.any():
        gt = gt.select(torch.from_numpy(np.flatnonzero(~truth.repeated)))
    names = [str(image) for image in truth.images]
    sizes = np.array([image.size or (np.inf, np.inf) for image in truth.images], np.float64).reshape(-1, 2)
    left_out = truth.left_out(drop_repeated=not protocol.takes_annotations_as_given)
    return DetectionSet(pred, gt.in_image_order(), names, left_out, torch.from_numpy(sizes), warnings)


def _measure_objects(truth: Truth, source: SizeSource, is_open: Tensor | None) -> Measurement | None:
    if is_open is not None and not is_open.any():
        return None
    if source is SizeSource.AREA:
        return _stated_area(truth.records)
    if source is SizeSource.MASK:
        return _measure_masks(truth.records, is_open)
    return _measure_maps(truth)


def _stated_area(records: Records) -> Measurement | None:
    return Measurement.with_gaps(torch.from_numpy(records.extra["area"])) if "area" in records.extra else None


def _measure_masks(records: Records, is_wanted: Tensor | None) -> Measurement | None:
    pixels = np.full(len(records.image), np.nan)
    is_misplaced = np.zeros(len(pixels), bool)
    rows = np.arange(len(pixels)) if is_wanted is None else np.flatnonzero(is_wanted.numpy())
    pixels[rows], is_misplaced[rows] = measure_segmentations(records, rows)
    if np.isnan(pixels).all():
        return None
    return Measurement.with_gaps(torch.from_numpy(pixels), torch.from_numpy(is_misplaced))


def _measure_maps(truth: Truth) -> Measurement | None:
    if truth.map_value is None:
        return None
    values = torch.from_numpy(truth.map_value)
    pixels = torch.zeros(len(values), dtype=torch.float64, device="cpu")
    is_misplaced = torch.zeros_like(pixels, dtype=torch.bool)

    def measure_image(index: int) -> None:
        rows = truth.rows_of[index]
        if len(rows) and (semantic_map := truth.read_map(index)) is not None:
            ids = values[rows]
            measured = measure_in_maps([semantic_map[None]], torch.zeros_like(ids), ids, truth.boxes.corners[rows])
            pixels.numpy()[rows] = measured.pixels.numpy()
            is_misplaced.numpy()[rows] = measured.misplaced.numpy()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # decoding releases the GIL
        jobs = pool.map(measure_image, range(len(truth.images)))
        list(tqdm(jobs, "Counting pixels", len(truth.images), unit="map", delay=1, leave=False))
    return Measurement.with_gaps(pixels, is_misplaced)
