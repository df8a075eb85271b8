"""Boxes and their overlap, with the same rounding as pycocotools."""

from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.functional.segments import chunk_rows, large_empty, take

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")


def to_corners(boxes: Tensor, box_format: str) -> Tensor:
    """`[..., 4]` boxes of any format as x1, y1, x2, y2."""
    if box_format == "xyxy":
        return boxes
    anchor, size = boxes[..., :2], boxes[..., 2:]
    low = anchor if box_format == "xywh" else anchor - size / 2
    return torch.cat([low, low + size], dim=-1)


class Boxes(NamedTuple):
    """Corners `[N, 4]` (float32 or float64) and areas `[N]` (float64).

    The area is kept beside the corners because (x + w) - x is not always w, and the last bit
    decides an IoU or a size that sits exactly on a threshold.
    """

    corners: Tensor
    area: Tensor

    @classmethod
    def measure(cls, boxes: Tensor, box_format: str) -> "Boxes":
        """Build from `[N, 4]` boxes in one of `BOX_FORMATS`."""
        if box_format == "xyxy":
            area, rows = large_empty(boxes.shape[:1], torch.float64, boxes.device), chunk_rows(boxes)
            for some, into in zip(boxes.split(rows), area.split(rows), strict=True):
                x1, y1, x2, y2 = some.double().unbind(1)
                torch.mul(x2 - x1, y2 - y1, out=into)
            return cls(boxes, area)
        boxes = boxes.double()
        return cls(to_corners(boxes, box_format), boxes[:, 2] * boxes[:, 3])

    def sides(self) -> tuple[Tensor, Tensor]:
        """Widths and heights."""
        x1, y1, x2, y2 = self.corners.unbind(1)
        return x2 - x1, y2 - y1

    def select(self, rows: Tensor) -> "Boxes":
        """The boxes at some rows."""
        return Boxes(take(self.corners, rows), take(self.area, rows))


def paired_iou(detections: Boxes, objects: Boxes, crowd: Tensor) -> Tensor:
    """Float64 IoU of row i with row i; against a crowd, the share of the detection that lies inside it.

    A box of zero area gives 0 or NaN, and neither passes a threshold.
    """
    x1, y1, _, _ = torch.maximum(detections.corners, objects.corners).double().unbind(1)
    _, _, x2, y2 = torch.minimum(detections.corners, objects.corners).double().unbind(1)
    shared = (x2 - x1).clamp_(min=0).mul_((y2 - y1).clamp_(min=0))
    return shared / torch.where(crowd, detections.area, (detections.area + objects.area).sub_(shared))
