"""Upright boxes, with the same rounding as pycocotools."""

from dataclasses import dataclass

import torch
from torch import Tensor

from aircraft_torch.detection.geometry.base import Geometry, iou_of, overlap_area, symmetric_window
from aircraft_torch.utils.tensors import chunk_rows

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")


def to_corners(boxes: Tensor, box_format: str) -> Tensor:
    """`[..., 4]` boxes of any format as x1, y1, x2, y2."""
    if box_format == "xyxy":
        return boxes
    if box_format == "xywh":
        corners = boxes.clone(memory_format=torch.contiguous_format)
        corners[..., 2:] += boxes[..., :2]
        return corners
    size = boxes[..., 2:]
    low = boxes[..., :2] - size / 2
    return torch.cat([low, low + size], dim=-1)


def from_corners(corners: Tensor, box_format: str) -> Tensor:
    """The inverse of `to_corners`."""
    if box_format == "xyxy":
        return corners
    low, high = corners.split(2, dim=-1)
    return torch.cat([low if box_format == "xywh" else (low + high) / 2, high - low], dim=-1)


@dataclass(frozen=True)
class Boxes(Geometry):
    """Corners `[N, 4]` (float32 or float64), and float64 areas `[N]` if the boxes came with their sides.

    Those areas are kept because (x + w) - x is not always w, and the last bit decides an IoU or a
    size that sits exactly on a threshold.
    """

    corners: Tensor
    given_area: Tensor | None = None

    @classmethod
    def from_format(cls, boxes: Tensor, box_format: str) -> "Boxes":
        """Build from `[N, 4]` boxes in one of `BOX_FORMATS`."""
        if box_format == "xyxy":
            return cls(boxes.contiguous())
        boxes = boxes.double()
        return cls(to_corners(boxes, box_format), boxes[:, 2] * boxes[:, 3])

    def area(self) -> Tensor:
        """Computing the areas where they are needed costs less than keeping and gathering them."""
        if self.given_area is not None:
            return self.given_area
        area = self.corners.new_empty(self.corners.shape[0], dtype=torch.float64)
        rows = chunk_rows(self.corners)
        for corners, out in zip(self.corners.split(rows), area.split(rows), strict=True):
            x1, y1, x2, y2 = corners.double().unbind(1)
            torch.mul(x2 - x1, y2 - y1, out=out)
        return area

    def bounds(self) -> Tensor:
        """The boxes themselves."""
        return self.corners

    def paired_iou(self, gt: "Boxes", is_crowd: Tensor) -> Tensor:
        """A box of zero area gives 0 or NaN, and neither passes a threshold."""
        return iou_of(overlap_area(self.corners, gt.corners), self.area(), gt.area(), is_crowd)

    def iou_ceiling(self, gt: "Boxes", is_crowd: Tensor) -> None:
        """The IoU itself is as cheap."""

    def extended(self, pixels: float) -> "Boxes":
        """Wider and higher by some pixels, at the right and the bottom. An inverted side stays as it is."""
        corners = self.corners.to(torch.float64, copy=True)
        corners[:, 2:] += pixels * (corners[:, 2:] >= corners[:, :2])
        return Boxes(corners)

    def search_window(self, gt_sides: Tensor, min_iou: float) -> Tensor:
        """A box is convex, and symmetric about its centre."""
        return symmetric_window(gt_sides, min_iou)
