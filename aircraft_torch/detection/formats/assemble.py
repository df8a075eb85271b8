"""Measure the sizes of the ground truth and the predictions of files, and join both in a `DetectionSet`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from aircraft_torch.detection.formats.ground_truth import GroundTruth
from aircraft_torch.detection.formats.records import Records
from aircraft_torch.detection.formats.segmentations import measure_segmentations
from aircraft_torch.detection.geometry.pixel_counts import measure_in_maps
from aircraft_torch.detection.instances import DetectionSet, Instances, SizeSource
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.detection.sizes import Measurement, assign_sizes

# The sources that each value of `size_by` allows.
SIZE_BY = {"auto": (SizeSource.MAP, SizeSource.MASK, SizeSource.AREA), "area": (SizeSource.AREA,), "box": ()}


def sized_predictions(records: Records, gt: GroundTruth, protocol: Protocol, size_by: str) -> Instances:
    """Aligned predictions with their sizes, in image order."""

    def measure(source: SizeSource, _: Tensor | None) -> Measurement | None:
        if source is SizeSource.AREA:
            return _stated_area(records)
        if records.segmentations is None:
            return None
        is_wanted = (records.column("box_from_mask", 0) != 0) | (SizeSource.MASK in protocol.size_rule.pred)
        return measure_segmentations(records, np.flatnonzero(is_wanted), are_predictions=True)

    pred = gt.instances(records, {"score": records.columns["score"]})
    # As in pycocotools, a result that has no bbox is sized by its mask under every protocol.
    sources = [source for source in protocol.size_rule.pred or [SizeSource.MASK] if source in SIZE_BY[size_by]]
    return assign_sizes(pred, sources, measure).in_image_order()


def sized_objects(gt: GroundTruth, protocol: Protocol, size_by: str = "auto") -> Instances:
    """The ground-truth objects with their sizes, in image order."""

    def measure(source: SizeSource, is_open: Tensor | None) -> Measurement | None:
        rows = np.arange(len(gt.objects)) if is_open is None else np.flatnonzero(is_open.numpy())
        if is_open is not None and not len(rows):
            return None
        if source is SizeSource.AREA:
            return _stated_area(gt.records)
        if source is SizeSource.MASK:
            return measure_segmentations(gt.records, rows)
        return None if gt.maps is None else _measure_maps(gt)

    objects = assign_sizes(
        gt.objects, [source for source in protocol.size_rule.gt if source in SIZE_BY[size_by]], measure
    )
    is_repeated = objects.columns["repeated"]
    if is_repeated.any() and not protocol.takes_annotations_as_given:
        objects = objects.select(torch.where(~is_repeated)[0])
    return objects.in_image_order()


def detection_set(pred: Instances, objects: Instances, gt: GroundTruth) -> DetectionSet:
    """Some predictions on the CPU, with the `sized_objects` of a ground truth."""
    warnings = []
    if repeated := int(objects.columns["repeated"].sum()):
        warnings.append(
            f"{repeated:,} label rows repeat an earlier row, and each counts as an object, as it would "
            "for pycocotools: remove them, or use the pixel protocol"
        )
    names = [str(image) for image in gt.images]
    sizes = np.array([image.size or (np.inf, np.inf) for image in gt.images], np.float64).reshape(-1, 2)
    return DetectionSet(
        pred, objects, names, gt.left_out(drop_repeated=not repeated), torch.from_numpy(sizes), warnings
    )


def _stated_area(records: Records) -> Measurement | None:
    return Measurement.with_gaps(torch.from_numpy(records.columns["area"])) if "area" in records.columns else None


def _measure_maps(gt: GroundTruth) -> Measurement:
    values = gt.objects.columns["map_value"]
    corners = gt.objects.geometry.bounds()
    pixels = np.zeros(len(values))
    is_misplaced = np.zeros(len(values), bool)

    def measure_image(index: int, rows: NDArray[np.int64]) -> None:
        if len(rows) and (semantic_map := gt.read_map(index)) is not None:
            measured = measure_in_maps(
                [semantic_map[None]], torch.zeros_like(values[rows]), values[rows], corners[rows]
            )
            pixels[rows] = measured.pixels.numpy()
            is_misplaced[rows] = measured.misplaced.numpy()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # decoding releases the GIL
        jobs = pool.map(measure_image, range(len(gt.images)), gt.rows_of)
        list(tqdm(jobs, "Counting pixels", len(gt.images), unit="map", delay=1, leave=False))
    return Measurement.with_gaps(torch.from_numpy(pixels), torch.from_numpy(is_misplaced))
