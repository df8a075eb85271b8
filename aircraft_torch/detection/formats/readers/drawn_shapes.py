"""The shapes that people draw in labelling tools, and the COCO segmentation that some of them form together."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.coco_objects import draw_segmentations
from aircraft_torch.detection.geometry.runs import MAX_MASK_PIXELS
from aircraft_torch.errors import InputError, LimitError

MAX_COORDINATE = 1_000_000

_ELLIPSE_POINTS = 128  # the polygon through them has 99.96% of the ellipse's area

Point = tuple[float, float]
Corners = tuple[float, float, float, float]


class Shape(NamedTuple):
    """One shape in pixels. The functions below build each kind."""

    kind: Literal["box", "rotated box", "polygon", "mask"]
    bounds: Corners
    outline: Sequence[float] = ()  # x and y in turn; a mask has none
    rle: dict[str, Any] | None = None  # a mask's pixels, as COCO's uncompressed run-length code


def box(points: Sequence[Point]) -> Shape:
    """The upright box around some points, such as two opposite corners in any order."""
    x1, y1, x2, y2 = _bounds(points)
    return Shape("box", (x1, y1, x2, y2), [x1, y1, x2, y1, x2, y2, x1, y2])


def polygon(points: Sequence[Point]) -> Shape | None:
    """None if there are too few points to enclose an area."""
    if len(points) < 3:
        return None
    return Shape("polygon", _bounds(points), [value for point in points for value in point])


def rotated_box(corners: Sequence[Point]) -> Shape:
    """From four corners that follow each other around the box."""
    if len(corners) != 4:
        raise InputError(f"a rotated box needs 4 points, not {len(corners)}")
    return Shape("rotated box", _bounds(corners), [value for corner in corners for value in corner])


def turned_box(corners: Corners, degrees: float, pivot: Point) -> Shape:
    """An upright box that is turned clockwise about a point."""
    x1, y1, x2, y2 = corners
    points = [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]
    return rotated_box(_turn(points, degrees, pivot)) if degrees % 360 else box(points)


def ellipse(centre: Point, radii: Point, degrees: float = 0) -> Shape:
    """An ellipse that is turned clockwise about its centre, as a polygon."""
    cx, cy = centre
    rx, ry = radii
    angles = [2 * math.pi * step / _ELLIPSE_POINTS for step in range(_ELLIPSE_POINTS)]
    points = _turn([(cx + rx * math.cos(angle), cy + ry * math.sin(angle)) for angle in angles], degrees, centre)
    return Shape("polygon", _bounds(points), [value for point in points for value in point])


def mask(pixels: NDArray[np.bool_], left: int, top: int, image_size: tuple[int, int] | None) -> Shape | None:
    """A `[h, w]` patch of pixels at a place in its image. None if it covers no pixel of the image."""
    if image_size is None:
        raise InputError("a mask needs the width and height of its image")
    width, height = image_size
    if width * height > MAX_MASK_PIXELS:
        raise LimitError(f"a mask of {width}×{height} is past the limit of {MAX_MASK_PIXELS:,} pixels")
    _bounds([(left, top)])
    pixels = pixels[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    # Runs go down the columns. Each starts or stops where a pixel differs from the one above it.
    x, y = np.nonzero(np.diff(pixels.T, prepend=False, append=False))
    if not len(x):
        return None
    x = x + max(left, 0)
    y = y + max(top, 0)
    counts = np.diff(x * height + y, prepend=0, append=width * height).tolist()
    bounds = (float(x.min()), float(y.min()), float(x.max() + 1), float(y.max()))
    return Shape("mask", bounds, rle={"size": [height, width], "counts": counts})


def joint_bounds(parts: Sequence[Shape]) -> Corners:
    """The box around all parts of an object."""
    if len(parts) == 1:
        return parts[0].bounds
    x1, y1, x2, y2 = zip(*(part.bounds for part in parts), strict=True)
    return min(x1), min(y1), max(x2), max(y2)


def joint_segmentation(parts: Sequence[Shape]) -> Any:
    """The union of an object's parts as COCO's `segmentation`. Upright boxes say nothing about its pixels."""
    polygons = [part.outline for part in parts if part.kind in ("polygon", "rotated box")]
    masks = [part.rle for part in parts if part.rle is not None]
    if not masks:
        return polygons
    if len(masks) == 1 and not polygons:
        return masks[0]
    height, width = masks[0]["size"]
    union = np.zeros((height, width), bool)
    for segmentation in [*masks, polygons] if polygons else masks:
        union |= draw_segmentations([segmentation], (height, width), "a group of shapes")[0].astype(bool)
    joined = mask(union, 0, 0, (width, height))
    return joined and joined.rle


def _bounds(points: Sequence[Point]) -> Corners:
    xs, ys = zip(*points, strict=True)
    if not all(abs(value) <= MAX_COORDINATE for value in xs + ys):
        raise InputError(f"a coordinate is missing, or is not a number within ±{MAX_COORDINATE:,}")
    return min(xs), min(ys), max(xs), max(ys)


def _turn(points: list[Point], degrees: float, pivot: Point) -> list[Point]:
    if not math.isfinite(degrees):
        raise InputError(f"the rotation cannot be {degrees}")
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    px, py = pivot
    return [(px + (x - px) * cos - (y - py) * sin, py + (x - px) * sin + (y - py) * cos) for x, y in points]
