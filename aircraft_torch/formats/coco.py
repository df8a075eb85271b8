"""COCO JSON: instances, panoptic segments, and results (Ultralytics' included)."""

import codecs
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from aircraft_torch.errors import InputError, LimitError
from aircraft_torch.formats.files import MAX_FILE_BYTES, check_size
from aircraft_torch.formats.records import ImageInfo, Records, class_keys
from aircraft_torch.formats.segmentations import mask_box, mask_pixels
from aircraft_torch.formats.table import factorise, numbering

Id = int | float | str

_PIECE = 1 << 17  # bytes
_SEAM = re.compile(rb"\}\s*,\s*\{")
_PACKED_BOX = np.dtype([("array", "u1"), ("sides", [("float", "u1"), ("value", ">f8")], 4)])
_ROW_NAMES = {"results": "result", "coco": "annotation", "panoptic": "segment"}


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
        with path.open("rb") as file, suppress(msgspec.DecodeError):  # the whole file gives a fault its true place
            start = file.read(_PIECE).removeprefix(codecs.BOM_UTF8)
            if start.lstrip().startswith(b"["):
                return _read_results(path, _pieces(start, file))
        content = _decode(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not in COCO's format: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid JSON in UTF-8, which has no NaN or Infinity: {error}") from None
    except RecursionError:
        raise LimitError(f"{path} is nested too deeply to be a COCO file") from None
    return _read_dataset(path, content) if isinstance(content, _Dataset) else _read_results(path, [content])


def _pieces(pending: bytes, file: BinaryIO) -> Iterator[list[_Result]]:
    """Decode a list a few results at a time, so that their Python objects stay in the processor's cache.

    A piece that is cut inside a result is not valid JSON, and then waits for more of the file.
    """
    while block := file.read(max(_PIECE, len(pending))):
        if seam := _SEAM.search(block):
            try:
                yield _decode(b"".join([pending, block[: seam.start() + 1], b"]"]))
                pending, block = b"[", block[seam.end() - 1 :]
            except msgspec.DecodeError:
                pass
        pending += block
    yield _decode(pending)


def _plain_id(value: Id | None) -> int | str:
    """One form for 7, 7.0 and "7"."""
    if isinstance(value, int):
        return value
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 19 and value == str(int(value)):
        return int(value)
    return int(value) if isinstance(value, float) and value % 1 == 0 else str(value)


def _packed(code: str, values: list[Any]) -> bytes:
    """Numbers as the bytes of an array, in a quarter of the time that NumPy takes."""
    return struct.pack(f"{len(values)}{code}", *values)


def _read_results(path: Path, pieces: Iterable[list[_Result]]) -> Records:
    columns, codes, image, scores = _Columns(), numbering(), bytearray(), bytearray()
    images: list[ImageInfo] = []
    for rows in pieces:
        owners = [codes[row.image_id] for row in rows]
        first = 0
        for code in range(len(images), len(codes)):
            first = owners.index(code, first)
            images.append(ImageInfo(rows[first].file_name, _plain_id(rows[first].image_id)))
        image += _packed("q", owners)
        scores += _packed("d", [row.score for row in rows])
        columns.add(rows)
    records = columns.records(path, "results", images, np.frombuffer(image, np.int64))
    records.extra["score"] = np.frombuffer(scores)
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

    ids, owner = factorise([row.image_id for row in dataset.annotations])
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

    columns = _Columns()
    columns.add(rows)
    records = columns.records(path, "panoptic" if panoptic else "coco", images, image)
    records.categories = dict(sorted(categories.items())) or None
    records.extra["area"] = np.array([row.area for row in rows], np.float64)
    records.extra["crowd"] = np.array([bool(row.iscrowd or row.ignore) for row in rows], bool)
    with suppress(ValueError, OverflowError):  # only maps need ids to be numbers
        records.extra["id"] = np.array([row.id for row in rows], np.float64)
    if all(row.score is not None for row in rows):
        records.extra["score"] = np.array([row.score for row in rows], np.float64)
    return records


class _Columns:
    """Collects the classes, boxes and segmentations that results and annotations both have."""

    def __init__(self) -> None:
        self._categories, self._label = numbering(), bytearray()
        self._boxes: list[NDArray[Any]] = []
        self._segmentations: list[msgspec.Raw] = []

    def add(self, rows: Sequence[_Result | _Annotation]) -> None:
        categories = self._categories
        self._label += _packed("q", [categories[row.category_id] for row in rows])
        self._segmentations += [row.segmentation for row in rows]
        # MessagePack gives every box the same 37 bytes, which NumPy reads far faster than Python objects.
        data = msgspec.msgpack.encode([row.bbox for row in rows])
        packed = np.frombuffer(data, _PACKED_BOX, offset=len(data) - len(rows) * _PACKED_BOX.itemsize)
        self._boxes.append(packed["sides"]["value"].astype(np.float64))

    def records(self, path: Path, kind: str, images: list[ImageInfo], image: NDArray[np.int64]) -> Records:
        segmentations, label, boxes = (
            self._segmentations,
            np.frombuffer(self._label, np.int64),
            np.concatenate(self._boxes),
        )

        def where(row: int) -> str:
            return f"{path}, {_ROW_NAMES[kind]} {row + 1}"

        def measured(measure: Callable[..., Any], row: int) -> Any:
            try:
                return measure(segmentations[row], images[image[row]].size)
            except (InputError, msgspec.DecodeError, UnicodeDecodeError) as error:
                raise (LimitError if isinstance(error, LimitError) else InputError)(f"{where(row)}: {error}") from None

        def count_masks(wanted: NDArray[np.bool_]) -> NDArray[np.float64]:
            pixels = np.full(len(label), np.nan)
            given = np.fromiter(map(len, segmentations), np.int64, len(label)) > len("[]")
            for row in np.flatnonzero(wanted & given).tolist():
                pixels[row] = measured(mask_pixels, row)
            return pixels

        if None in self._categories:
            raise InputError(f"{where(int(np.argmax(label == self._categories[None])))}: category_id is missing")
        for row in np.flatnonzero(np.isnan(boxes[:, 3])).tolist():
            boxes[row] = measured(mask_box, row)
        classes = class_keys([str(category) for category in self._categories])
        return Records(path, kind, images, image, classes, label, boxes, "xywh", where, count_masks=count_masks)
