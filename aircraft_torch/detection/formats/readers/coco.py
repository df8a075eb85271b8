"""COCO JSON: instances, panoptic segments, and results (Ultralytics' included)."""

import codecs
import math
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.masks.segmentations import mask_boxes
from aircraft_torch.detection.formats.readers import coco_schema as schema
from aircraft_torch.detection.formats.readers.coco_fields import Entries, fields_of_entry
from aircraft_torch.detection.formats.readers.coco_table import ResultTable, read_result_table
from aircraft_torch.detection.formats.readers.documents import json_errors
from aircraft_torch.detection.formats.readers.fast_json import decode_in_pieces, float_rows, open_json
from aircraft_torch.detection.formats.readers.json_lines import holds_lines, lines_as_coco
from aircraft_torch.detection.formats.readers.other_tools import refuse_other_tool
from aircraft_torch.detection.formats.records import Conventions, Fields, ImageInfo, ReadRequest, Records, class_keys
from aircraft_torch.errors import InputError
from aircraft_torch.utils.columns import factorise
from aircraft_torch.utils.files import MAX_FILE_BYTES, check_size, is_gzip, read_bytes

_INSTANCES = Conventions("coco", counts_classes_from_zero=False)
_PANOPTIC = _INSTANCES._replace(name="coco panoptic", map_values="id")
_RESULTS = _INSTANCES._replace(name="coco results", is_results=True)
_ROW_NAMES = {_INSTANCES: "annotation", _PANOPTIC: "segment", _RESULTS: "result"}
_START_BYTES = 1 << 16  # of a file, in which the keys of its first results are looked for
_FREQUENCIES = {"r": "rare", "c": "common", "f": "frequent"}  # LVIS


def read(request: ReadRequest) -> Records:
    """Read a dataset (an object) or results (a list)."""
    if request.content is not None:
        return _read_json(request)
    path = request.path
    check_size(path, MAX_FILE_BYTES)
    try:
        if holds_lines(path):
            return _read_json(request._replace(content=lines_as_coco(request)))
        return _read_json(request._replace(content=read_bytes(path) if is_gzip(path) else None))
    except InputError:
        refuse_other_tool(path)
        raise


def _read_json(request: ReadRequest) -> Records:
    path = request.path
    content = request.content
    with json_errors(path, "COCO's format"):
        # The quick ways come first. Only the last one names the exact place of an error.
        if table := read_result_table(path, content):
            return _records_of_table(path, table)
        if mask_records := _read_mask_results(path, content, needs_masks=request.needs_masks):
            return mask_records
        with suppress(msgspec.DecodeError):
            return _read_results(path, decode_in_pieces(path, content, schema.decode_results))
        content = (path.read_bytes() if content is None else content).removeprefix(codecs.BOM_UTF8)
        decoded = schema.decode(content)
    if not isinstance(decoded, schema.Dataset):
        return _read_results(path, [decoded])
    records = _read_dataset(path, decoded)
    if request.side == "prediction":
        del records.columns["area"]  # tools fill it with the area of the box
    if request.needs_fields:
        with json_errors(path, "COCO's format"):
            records.fields = _read_fields(msgspec.json.decode(content, type=Entries), decoded, records)
    return records


def _read_fields(entries: Entries, dataset: schema.Dataset, records: Records) -> Fields:
    by_id = {_plain_id(image.id): entry for image, entry in zip(dataset.images, entries.images, strict=True)}
    objects = entries.segments() if records.conventions is _PANOPTIC else entries.annotations
    categories = zip(dataset.categories, entries.categories, strict=True)
    return Fields(
        [fields_of_entry(by_id[_plain_id(image.id)]) for image in records.images],
        [fields_of_entry(entry) for entry in objects],
        {category.id: fields_of_entry(entry) for category, entry in categories},
    )


def _plain_id(value: schema.Id | None) -> int | str:
    """One form for 7, 7.0 and "7"."""
    if isinstance(value, int):
        return value
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 19 and value == str(int(value)):
        return int(value)
    return int(value) if isinstance(value, float) and value % 1 == 0 else unicodedata.normalize("NFC", str(value))


def _place(path: Path, noun: str, row: int) -> str:
    return f"{path}, {noun} {row + 1}"


