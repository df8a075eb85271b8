"""Collect the images and shapes of a labelling tool's export, and turn them into `Records`."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from aircraft_torch.detection.formats.readers.drawn_shapes import Shape, joint_bounds, joint_segmentation
from aircraft_torch.detection.formats.records import Conventions, Fields, ImageInfo, ReadRequest, Records, class_keys
from aircraft_torch.errors import InputError
from aircraft_torch.utils.columns import factorise


@dataclass
class _Object:
    image: int
    label: str
    where: str
    score: float | None
    is_difficult: bool
    parts: list[Shape]
    fields: Mapping[str, Any]


@contextmanager
def errors_at(where: str) -> Iterator[None]:
    """Put a place in front of the errors that are raised inside this block."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{where}: {error}") from None


class Drawings:
    """The objects of some images.

    Attributes:
        left_out: how many shapes of each kind are not objects.
    """

    def __init__(self) -> None:
        self.images: list[ImageInfo] = []
        self.left_out: Counter[str] = Counter()
        self._place_of_image: dict[str, str] = {}
        self._image_fields: list[Mapping[str, Any]] = []
        self._objects: list[_Object] = []
        self._groups: dict[Hashable, _Object] = {}

    def add_image(
        self, name: str, size: tuple[int, int] | None, where: str, fields: Mapping[str, Any] | None = None
    ) -> int:
        """Returns the image's position."""
        if name in self._place_of_image:
            raise InputError(f"{self._place_of_image[name]} and {where} both describe the image {name!r}")
        self._place_of_image[name] = where
        self.images.append(ImageInfo(name, size=size))
        self._image_fields.append(fields or {})
        return len(self.images) - 1

    def add_shape(
        self,
        image: int,
        label: str,
        shape: Shape | None,
        where: str,
        group: Hashable = None,
        score: float | None = None,
        is_difficult: bool = False,
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        """Shapes with the same image, label and group are parts of one object. None stands for a point or a line."""
        if shape is None:
            self.left_out["shapes_without_an_area"] += 1
            return
        label = label.strip()
        if not label:
            raise InputError(f"{where}: it has no label")
        key = (image, label, group)
        if key in self._groups:
            self._groups[key].parts.append(shape)
            return
        self._objects.append(_Object(image, label, where, score, is_difficult, [shape], fields or {}))
        if group is not None:
            self._groups[key] = self._objects[-1]

    def records(self, request: ReadRequest, conventions: Conventions, listed_labels: Sequence[str] = ()) -> Records:
        """If the objects are all boxes and some are rotated, all count as rotated boxes."""
        objects = self._objects
        kinds = {row.parts[0].kind if len(row.parts) == 1 else "group" for row in objects}
        is_rotated = kinds - {"box"} == {"rotated box"}
        boxes = [row.parts[0].outline if is_rotated else joint_bounds(row.parts) for row in objects]
        names, label = factorise([row.label for row in objects])
        records = Records(
            request.path,
            conventions,
            self.images,
            np.array([row.image for row in objects], np.int64),
            names if listed_labels else class_keys(names),
            label,
            np.array(boxes, np.float64).reshape(-1, 8 if is_rotated else 4),
            "xyxyxyxy" if is_rotated else "xyxy",
            [row.where for row in objects].__getitem__,
            left_out=dict(self.left_out),
        )
        if request.needs_fields:
            records.fields = Fields(self._image_fields, [row.fields for row in objects])
        if listed_labels:
            records.class_list = dict(enumerate(dict.fromkeys([*listed_labels, *names])))
        if not is_rotated and kinds - {"box"}:
            records.segmentations = [msgspec.Raw(msgspec.json.encode(joint_segmentation(row.parts))) for row in objects]
        if request.side == "truth":
            records.columns["difficult"] = np.array([row.is_difficult for row in objects], bool)
            return records
        unscored = [row for row in objects if row.score is None]
        if 0 < len(unscored) < len(objects):
            raise InputError(f"{unscored[0].where}: it has no score, though other predictions have one")
        if not unscored:
            records.columns["score"] = np.array([row.score for row in objects], np.float64)
        return records
