"""CVAT's own XML: "CVAT for images", which lists images, and "CVAT for video", which lists tracks."""

import re
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.readers import drawn_shapes
from aircraft_torch.detection.formats.readers.documents import parse_xml, to_number
from aircraft_torch.detection.formats.readers.drawings import Drawings, errors_at
from aircraft_torch.detection.formats.records import Conventions, ReadRequest, Records, known_size
from aircraft_torch.errors import InputError, LimitError
from aircraft_torch.utils.folders import name_in
from aircraft_torch.utils.images import MAX_MAP_PIXELS
from aircraft_torch.utils.text_table import is_number

MAX_XML_BYTES = 1 << 30
MAX_FRAMES = 1_000_000

_CVAT = Conventions("cvat", digits_are="name")
_NO_AREA = ("points", "polyline", "skeleton")
_EXPORT_IMAGES = 'export it as "CVAT for images"'


def read(request: ReadRequest) -> Records:
    """A folder may hold the exports of several tasks."""
    drawings = Drawings()
    labels: list[str] = []
    for file in request.files:
        root = parse_xml(file, MAX_XML_BYTES)
        if root.tag != "annotations" or not {"meta", "image", "track"} & {child.tag for child in root}:
            raise InputError(f"{file} is not a CVAT export, whose <annotations> hold <image> or <track> elements")
        # A label with a parent is a keypoint of a skeleton.
        entries = [entry for entry in root.iterfind("meta//labels/label") if not entry.findtext("parent")]
        labels += [name for entry in entries if (name := entry.findtext("name", "").strip())]
        if root.find("image") is not None:
            _read_images(drawings, root, file)
        else:
            # Frames have the same names in all videos, so the folder of each export tells them apart.
            folder = name_in(request.path, file).removesuffix(file.name)
            _read_tracks(drawings, root, file, folder)
    return drawings.records(request, _CVAT, labels)


def _read_images(drawings: Drawings, root: Element, file: Path) -> None:
    if root.find("track") is not None:
        raise InputError(f"{file} holds both images and tracks: {_EXPORT_IMAGES}")
    elements = root.findall("image")
    has_subsets = len({element.get("subset") for element in elements}) > 1  # a project's, which are its folders too
    for number, element in enumerate(elements, 1):
        where = f"{file}, image {number}"
        name = element.get("name")
        if not name:
            raise InputError(f"{where}: it has no name")
        if has_subsets:
            name = f"{element.get('subset', 'default')}/{name}"
        size = known_size(*(to_number(element.get(side) or "0", side, where) for side in ("width", "height")))
        tags = ", ".join(sorted(tag.get("label", "") for tag in element.findall("tag")))
        image = drawings.add_image(name, size, where, {"tag": tags, "subset": element.get("subset")})
        for position, shape in enumerate(element, 1):
            if shape.tag != "tag":  # a label for the whole image
                _add_shape(drawings, image, shape, shape, f"{file}, image {name}, shape {position}")


def _read_tracks(drawings: Drawings, root: Element, file: Path, folder: str) -> None:
    if len(root.findall("meta/project/tasks/task")) > 1:
        raise InputError(f"{file} holds the tracks of several videos: {_EXPORT_IMAGES}")
    sides = [root.findtext(f"meta//original_size/{side}") or "0" for side in ("width", "height")]
    size = known_size(*(to_number(side, "<original_size>", str(file)) for side in sides))
    frames = _frames_of_task(root, file)
    tracks = root.findall("track")
    shapes_of_tracks = [_shapes_by_frame(track, file) for track in tracks]
    if root.find("track/*[@keyframe='0']") is None:
        _check_no_gaps(shapes_of_tracks, frames.step, file)

    labelled = {frame for shapes in shapes_of_tracks for frame, shape in shapes if not _is_outside(shape)}
    images = {
        frame: drawings.add_image(f"{folder}frame_{frame:06d}", size, str(file))
        for frame in sorted(labelled.union(frames))
    }
    for track, shapes in zip(tracks, shapes_of_tracks, strict=True):
        for frame, shape in shapes:
            if not _is_outside(shape):
                _add_shape(drawings, images[frame], shape, track, f"{file}, track {track.get('id')}, frame {frame}")


def _frames_of_task(root: Element, file: Path) -> range:
    """The frames that were shown for labelling, with or without objects."""
    stop = root.findtext("meta//stop_frame")
    if not stop:
        return range(0)
    step = re.search(r"step\s*=\s*([1-9][0-9]{0,8})", root.findtext("meta//frame_filter", ""))
    start = _whole(root.findtext("meta//start_frame") or "0", "<start_frame>", str(file))
    frames = range(start, _whole(stop, "<stop_frame>", str(file)) + 1, int(step[1]) if step else 1)
    if len(frames) > MAX_FRAMES:
        raise LimitError(f"{file} describes {len(frames):,} frames, past the limit of {MAX_FRAMES:,}")
    return frames


