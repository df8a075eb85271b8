"""Draw imaginary airliners from a small 3-d model, in any pose and livery."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Points = NDArray[np.float64]
_BODY, _WING, _FIN, _ENGINE = range(4)


@dataclass(frozen=True)
class Airframe:
    """A shape. Lengths are in fuselage diameters; x points to the nose, y along the wing, and z up."""

    length: float
    sweep: float  # how far the wing's tip trails its root
    high_wing: bool
    t_tail: bool
    wing_engines: int = 0  # on each side
    rear_engines: bool = False
    fin_engine: bool = False
    propellers: bool = False


class Piece(NamedTuple):
    """A polygon and the part that it belongs to, which decides its colour."""

    points: Points
    part: int


def _tube(stations: list[tuple[float, float]], y: float, z: float, part: int) -> Piece:
    """The outline, from the side, of a body with a radius at each x."""
    upper, lower = ([(x, y, z + side * radius) for x, radius in stations] for side in (1, -1))
    return Piece(np.array(upper + lower[::-1]), part)


def _pod(x: float, y: float, z: float) -> Piece:
    return _tube([(x + 0.75, 0.3), (x + 0.4, 0.4), (x - 0.4, 0.36), (x - 0.8, 0.15)], y, z, _ENGINE)


def _one_side(frame: Airframe, side: int) -> Iterator[Piece]:
    span = 5.2
    z = 0.5 if frame.high_wing else -0.3
    tail = -frame.length / 2
    root = 0.8 + frame.sweep / 4
    tip = root - frame.sweep
    yield Piece(np.array([(root, 0, z), (tip, side * span, z), (tip - 0.7, side * span, z), (root - 1.9, 0, z)]), _WING)
    x, height = (tail + 0.6, 2.6) if frame.t_tail else (tail + 1.4, 0.2)
    tailplane = [(x, 0, height), (x - 1, side * 2, height), (x - 1.6, side * 2, height), (x - 1.3, 0, height)]
    yield Piece(np.array(tailplane), _WING)
    for y in (2.0, 3.9)[: frame.wing_engines]:
        x = root - frame.sweep * y / span + 0.5
        yield _pod(x, side * y, z - 0.2)
        if frame.propellers:
            yield _tube([(x + 1.0, 0.85), (x + 0.84, 0.85)], side * y, z - 0.2, _ENGINE)
    if frame.rear_engines:
        yield _pod(tail + 2.3, side * 1.1, 0.3)


def _pieces(frame: Airframe) -> list[Piece]:
    """From the far side to the near one, which is the order in which to paint them."""
    nose = frame.length / 2
    tail = -nose
    body = _tube([(nose, 0.05), (nose - 0.4, 0.33), (nose - 1.2, 0.5), (tail + 2.4, 0.5), (tail, 0.12)], 0, 0, _BODY)
    fin = Piece(np.array([(tail + 2.2, 0, 0.3), (tail + 0.5, 0, 2.6), (tail - 0.4, 0, 2.6), (tail + 0.2, 0, 0)]), _FIN)
    middle = [fin, *([_pod(tail + 1.5, 0, 1.25)] if frame.fin_engine else []), body]
    return [*_one_side(frame, 1), *middle, *_one_side(frame, -1)]


def pose(frame: Airframe, length: float, rng: np.random.Generator) -> list[Piece]:
    """The airframe from a random angle, `length` pixels from end to end, with its top left corner at 0, 0."""
    yaw, elevation, pitch = np.radians(rng.uniform((-15, 22, -10), (15, 38, 10)))
    right = np.array([np.cos(yaw), np.sin(yaw), 0])
    up = np.array([-np.sin(yaw) * np.sin(elevation), np.cos(yaw) * np.sin(elevation), np.cos(elevation)])
    view = np.stack([right, -up], axis=1) @ np.array([[np.cos(pitch), np.sin(pitch)], [-np.sin(pitch), np.cos(pitch)]])
    view[:, 0] *= rng.choice([-1, 1])
    flat = [Piece(piece.points @ view, piece.part) for piece in _pieces(frame)]
    points = np.concatenate([piece.points for piece in flat])
    scale = length / np.ptp(points[:, 0])
    return [Piece((piece.points - points.min(0)) * scale, piece.part) for piece in flat]


def extent(pieces: list[Piece]) -> Points:
    """The width and height of a posed airframe."""
    return np.concatenate([piece.points for piece in pieces]).max(0)


def sky(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    """A random tint with soft clouds."""
    clouds = rng.normal(0, 14, (height // 32 + 2, width // 32 + 2, 1)) + rng.uniform((105, 125, 140), (170, 185, 215))
    return Image.fromarray(clouds.clip(0, 255).astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)


def paint(image: Image.Image, pieces: list[Piece], corner: Points, rng: np.random.Generator) -> Image.Image:
    """Paint an airframe in a random livery, which says nothing of its shape. Returns the mask of its pixels."""
    mask = Image.new("1", image.size)
    light = rng.integers(200, 256, (4, 3))
    dark = rng.integers(0, 90, (4, 3))
    body_is_light = rng.random() < 0.5
    livery = [*light[:_ENGINE], dark[_ENGINE]] if body_is_light else [*dark[:_ENGINE], light[_ENGINE]]
    for points, part in pieces:
        outline = (points + corner).ravel().tolist()
        ImageDraw.Draw(image).polygon(outline, tuple(livery[part].tolist()))
        ImageDraw.Draw(mask).polygon(outline, 1)
    return mask
