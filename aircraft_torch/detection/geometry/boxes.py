"""Boxes and their overlap, with the same rounding as pycocotools."""

from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.utils.tensors import chunk_rows, take

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")


def to_corners(boxes: Tensor, box_format: str) -> Tensor:
    """`[..., 4]` boxes of any format as x1, y1, x2, y2."""
    if box_format == "xyxy":
        return boxes
    anchor, size = boxes[..., :2], boxes[..., 2:]
    low = anchor if box_format == "xywh" else anchor - size / 2
    return torch.cat([low, low + size], dim=-1)


def from_corners(corners: Tensor, box_format: str) -> Tensor:
    """The inverse of `to_corners`."""
    if box_format == "xyxy":
        return corners
    low, high = corners[..., :2], corners[..., 2:]
    return torch.cat([low if box_format == "xywh" else (low + high) / 2, high - low], dim=-1)


class Boxes(NamedTuple):
    """Corners `[N, 4]` (float32 or float64), and float64 areas `[N]` if the boxes came with their sides.

    Those areas are kept because (x + w) - x is not always w, and the last bit decides an IoU or a
    size that sits exactly on a threshold.
    """

    corners: Tensor
    given_area: Tensor | None = None

    @classmethod
    def measure(cls, boxes: Tensor, box_format: str) -> "Boxes":
        """Build from `[N, 4]` boxes in one of `BOX_FORMATS`."""
        if box_format == "xyxy":
            return cls(boxes)
        boxes = boxes.double()
        return cls(to_corners(boxes, box_format), boxes[:, 2] * boxes[:, 3])

    def area(self) -> Tensor:
        """Float64 areas. Working them out costs less than keeping and gathering them. Do not change the result."""
        if self.given_area is not None:
            return self.given_area
        area, rows = self.corners.new_empty(self.corners.shape[0], dtype=torch.float64), chunk_rows(self.corners)
        for some, into in zip(self.corners.split(rows), area.split(rows), strict=True):
            torch.mul(*Boxes(some.double()).sides(), out=into)
        return area

    def sides(self) -> tuple[Tensor, Tensor]:
        """Widths and heights."""
        x1, y1, x2, y2 = self.corners.unbind(1)
        return x2 - x1, y2 - y1

    def between(self, start: int, stop: int) -> "Boxes":
        """A view of a range of rows."""
        return Boxes(self.corners[start:stop], None if self.given_area is None else self.given_area[start:stop])

    def select(self, rows: Tensor) -> "Boxes":
        """The boxes at some rows."""
        return Boxes(take(self.corners, rows), None if self.given_area is None else take(self.given_area, rows))


def paired_iou(detections: Boxes, objects: Boxes, crowd: Tensor) -> Tensor:
    """Float64 IoU of row i with row i; against a crowd, the share of the detection that lies inside it.

    A box of zero area gives 0 or NaN, and neither passes a threshold.
    """
    x1, y1, _, _ = torch.maximum(detections.corners, objects.corners).double().unbind(1)
    _, _, x2, y2 = torch.minimum(detections.corners, objects.corners).double().unbind(1)
    shared = (x2 - x1).clamp_(min=0).mul_((y2 - y1).clamp_(min=0))
    own = detections.area()
    return shared / torch.where(crowd, own, (own + objects.area()).sub_(shared))
