"""The shapes of records in pixels, for each kind of IoU: upright boxes, rotated boxes or masks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from aircraft_torch.detection.formats.records import Records, as_segmentations
from aircraft_torch.detection.formats.source import IOU_TYPES
from aircraft_torch.detection.geometry.base import Geometry
from aircraft_torch.detection.geometry.boxes import Boxes
from aircraft_torch.detection.geometry.rotated import Quadrilaterals, RotatedBoxes
from aircraft_torch.errors import InputError


def check_iou_type(iou_type: str) -> None:
    """Refuse an unknown kind of IoU."""
    if iou_type not in IOU_TYPES:
        raise InputError(f"iou_type must be one of {', '.join(IOU_TYPES)}, not {iou_type!r}")


def default_iou_type(gt: Records, predictions: Sequence[Records]) -> str:
    """Rotated if all files are. A file without any prediction has no say."""
    are_rotated = all(records.is_rotated or not len(records.image) for records in predictions)
    return "rotated" if gt.is_rotated and are_rotated else "bbox"


def upright_boxes(records: Records) -> Boxes:
    """The boxes, or the upright boxes around rotated ones. Normalised records need the sizes of their images."""
    if records.is_rotated:
        return Boxes(rotated_boxes(records).bounds())
    if not records.normalised:
        return Boxes.from_format(torch.from_numpy(records.boxes), records.box_format)
    boxes = records.boxes.copy(order="F")
    if records.box_format == "cxcywh":  # before scaling, which is how converters to COCO round
        for axis in (0, 1):
            boxes[:, axis] -= boxes[:, axis + 2] / 2
    return Boxes.from_format(_scale_to_pixels(records, boxes), "xyxy" if records.box_format == "xyxy" else "xywh")


def rotated_boxes(records: Records) -> Geometry:
    """The quadrilaterals, or upright boxes as rectangles that are not turned."""
    if records.is_rotated and records.normalised:
        return Quadrilaterals(_scale_to_pixels(records, records.boxes.copy()))
    if records.is_rotated:
        return Quadrilaterals(torch.from_numpy(records.boxes).contiguous())
    corners = upright_boxes(records).bounds()
    # A quadrilateral may run either way round, so later checks would not notice these.
    is_inverted = (corners[:, 2:] < corners[:, :2]).any(1).numpy()
    if is_inverted.any() and "score" in records.columns:
        # A few inverted predictions are allowed. These rows keep their negative sides, and so match nothing.
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        sides = corners[:, 2:] - corners[:, :2]
        return RotatedBoxes(torch.cat([centres, sides, corners.new_zeros(len(corners), 1)], dim=1))
    if is_inverted.any():
        where = records.where(int(is_inverted.argmax()))
        raise InputError(f"{where}: the box has x2 < x1 or y2 < y1 (is the box format right?)")
    return Quadrilaterals(corners[:, [0, 1, 2, 1, 2, 3, 0, 3]])


def with_polygons(records: Records) -> Records:
    """Records whose masks are wanted. The mask of a rotated box is its quadrilateral."""
    return replace(records, segmentations=as_segmentations(records.boxes.tolist())) if records.is_rotated else records


def _scale_to_pixels(records: Records, coordinates: NDArray[np.float64]) -> torch.Tensor:
    """Scale rows of x and y in turn, in place."""
    sizes = np.array([image.size or (np.nan, np.nan) for image in records.images], np.float64).reshape(-1, 2)
    for axis in (0, 1):
        side = sizes[:, axis].take(records.image)
        for column in coordinates.T[axis::2]:
            column *= side
    return torch.from_numpy(coordinates)
