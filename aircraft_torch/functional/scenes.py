"""A whole detection set as flat columns: what the metric and the file readers hand to the engine."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar

from torch import Tensor

from aircraft_torch.functional.boxes import Boxes
from aircraft_torch.functional.segments import take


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

    @property
    def sized(self) -> Tensor | None:
        """The rows that have a pixel count of their own."""
        return None if self.source is None else self.source != int(SizeSource.BOX)

    def select(self, rows: Tensor) -> "Detections":
        """The detections at some rows."""
        pixels, source = (None if column is None else take(column, rows) for column in (self.pixels, self.source))
        image, label, score = (take(column, rows) for column in (self.image, self.label, self.score))
        return Detections(image, self.boxes.select(rows), label, score, pixels, source)


class Objects(NamedTuple):
    """One row an annotated object, in image order."""

    image: Tensor  # int32, from 0
    boxes: Boxes
    label: Tensor  # int64
    pixels: Tensor  # float64
    source: Tensor  # int64, a SizeSource
    crowd: Tensor  # bool
    difficult: Tensor  # bool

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
        return Objects(take(self.image, rows), self.boxes.select(rows), *(take(column, rows) for column in self[2:]))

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
