"""The keys of COCO JSON that are read, with those that LVIS and Ultralytics add. All others are skipped."""

import math
from typing import Any

import msgspec

Id = int | float | str
_RotatedBox = tuple[float, float, float, float, float]  # cx, cy, w, h, radians clockwise
_Quadrilateral = tuple[float, float, float, float, float, float, float, float]


class Box(msgspec.Struct, array_like=True, forbid_unknown_fields=True, frozen=True, gc=False):
    """A `bbox`. Numbers that are left out are NaN."""

    x: float = math.nan
    y: float = math.nan
    w: float = math.nan
    h: float = math.nan


class Result(msgspec.Struct, gc=False):
    """Any result."""

    image_id: Id
    category_id: Id
    score: float
    bbox: Box = Box()
    segmentation: msgspec.Raw = msgspec.Raw()
    file_name: str | None = None
    rbox: _RotatedBox | None = None
    poly: _Quadrilateral | None = None


class Annotation(msgspec.Struct, gc=False):
    """An instance, a panoptic segment, or a panoptic image that holds segments."""

    image_id: Id | None = None
    category_id: Id | None = None
    id: Id | None = None
    bbox: Box = Box()
    segmentation: msgspec.Raw = msgspec.Raw()
    score: float | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    file_name: str | None = None
    segments_info: "list[Annotation] | None" = None


class Image(msgspec.Struct, gc=False):
    """An entry of `images`."""

    id: Id
    file_name: str | None = None
    width: int | None = None
    height: int | None = None
    coco_url: Any = None
    neg_category_ids: list[int] | None = None
    not_exhaustive_category_ids: list[int] | None = None


class Category(msgspec.Struct, gc=False):
    """An entry of `categories`."""

    id: int
    name: str | int | None = None
    supercategory: Any = None
    frequency: Any = None


class Dataset(msgspec.Struct):
    """A file of ground truth."""

    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category] = []


# Not strict: tools write numbers as strings and ids as floats.
decode = msgspec.json.Decoder(Dataset | list[Result], strict=False).decode
decode_results = msgspec.json.Decoder(list[Result], strict=False).decode
