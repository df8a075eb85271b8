"""LabelMe's JSON, one file for each image. AnyLabeling and X-AnyLabeling write it too."""

import base64
import io
import math
import re
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from aircraft_torch.detection.formats.readers import drawn_shapes
from aircraft_torch.detection.formats.readers.coco_fields import single_values
from aircraft_torch.detection.formats.readers.documents import parse_json
from aircraft_torch.detection.formats.readers.drawings import Drawings, errors_at
from aircraft_torch.detection.formats.records import Conventions, ReadRequest, Records, known_size
from aircraft_torch.errors import InputError
from aircraft_torch.utils.images import image_errors
from aircraft_torch.utils.names import IMAGE_SUFFIXES, file_stem

_LABELME = Conventions("labelme", file_per_image=True, omits_empty_images=True, digits_are="name")
_NO_AREA = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = ("__ignore__", "_background_")


class _Shape(msgspec.Struct):
    points: list[tuple[float, float]]
    label: str | int | None = None
    shape_type: str | None = None  # old versions have only polygons
    group_id: int | str | None = None
    mask: str | None = None  # a PNG in base64, of the box that `points` span
    score: float | None = None
    difficult: bool | None = None
    flags: Any = None
    attributes: Any = None


class _File(msgspec.Struct, rename="camel"):
    """The image itself, `imageData`, is skipped without being decoded."""

    shapes: list[_Shape]
    image_path: str | None = None
    image_width: float | None = None
    image_height: float | None = None
    flags: Any = None


def read(request: ReadRequest) -> Records:
    """Shapes with the same label and `group_id` are one object, as in LabelMe's own conversion to COCO."""
    drawings = Drawings()
    for file, stem in zip(request.files, request.files.stems(), strict=True):
        content: _File = parse_json(file, _File, "LabelMe's format")
        size = known_size(content.image_width, content.image_height)
        name = _image_name(request.path, file, stem, content.image_path)
        image = drawings.add_image(name, size, str(file), single_values(content.flags))
        for number, entry in enumerate(content.shapes, 1):
            where = f"{file}, shape {number}"
            if entry.label in _RESERVED_LABELS:
                drawings.left_out["shapes_labelled_ignore_or_background"] += 1
                continue
            with errors_at(where):
                shape = _shape(entry, size)
            label = "" if entry.label is None else str(entry.label)
            group = None if entry.group_id == "" else entry.group_id
            fields = single_values(entry.flags) | single_values(entry.attributes) if request.needs_fields else None
            drawings.add_shape(image, label, shape, where, group, entry.score, bool(entry.difficult), fields)
    return drawings.records(request, _LABELME)


def _image_name(folder: Path, file: Path, stem: str, image_path: str | None) -> str:
    """`imagePath` goes stale when files are renamed, so a file's own name counts unless there is a sign against it."""
    own = PurePosixPath(stem)
    stated = PurePosixPath((image_path or "").replace("\\", "/"))
    if not stated.name:
        return str(own)
    stem = file_stem(stated.name)
    if stem != own.name:
        if any((file.parent / f"{own.name}{suffix}").is_file() for suffix in IMAGE_SUFFIXES):
            return str(own)
        has_ending = re.match(rf"{re.escape(stem)}[-_.][A-Za-z]", own.name)  # such as a_labels.json for a.jpg
        if file != folder and not has_ending and not _is_file(file.parent / stated):
            return str(own)
    return str(own.parent / stated.name)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a path from another machine may be too long here, or lead to a folder that is closed
        return False


def _shape(entry: _Shape, image_size: tuple[int, int] | None) -> drawn_shapes.Shape | None:
    kind = entry.shape_type or "polygon"
    points = entry.points
    if kind in _NO_AREA:
        return None
    if kind in ("polygon", "quadrilateral"):
        return drawn_shapes.polygon(points)
    if kind in ("oriented_rectangle", "rotation"):
        return drawn_shapes.rotated_box(points)
    if kind not in ("rectangle", "circle", "mask"):
        raise InputError(f"the shape_type {kind[:80]!r} is not known: draw it as a rectangle or a polygon")
    if len(points) < 2:  # a click without a drag
        return None
    if len(points) not in ((2,) if kind == "circle" else (2, 4)):
        raise InputError(f"a {kind} cannot have {len(points)} points")
    if kind == "circle":
        radius = math.dist(*points)
        return drawn_shapes.ellipse(points[0], (radius, radius))
    box = drawn_shapes.box(points)
    if kind == "rectangle":
        return box
    left, top = box.bounds[:2]
    return drawn_shapes.mask(_decode_mask(entry.mask or ""), int(left), int(top), image_size)


def _decode_mask(text: str) -> NDArray[np.bool_]:
    with image_errors("its mask"), Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
        return np.asarray(image if len(image.getbands()) == 1 else image.convert("L")) != 0
