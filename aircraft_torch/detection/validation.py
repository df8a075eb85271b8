"""Faults in the values of a detection set. Each error names an image that has the fault."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from aircraft_torch.detection.geometry.boxes import Boxes
from aircraft_torch.detection.instances import Detections, Objects, Scenes, SizeSource
from aircraft_torch.errors import InputError
from aircraft_torch.utils.tensors import chunk_rows, send, where_true


def check_scenes(scenes: Scenes, *, by_pixels: bool, labels: Collection[int] | None = None, whole: bool = True) -> None:
    """Raise an `InputError` for the first fault.

    Args:
        scenes: the set to check.
        by_pixels: also check that each `area` fits its box.
        labels: the labels that may occur, if a class list was declared.
        whole: this is the whole set. One batch is too small a sample for the checks that judge by a majority.
    """
    detections, objects, names = scenes[:3]
    for rows, side in ((detections, "a predicted"), (objects, "a true")):
        if rows.label.shape[0]:
            _check_rows(rows, side, names, labels)
    # COCO's protocols take an `area` as it is, so that they give pycocotools' number. `area_warnings` reports it.
    is_checked = True if by_pixels else objects.source != int(SizeSource.AREA)
    _check_counts(objects, too_large(objects.pixels, objects.boxes) & is_checked, "an object", names)
    if by_pixels and detections.pixels is not None and detections.source is not None:
        spills, drawn = too_large(detections.pixels, detections.boxes), detections.source == int(SizeSource.MASK)
        # Some models draw a mask that spills far out of its box. Only when most do is the scale wrong.
        excused = not whole or 2 * (spills & drawn).sum() <= drawn.sum()
        _check_counts(detections, spills & ~drawn if excused else spills, "a prediction", names)
    if whole:
        _check_units(objects, names)
        _check_presence(objects, names)


def _first(rows: Detections | Objects, faulty: Tensor, names: Sequence[str]) -> tuple[int, str]:
    row = int(where_true(faulty)[0])
    return row, f"image {names[int(rows.image[row])]}"


def _is_a_size(values: Tensor) -> bool:
    low, high = values.aminmax()  # NaN spreads to both
    return low.item() >= 0 and high.item() < math.inf


def _check_rows(rows: Detections | Objects, side: str, names: Sequence[str], labels: Collection[int] | None) -> None:
    step = 8 * chunk_rows(rows.label)
    for start in range(0, rows.label.shape[0], step):
        boxes = rows.boxes.between(start, start + step)
        may_overflow = boxes.corners.dtype == torch.float64
        for extent in (*boxes.sides(), boxes.area()) if may_overflow else boxes.sides():
            if not _is_a_size(extent):
                row = int(where_true(~(extent.isfinite() & (extent >= 0)))[0])
                cause = "has x2 < x1 or y2 < y1 (is the box format right?)" if extent[row] < 0 else "is NaN or infinite"
                image = names[int(rows.image[start + row])]
                raise InputError(f"image {image}: {side} box {cause}: its corners are {boxes.corners[row].tolist()}")
    if isinstance(rows, Detections) and math.isnan(rows.score.max()):
        raise InputError(f"{_first(rows, rows.score.isnan(), names)[1]}: a score is NaN")
    if rows.pixels is not None and not _is_a_size(rows.pixels):
        row, image = _first(rows, ~(rows.pixels.isfinite() & (rows.pixels >= 0)), names)
        raise InputError(f"{image}: {side} area is {rows.pixels[row].item()}, which is not a number of pixels")

    low, high = (int(bound) for bound in rows.label.aminmax())
    if low < 0:
        raise InputError(f"{_first(rows, rows.label == low, names)[1]}: {side} label is {low}, out of range below 0")
    if labels is not None and (high >= len(labels) or any(label not in labels for label in range(high + 1))):
        unknown = ~torch.isin(rows.label, send(list(labels), rows.label.device))
        if unknown.any():
            row, image = _first(rows, unknown, names)
            raise InputError(f"{image}: {side} label is {int(rows.label[row])}, out of the range of class_names")


def _check_units(objects: Objects, names: Sequence[str]) -> None:
    if objects.label.shape[0]:
        low, high = (bound.item() for bound in objects.boxes.corners.aminmax())
        if low >= -0.01 and high <= 1.01:  # normalised boxes overshoot a little when they are rounded
            raise InputError(
                f"image {names[int(objects.image[0])]}: the true boxes here and in every other image lie within 0…1, "
                "so they look normalised: give them in pixels"
            )


def _check_presence(objects: Objects, names: Sequence[str]) -> None:
    mapped = objects.source == int(SizeSource.MAP)
    absent = objects.absent
    if 2 * int(absent.sum()) > int(mapped.sum()):
        raise InputError(
            f"{_first(objects, absent, names)[1]}: an object is absent from its map, as "
            f"{int(absent.sum()):,} of {int(mapped.sum()):,} are: give the values that the maps really hold "
            "(object_ids, or --map-values)"
        )


def too_large(pixels: Tensor, boxes: Boxes) -> Tensor:
    """The counts that are more than twice the pixels of their box, grown by one pixel on each side."""
    width, height = boxes.sides()
    return pixels > (width + 2).mul_(height + 2).mul_(2)


def _check_counts(rows: Detections | Objects, faulty: Tensor, what: str, names: Sequence[str]) -> None:
    if rows.pixels is not None and faulty.any():
        row, image = _first(rows, faulty, names)
        width, height = (side[row].item() for side in rows.boxes.sides())
        raise InputError(
            f"{image}: {what} counts {rows.pixels[row].item():,.0f} pixels, far more than its {width:g}×{height:g} box "
            "can hold. The area is wrong or stale, or the map has other ids or another scale: correct it, or size "
            "by box (leave out area, masks and maps, or pass --size-by box)"
        )