def _records_of_table(path: Path, table: ResultTable) -> Records:
    ids, image = table.values["image_id"]
    if "file_name" in table.values:
        names, name_code = table.values["file_name"]
        pairs, image = np.unique(image * len(names) + name_code, return_inverse=True)
        images = [ImageInfo(names[pair % len(names)], _plain_id(ids[pair // len(names)])) for pair in pairs.tolist()]
    else:
        images = [ImageInfo(id=_plain_id(id_)) for id_ in ids]
    categories, label = table.values["category_id"]
    classes = class_keys(list(map(str, categories)))
    where = partial(_place, path, "result")
    return Records(path, _RESULTS, images, image, classes, label, table.boxes, "xywh", where, {"score": table.score})


def _read_mask_results(path: Path, content: bytes | None = None, *, needs_masks: bool) -> Records | None:
    """A quicker way for results with run-length masks, if those will be decoded anyway, as they are without boxes."""
    with open_json(path, content) as file:
        start = file.read(_START_BYTES)
    if not start.lstrip().startswith(b"[") or b'"counts"' not in start or (b'"bbox"' in start and not needs_masks):
        return None
    from aircraft_torch.detection.formats.readers.coco_masks import read_mask_results  # it imports numba

    if (results := read_mask_results(path, content)) is None:
        return None
    rows = results.numbers
    values = {"image_id": _distinct(rows[:, 0]), "category_id": _distinct(rows[:, 1])}
    records = _records_of_table(path, ResultTable(values, rows[:, 2].copy(), rows[:, 3:]))
    records.segmentations = results.segmentations
    records.columns["mask_summary"] = results.summaries
    _fill_boxes_from_masks(records)
    return records


def _distinct(values: NDArray[np.float64]) -> tuple[list[Any], NDArray[np.int64]]:
    """`factorise` for an array. Ids are mostly small whole numbers, which need no sort."""
    whole = values.astype(np.int64)
    if not len(whole) or whole.max() >= 1 << 22 or (whole != values).any():
        distinct, codes = np.unique(values, return_inverse=True)
        return distinct.tolist(), codes
    present = np.bincount(whole) > 0
    return np.flatnonzero(present).tolist(), (present.cumsum() - 1)[whole]


def _read_results(path: Path, pieces: Iterable[list[schema.Result]]) -> Records:
    """Each piece is taken apart as it comes, so that the Python objects of all results never exist at once."""
    rows = _Rows()
    ids: list[schema.Id] = []
    names: list[str | None] = []
    rotated: list[NDArray[np.float64]] = []
    for piece in pieces:
        rows.extend(piece)
        ids += [result.image_id for result in piece]
        names += [result.file_name for result in piece]
        if [result for result in piece if result.poly or result.rbox]:
            rotated.append(_quadrilaterals(piece))
        else:
            rotated.append(np.broadcast_to(np.nan, (len(piece), 8)))
    if any(name is not None for name in set(names)):
        keys, image = factorise(list(zip(ids, names, strict=True)))
        images = [ImageInfo(name, _plain_id(id_)) for id_, name in keys]
    else:
        distinct_ids, image = factorise(ids)
        images = [ImageInfo(id=_plain_id(id_)) for id_ in distinct_ids]
    records = rows.records(path, _RESULTS, images, image)

    is_upright = np.isnan(np.concatenate([corners[:, 0] for corners in rotated]))
    if is_upright.all():
        _fill_boxes_from_masks(records)
        return records
    if is_upright.any():
        where = records.where(int(is_upright.argmax()))
        raise InputError(f"{where}: it has neither poly nor rbox, though other results are rotated boxes")
    return replace(records, boxes=np.concatenate(rotated), box_format="xyxyxyxy")


def _quadrilaterals(results: list[schema.Result]) -> NDArray[np.float64]:
    """`[N, 8]` corners of Ultralytics' rotated results, from `poly` or else from `rbox`. NaN without either."""
    corners = float_rows([result.poly or (math.nan,) * 8 for result in results], (0.0,) * 8)
    rows = [row for row, result in enumerate(results) if result.rbox and not result.poly]
    cx, cy, w, h, angle = float_rows([results[row].rbox for row in rows], (0.0,) * 5).T[:, :, None]
    along = w * [-0.5, 0.5, 0.5, -0.5]
    across = h * [-0.5, -0.5, 0.5, 0.5]
    with np.errstate(over="ignore", invalid="ignore"):  # corners that are not finite are reported with all others
        corners[rows, 0::2] = cx + along * np.cos(angle) - across * np.sin(angle)
        corners[rows, 1::2] = cy + along * np.sin(angle) + across * np.cos(angle)
    return corners


def _read_dataset(path: Path, dataset: schema.Dataset) -> Records:
    images, image = _read_images(path, dataset)
    rows = dataset.annotations
    is_panoptic = any(row.segments_info is not None for row in rows)
    if is_panoptic:
        for index, row in zip(image.tolist(), rows, strict=True):
            images[index].map_name = row.file_name
        image = image.repeat([len(row.segments_info or ()) for row in rows])
        rows = [segment for row in rows for segment in row.segments_info or ()]
    columns = _Rows()
    columns.extend(rows)
    records = columns.records(path, _PANOPTIC if is_panoptic else _INSTANCES, images, image)
    _fill_boxes_from_masks(records)
    records.columns["area"] = np.array([row.area for row in rows], np.float64)
    records.columns["crowd"] = np.array([bool(row.iscrowd or row.ignore) for row in rows], bool)
    with suppress(ValueError, OverflowError):  # only maps need ids to be numbers
        records.columns["id"] = np.array([row.id for row in rows], np.float64)

    names = {entry.id: str(entry.id if entry.name is None else entry.name) for entry in dataset.categories}
    if len(names) < len(dataset.categories):
        raise InputError(f"{path} lists the same category id twice")
    records.class_list = dict(sorted(names.items())) or None
    records.class_frequencies = {
        entry.id: _FREQUENCIES[entry.frequency] for entry in dataset.categories if str(entry.frequency) in _FREQUENCIES
    }
    parents = [entry.supercategory for entry in dataset.categories]
    for entry in dataset.categories:  # Roboflow lists the project as the parent of all classes
        if entry.supercategory == "none" and entry.name in parents and entry.id not in records.classes:
            records.placeholder = entry.id
    return records


def _image_info(entry: schema.Image) -> ImageInfo:
    name = entry.file_name
    if name is None and isinstance(entry.coco_url, str):  # LVIS v1 gives only the address
        name = entry.coco_url.rpartition("/")[2] or None
    return ImageInfo(
        name,
        _plain_id(entry.id),
        (entry.width, entry.height) if entry.width and entry.height else None,
        neg_category_ids=entry.neg_category_ids,
        not_exhaustive_category_ids=entry.not_exhaustive_category_ids,
    )


def _read_images(path: Path, dataset: schema.Dataset) -> tuple[list[ImageInfo], NDArray[np.int64]]:
    """The images in order of id, which breaks ties in score, and each annotation's position among them."""
    images = [_image_info(entry) for entry in dataset.images]
    images.sort(key=lambda image: (isinstance(image.id, str), image.id))
    position = {image.id: index for index, image in enumerate(images)}
    if len(position) < len(images):
        raise InputError(f"{path} lists the same image id twice")
    ids, codes = factorise([row.image_id for row in dataset.annotations])
    for code, id_ in enumerate(ids):
        if _plain_id(id_) not in position:
            where = _place(path, "annotation", int(np.argmax(codes == code)))
            raise InputError(f"{where}: image_id {id_!r} is not among the images")
    return images, np.array([position[_plain_id(id_)] for id_ in ids], np.int64)[codes]


class _Rows:
    """Collects the classes, boxes, scores and segmentations, which results and annotations both have."""

    def __init__(self) -> None:
        self.categories: list[schema.Id | None] = []
        self.boxes: list[NDArray[np.float64]] = []
        self.scores: list[NDArray[np.float64]] = []
        self.segmentations: list[msgspec.Raw] = []
        self.has_scores = True

    def extend(self, rows: Sequence[schema.Result | schema.Annotation]) -> None:
        self.categories += [row.category_id for row in rows]
        self.boxes.append(float_rows([row.bbox for row in rows], schema.Box(0.0, 0.0, 0.0, 0.0)))
        self.segmentations += [row.segmentation for row in rows]
        scores = [row.score for row in rows]
        self.scores.append(np.array(scores, np.float64))
        if np.isnan(self.scores[-1]).any() and None in scores:
            self.has_scores = False

    def records(
        self, path: Path, conventions: Conventions, images: list[ImageInfo], image: NDArray[np.int64]
    ) -> Records:
        where = partial(_place, path, _ROW_NAMES[conventions])
        categories, label = factorise(self.categories)
        if None in categories:
            raise InputError(f"{where(int(np.argmax(label == categories.index(None))))}: category_id is missing")
        classes = class_keys([str(category) for category in categories])
        records = Records(path, conventions, images, image, classes, label, np.concatenate(self.boxes), "xywh", where)
        records.segmentations = self.segmentations
        if self.has_scores:
            records.columns["score"] = np.concatenate(self.scores)
        return records


def _fill_boxes_from_masks(records: Records) -> None:
    records.columns["box_from_mask"] = np.isnan(records.boxes[:, 3])
    rows = np.flatnonzero(records.columns["box_from_mask"])
    if len(rows):
        records.boxes[rows] = mask_boxes(records, rows)
