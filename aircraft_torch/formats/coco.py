"""COCO JSON: instances, panoptic segments, and results (Ultralytics' included)."""

import codecs
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from aircraft_torch.errors import InputError, LimitError
from aircraft_torch.formats.files import MAX_FILE_BYTES, check_size
from aircraft_torch.formats.records import ImageInfo, Records, class_keys
from aircraft_torch.formats.segmentations import mask_box, mask_pixels
from aircraft_torch.formats.table import factorise

Id = int | float | str


class _Box(msgspec.Struct, array_like=True, forbid_unknown_fields=True, frozen=True, gc=False):
    x: float = math.nan
    y: float = math.nan
    w: float = math.nan
    h: float = math.nan


class _Result(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    score: float
    bbox: _Box = _Box()
    segmentation: msgspec.Raw = msgspec.Raw()
    file_name: str | None = None


class _Annotation(msgspec.Struct, gc=False):
    """An instance, a panoptic segment, or a panoptic image that holds segments."""

    image_id: Id | None = None
    category_id: Id | None = None
    id: Id | None = None
    bbox: _Box = _Box()
    segmentation: msgspec.Raw = msgspec.Raw()
    score: float | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    ignore: bool | float | None = None
    file_name: str | None = None
    segments_info: "list[_Annotation] | None" = None


class _Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str | None = None
    width: int | None = None
    height: int | None = None


class _Category(msgspec.Struct, gc=False):
    id: int
    name: str | int | None = None


class _Dataset(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


# Not strict: tools write numbers as strings and ids as floats.
_decode = msgspec.json.Decoder(_Dataset | list[_Result], strict=False).decode


def read_coco(path: Path) -> Records:
    """Read a dataset (an object) or results (a list)."""
    check_size(path, MAX_FILE_BYTES)
    try:
        content = _decode(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not in COCO's format: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid JSON in UTF-8, which has no NaN or Infinity: {error}") from None
    except RecursionError:
        raise LimitError(f"{path} is nested too deeply to be a COCO file") from None
    return _read_dataset(path, content) if isinstance(content, _Dataset) else _read_results(path, content)


def _plain_id(value: Id | None) -> int | str:
    """One form for 7, 7.0 and "7"."""
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 19 and value == str(int(value)):
        return int(value)
    return int(value) if isinstance(value, int | float) and value % 1 == 0 else str(value)


def _read_results(path: Path, results: list[_Result]) -> Records:
    ids, image = factorise(list(map(attrgetter("image_id"), results)))
    example = np.empty(len(ids), np.int64)
    example[image] = np.arange(len(image))
    images = [ImageInfo(results[row].file_name, _plain_id(id_)) for id_, row in zip(ids, example.tolist(), strict=True)]
    records = _read_rows(path, "results", "result", results, images, image)
    records.extra["score"] = np.fromiter(map(attrgetter("score"), results), np.float64, len(results))
    return records


def _read_dataset(path: Path, dataset: _Dataset) -> Records:
    images = [
        ImageInfo(
            image.file_name, _plain_id(image.id), (image.width, image.height) if image.width and image.height else None
        )
        for image in dataset.images
    ]
    images.sort(key=lambda image: (isinstance(image.id, str), image.id))  # equal scores go by image id
    position = {image.id: index for index, image in enumerate(images)}
    categories = {
        category.id: str(category.id if category.name is None else category.name) for category in dataset.categories
    }
    for what, distinct, listed in (("image", position, images), ("category", categories, dataset.categories)):
        if len(distinct) < len(listed):
            raise InputError(f"{path} lists the same {what} id twice")

    ids, owner = factorise(list(map(attrgetter("image_id"), dataset.annotations)))
    for code, id_ in enumerate(ids):
        if _plain_id(id_) not in position:
            raise InputError(
                f"{path}, annotation {np.argmax(owner == code) + 1}: image_id {id_!r} is not among the images"
            )
    image = np.array([position[_plain_id(id_)] for id_ in ids], np.int64)[owner]

    rows, panoptic = dataset.annotations, any(row.segments_info is not None for row in dataset.annotations)
    if panoptic:
        for index, row in zip(image.tolist(), rows, strict=True):
            images[index].map_name = row.file_name
        image = image.repeat([len(row.segments_info or ()) for row in rows])
        rows = [segment for row in rows for segment in row.segments_info or ()]

    records = _read_rows(path, *(("panoptic", "segment") if panoptic else ("coco", "annotation")), rows, images, image)
    records.categories = dict(sorted(categories.items())) or None
    records.extra["area"] = np.array([row.area for row in rows], np.float64)
    records.extra["crowd"] = np.array([bool(row.iscrowd or row.ignore) for row in rows], bool)
    if all(isinstance(row.id, int | float) and abs(row.id) < 2**53 for row in rows):
        records.extra["id"] = np.array([row.id for row in rows], np.float64)
    if all(row.score is not None for row in rows):
        records.extra["score"] = np.array([row.score for row in rows], np.float64)
    return records


def _read_rows(
    path: Path,
    kind: str,
    noun: str,
    rows: Sequence[_Result | _Annotation],
    images: list[ImageInfo],
    image: NDArray[np.int64],
) -> Records:
    def where(row: int) -> str:
        return f"{path}, {noun} {row + 1}"

    def measured(measure: Callable[..., Any], row: int) -> Any:
        try:
            return measure(rows[row].segmentation, images[image[row]].size)
        except (InputError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise (LimitError if isinstance(error, LimitError) else InputError)(f"{where(row)}: {error}") from None

    def count_masks(wanted: NDArray[np.bool_]) -> NDArray[np.float64]:
        pixels = np.full(len(rows), np.nan)
        given = np.fromiter(map(len, map(attrgetter("segmentation"), rows)), np.int64, len(rows)) > len("[]")
        for row in np.flatnonzero(wanted & given).tolist():
            pixels[row] = measured(mask_pixels, row)
        return pixels

    categories, label = factorise(list(map(attrgetter("category_id"), rows)))
    if None in categories:
        raise InputError(f"{where(int(np.argmax(label == categories.index(None))))}: category_id is missing")
    boxes = _box_array(list(map(attrgetter("bbox"), rows)))
    for row in np.flatnonzero(np.isnan(boxes[:, 3])).tolist():
        boxes[row] = measured(mask_box, row)
    classes = class_keys([str(category) for category in categories])
    return Records(path, kind, images, image, classes, label, boxes, "xywh", where, count_masks=count_masks)


def _box_array(boxes: list[_Box]) -> NDArray[np.float64]:
    """`[N, 4]`. MessagePack gives every box the same 37 bytes, which NumPy reads far faster than Python objects."""
    packed = np.dtype([("array", "u1"), ("sides", [("float", "u1"), ("value", ">f8")], 4)])
    data = msgspec.msgpack.encode(boxes)
    return np.frombuffer(data, packed, offset=len(data) - len(boxes) * packed.itemsize)["sides"]["value"].astype(
        np.float64
    )
