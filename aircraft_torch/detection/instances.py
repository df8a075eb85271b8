"""A whole detection set as flat columns: what the metric and the file readers hand to the engine."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from aircraft_torch.detection.geometry.boxes import Boxes
from aircraft_torch.utils.tensors import take


class SizeSource(IntEnum):
    """Where an object's pixel count came from."""

    BOX = 0
    AREA = 1
    MASK = 2
    MAP = 3


def size_sources(by_pixels: bool) -> tuple[SizeSource, ...]:
    """Where to look for an object's pixel count, best first, before settling for its box."""
    if by_pixels:
        return SizeSource.MAP, SizeSource.MASK, SizeSource.AREA
    return SizeSource.AREA, SizeSource.MAP, SizeSource.MASK


class Detections(NamedTuple):
    """One row a detection, in image order."""

    image: Tensor  # int32, from 0
    boxes: Boxes
    label: Tensor  # int64
    score: Tensor  # float32 or float64
    pixels: Tensor | None = None  # float64; None if every detection is a bare box
    source: Tensor | None = None  # uint8, a SizeSource; None along with `pixels`
    misplaced: Tensor | None = None  # bool: the mask does not lie on the box; None if there are no masks

    @property
    def sized(self) -> Tensor | None:
        """The rows that have a pixel count of their own."""
        return None if self.source is None else self.source != int(SizeSource.BOX)

    def select(self, rows: Tensor) -> "Detections":
        """The detections at some rows."""
        optional = (None if column is None else take(column, rows) for column in self[4:])
        image, label, score = (take(column, rows) for column in (self.image, self.label, self.score))
        return Detections(image, self.boxes.select(rows), label, score, *optional)


class Objects(NamedTuple):
    """One row an annotated object, in image order."""

    image: Tensor  # int32, from 0
    boxes: Boxes
    label: Tensor  # int64
    pixels: Tensor  # float64
    source: Tensor  # int64, a SizeSource
    crowd: Tensor  # bool
    difficult: Tensor  # bool
    misplaced: Tensor | None = None  # bool: the mask, or the pixels in the map, do not lie on the box

    @property
    def counted(self) -> Tensor:
        """The objects that a detector has to find."""
        return ~(self.crowd | self.difficult)

    @property
    def absent(self) -> Tensor:
        """The objects whose map does not hold their value."""
        return (self.source == int(SizeSource.MAP)) & (self.pixels == 0)

    def select(self, rows: Tensor) -> "Objects":
        """The objects at some rows."""
        columns: list[Any] = [None if column is None else take(column, rows) for column in self[2:]]
        return Objects(take(self.image, rows), self.boxes.select(rows), *columns)

    def differs(self, other: "Objects") -> Tensor:
        """Compare row by row with as many other objects, whatever their images."""
        moved = (self.boxes.corners != other.boxes.corners).any(1)
        flagged = (self.crowd != other.crowd) | (self.difficult != other.difficult)
        return moved | flagged | (self.label != other.label) | (self.pixels != other.pixels)


Rows = TypeVar("Rows", Detections, Objects)


class Scenes(NamedTuple):
    """Detections and objects of the same images, and what to call each image in messages and reports."""

    detections: Detections
    objects: Objects
    names: Sequence[str]
    # What was dropped on the way in: how many of each kind, under a plural noun such as "repeated_images".
    left_out: Mapping[str, int] = {}
    image_sizes: Tensor | None = None  # [images, 2] width and height on the CPU, infinite where not known
    warnings: Sequence[str] = ()

    def has_same_ground_truth(self, other: "Scenes") -> bool:
        """Whatever the device, and up to the rounding of float32."""
        if len(self.names) != len(other.names) or self.objects.label.shape != other.objects.label.shape:
            return False

        def pair(name: str) -> tuple[Tensor, Tensor]:
            return attrgetter(name)(self.objects).cpu(), attrgetter(name)(other.objects).cpu()

        corners, other_corners = pair("boxes.corners")
        return (
            all(torch.equal(*pair(name)) for name in ("image", "label", "crowd", "difficult"))
            and torch.allclose(corners.double(), other_corners.double(), rtol=1e-6, atol=1e-3)
            and torch.allclose(*pair("pixels"), rtol=1e-3, atol=0.1)
        )
