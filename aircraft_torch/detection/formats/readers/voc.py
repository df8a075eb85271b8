"""Pascal VOC's XML, one file for each image."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.readers.documents import parse_xml, to_number
from aircraft_torch.detection.formats.readers.other_tools import refuse_other_tool
from aircraft_torch.detection.formats.readers.xml_layouts import LayoutCache
from aircraft_torch.detection.formats.records import (
    Conventions,
    Fields,
    ImageInfo,
    ReadRequest,
    Records,
    class_keys,
    known_size,
)
from aircraft_torch.errors import InputError
from aircraft_torch.utils.columns import CodedCells
from aircraft_torch.utils.files import MAX_SMALL_FILE_BYTES
from aircraft_torch.utils.folders import FileList

_VOC = Conventions("voc", file_per_image=True, mixes_splits=True, digits_are="name")
_YES = ("1", "true", "yes")
_NO = ("0", "false", "no", "", "unspecified")
_SIZE = ("width", "height")
_SIDES = ("xmin", "ymin", "xmax", "ymax")
_OBJECT_TEXTS = 2 + len(_SIDES)  # with the name and the flag
_BATCH_FILES = 256


class _Batch(NamedTuple):
    """The N objects of some files."""

    sizes: list[tuple[int, int] | None]  # for each file
    counts: list[int]  # for each file
    names: CodedCells
    is_difficult: NDArray[np.bool_]
    boxes: NDArray[np.float64]


def read(request: ReadRequest) -> Records:
    """An image is named after its file. The parts of an object are not objects."""
    files = request.files
    layouts = LayoutCache(_texts)
    batches = [
        _read_batch(files[start : start + _BATCH_FILES], layouts) for start in range(0, len(files), _BATCH_FILES)
    ]
    sizes = [size for batch in batches for size in batch.sizes]
    images = [ImageInfo(name, size=size) for name, size in zip(files.stems(), sizes, strict=True)]
    image = np.arange(len(images)).repeat([count for batch in batches for count in batch.counts])
    names = CodedCells.of(*(batch.names for batch in batches))
    boxes = np.concatenate([batch.boxes for batch in batches])
    where = partial(_place, files, image)
    records = Records(request.path, _VOC, images, image, class_keys(names.words), names.codes, boxes, "xyxy", where)
    records.columns["difficult"] = np.concatenate([batch.is_difficult for batch in batches])
    if request.needs_fields:
        records.fields = _read_fields(files)
    records.split_files = sorted(request.path.absolute().parent.glob("ImageSets/Main/[!.]*.txt"))
    return records


def _place(files: FileList, image: NDArray[np.int64], row: int) -> str:
    first_row = int(image.searchsorted(image[row]))
    return f"{files[int(image[row])]}, object {row - first_row + 1}"


def _texts(root: ElementTree.Element) -> list[str] | None:
    """The image's width and height, and then each object's name, flag and corners. None if it is no annotation."""
    if root.tag != "annotation":
        return None
    texts = _inner_texts(root, "size", _SIZE)
    for element in root.findall("object"):
        texts += [element.findtext("name", ""), element.findtext("difficult", "")]
        texts += _inner_texts(element, "bndbox", _SIDES)
    return texts


def _inner_texts(element: ElementTree.Element, outer: str, tags: tuple[str, ...]) -> list[str]:
    inner = element.find(outer)
    return ["" if inner is None else inner.findtext(tag, "") for tag in tags]


def _read_batch(files: FileList, layouts: LayoutCache) -> _Batch:
    sizes = []
    counts = []
    texts: list[str] = []
    for index, content in enumerate(files.contents(MAX_SMALL_FILE_BYTES)):
        width, height, *of_objects = layouts.texts(content) or _parse_texts(files[index])
        sizes.append(_size(width, height, files, index))
        counts.append(len(of_objects) // _OBJECT_TEXTS)
        texts += of_objects
    where = partial(_place, files, np.arange(len(files)).repeat(counts))
    names, flags, *sides = (texts[column::_OBJECT_TEXTS] for column in range(_OBJECT_TEXTS))
    classes = CodedCells.of(names).map(str.strip)
    if "" in classes.words:
        raise InputError(f"{where(classes.index(''))}: <name> is missing")
    is_difficult = _read_flags(flags, where)
    corners = [_numbers(column, f"<bndbox/{tag}>", where) for tag, column in zip(_SIDES, sides, strict=True)]
    return _Batch(sizes, counts, classes, is_difficult, np.column_stack(corners))


def _parse_texts(file: Path) -> list[str]:
    root = parse_xml(file, MAX_SMALL_FILE_BYTES)
    if (texts := _texts(root)) is None:
        refuse_other_tool(file)
        raise InputError(f"{file} is not a VOC annotation: its root is <{root.tag[:80]}>; export VOC or COCO")
    return texts


def _size(width: str, height: str, files: FileList, index: int) -> tuple[int, int] | None:
    if not width.strip():
        return None
    try:
        return known_size(float(width), float(height))
    except ValueError:
        where = str(files[index])
        return known_size(to_number(width, "<size/width>", where), to_number(height, "<size/height>", where))


def _read_flags(texts: list[str], where: Callable[[int], str]) -> NDArray[np.bool_]:
    flags = CodedCells.of(texts).map(str.strip)
    for word in flags.words:
        if word.lower() not in _YES + _NO:
            raise InputError(f"{where(flags.index(word))}: <difficult> must be 0 or 1, not {word[:80]!r}")
    return np.array([word.lower() in _YES for word in flags.words], bool)[flags.codes]


def _numbers(texts: list[str], name: str, where: Callable[[int], str]) -> NDArray[np.float64]:
    try:
        return np.fromiter(map(float, texts), np.float64, len(texts))
    except ValueError:  # naming each row's place takes long, so that is kept for faults
        return np.array([to_number(text, name, where(row)) for row, text in enumerate(texts)])


def _read_fields(files: FileList) -> Fields:
    images = []
    objects: list[dict[str, str]] = []
    for file in files:
        root = parse_xml(file, MAX_SMALL_FILE_BYTES)
        images.append(_fields(root))
        objects += map(_fields, root.findall("object"))
    return Fields(images, objects)


def _fields(element: ElementTree.Element) -> dict[str, str]:
    """The tags that hold text, with nested ones as `outer.inner`, and the attributes that CVAT exports."""
    fields: dict[str, str] = {}
    for child in element:
        if child.tag == "attributes" and (entries := child.findall("attribute")):
            fields |= {entry.findtext("name", "").strip(): entry.findtext("value", "").strip() for entry in entries}
        elif not len(child):
            fields[child.tag] = (child.text or "").strip()
        elif child.tag not in ("object", "part", "bndbox"):
            fields |= {f"{child.tag}.{inner.tag}": (inner.text or "").strip() for inner in child if not len(inner)}
    return fields
