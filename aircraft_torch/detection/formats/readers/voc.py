"""Pascal VOC's XML, one file for each image."""

from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from aircraft_torch.detection.formats.records import Conventions, ImageInfo, ReadRequest, Records, class_keys
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import MAX_SMALL_FILE_BYTES, check_size, name_in
from aircraft_torch.utils.text_table import factorise

_VOC = Conventions("voc", file_per_image=True, mixes_splits=True, digits_are="name")
_YES = ("1", "true", "yes")
_NO = ("0", "false", "no", "", "unspecified")


class _Object(NamedTuple):
    image: int
    where: str
    name: str
    corners: list[float]
    is_difficult: bool


def read(request: ReadRequest) -> Records:
    """An image is named after its file. The parts of an object are not objects."""
    images = []
    objects = []
    for index, file in enumerate(request.files):
        root = _parse(file)
        images.append(ImageInfo(name_in(request.path, file).removesuffix(file.suffix), size=_size(root, file)))
        for number, element in enumerate(root.iterfind("object"), 1):
            objects.append(_read_object(element, index, f"{file}, object {number}"))
    image = np.array([row.image for row in objects], np.int64)
    names, label = factorise([row.name for row in objects])
    corners = np.array([row.corners for row in objects], np.float64).reshape(-1, 4)
    where = [row.where for row in objects].__getitem__
    records = Records(request.path, _VOC, images, image, class_keys(names), label, corners, "xyxy", where)
    records.columns["difficult"] = np.array([row.is_difficult for row in objects], bool)
    records.split_files = sorted(request.path.absolute().parent.glob("ImageSets/Main/[!.]*.txt"))
    return records


def _read_object(element: ElementTree.Element, image: int, where: str) -> _Object:
    name = element.findtext("name", "").strip()
    flag = element.findtext("difficult", "").strip()
    if not name:
        raise InputError(f"{where}: <name> is missing")
    if flag.lower() not in _YES + _NO:
        raise InputError(f"{where}: <difficult> must be 0 or 1, not {flag[:80]!r}")
    corners = [_number(element, f"bndbox/{side}", where) for side in ("xmin", "ymin", "xmax", "ymax")]
    return _Object(image, where, name, corners, flag.lower() in _YES)


def _parse(file: Path) -> ElementTree.Element:
    check_size(file, MAX_SMALL_FILE_BYTES)
    try:
        root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{file} is not valid XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(f"{file} is not a VOC annotation: its root is <{root.tag[:80]}>; export VOC or COCO")
    return root


def _number(element: ElementTree.Element, tag: str, where: str) -> float:
    text = element.findtext(tag, "")
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{where}: <{tag}> must be a number with a decimal point, not {text.strip()[:80]!r}") from None


def _size(root: ElementTree.Element, file: Path) -> tuple[int, int] | None:
    """Labelling tools write 0 or nothing when they do not know it."""
    if not root.findtext("size/width", "").strip():
        return None
    width, height = (_number(root, f"size/{side}", str(file)) for side in ("width", "height"))
    return (int(width), int(height)) if 1 <= width < 2**31 and 1 <= height < 2**31 else None