def _shapes_by_frame(track: Element, file: Path) -> list[tuple[int, Element]]:
    where = f"{file}, track {track.get('id')}"
    return [(_whole(shape.get("frame", ""), "frame", where), shape) for shape in track if shape.tag != "attribute"]


def _check_no_gaps(shapes_of_tracks: list[list[tuple[int, Element]]], step: int, file: Path) -> None:
    """CVAT writes the shapes between key frames too. Without them, most objects would be missing."""
    for shapes in shapes_of_tracks:
        for (frame, shape), (next_frame, _) in pairwise(shapes):
            if next_frame - frame > step and not _is_outside(shape) and shape.tag not in _NO_AREA:
                raise InputError(
                    f"{file} holds only key frames, and a track has no shapes between frames {frame} and "
                    f"{next_frame}: import it into CVAT and {_EXPORT_IMAGES}"
                )


def _is_outside(shape: Element) -> bool:
    return shape.get("outside") == "1"


def _add_shape(drawings: Drawings, image: int, element: Element, owner: Element, where: str) -> None:
    """`owner` has the label and the group. It is the shape's track, or the shape itself."""
    if element.tag == "cuboid":
        drawings.left_out["cuboids"] += 1
        return
    with errors_at(where):
        shape = _shape(element, drawings.images[image].size)
    fields = {entry.get("name", ""): entry.text or "" for entry in element.iterfind("attribute")}
    attributes = {name.lower(): value for name, value in fields.items()}
    fields.setdefault("occluded", element.get("occluded", ""))
    stated_score = attributes.get("score") or attributes.get("confidence") or element.get("score") or ""
    score = float(stated_score) if is_number(stated_score) else None
    is_difficult = attributes.get("difficult", "").strip().lower() in ("true", "1")
    group = owner.get("group_id", "0")
    drawings.add_shape(
        image, owner.get("label", ""), shape, where, None if group == "0" else group, score, is_difficult, fields
    )


def _shape(element: Element, image_size: tuple[int, int] | None) -> drawn_shapes.Shape | None:
    def number(name: str, default: str = "") -> float:
        return to_number(element.get(name, default), name, f"<{element.tag}>")

    if element.tag in _NO_AREA:
        return None
    if element.tag == "box":
        x1, y1, x2, y2 = map(number, ("xtl", "ytl", "xbr", "ybr"))
        return drawn_shapes.turned_box((x1, y1, x2, y2), number("rotation", "0"), ((x1 + x2) / 2, (y1 + y2) / 2))
    if element.tag == "ellipse":
        return drawn_shapes.ellipse((number("cx"), number("cy")), (number("rx"), number("ry")), number("rotation", "0"))
    if element.tag == "polygon":
        pairs = [pair.partition(",") for pair in element.get("points", "").strip("; ").split(";")]
        return drawn_shapes.polygon([(to_number(x, "x", "points"), to_number(y, "y", "points")) for x, _, y in pairs])
    if element.tag == "mask":
        left, top = (_whole(element.get(side, ""), side, "<mask>") for side in ("left", "top"))
        return drawn_shapes.mask(_decode_mask(element), left, top, image_size)
    raise InputError(f"<{element.tag[:80]}> is not a known shape")


def _decode_mask(element: Element) -> NDArray[np.bool_]:
    """`rle` counts background and covered pixels in turn, along the rows of the mask's own box."""
    width, height = (_whole(element.get(side, ""), side, "<mask>") for side in ("width", "height"))
    if width * height > MAX_MAP_PIXELS:
        raise LimitError(f"a mask of {width}×{height} is past the limit of {MAX_MAP_PIXELS:,} pixels")
    counts = [_whole(count, "rle", "<mask>") for count in element.get("rle", "").split(",")]
    if min(width, height, *counts) < 0 or sum(counts) != width * height:
        raise InputError("the mask's run lengths do not add up to its width times its height")
    return (np.arange(len(counts)) % 2 == 1).repeat(counts).reshape(height, width)


def _whole(text: str, name: str, where: str) -> int:
    number = to_number(text, name, where)
    if not number.is_integer() or abs(number) >= 2**31:
        raise InputError(f"{where}: {name} must be a whole number of 32 bits, not {text.strip()[:80]!r}")
    return int(number)
