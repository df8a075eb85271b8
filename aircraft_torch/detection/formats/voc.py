"""Pascal VOC's XML, one file for each image."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from aircraft_torch.detection.formats.records import ImageInfo, Records, class_keys
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import MAX_SMALL_FILE_BYTES, check_size, name_in
from aircraft_torch.utils.text_table import factorise

_YES_OR_NO = {
    "1": True,
    "true": True,
    "yes": True,
    "0": False,
    "false": False,
    "no": False,
    "": False,
    "unspecified": False,
}


def read_voc(path: Path, files: list[Path]) -> Records:
    """Read the objects of some files. An image is named after its file; the parts of an object are not objects."""
    images, image, names, boxes, difficult, places = [], [], [], [], [], []
    for index, file in enumerate(files):
        root = _parse(file)
        images.append(ImageInfo(name_in(path, file).removesuffix(file.suffix), size=_size(root, file)))
        for number, thing in enumerate(root.iterfind("object"), 1):
            where = f"{file}, object {number}"
            name, flag = (thing.findtext(tag, "").strip() for tag in ("name", "difficult"))
            if not name:
                raise InputError(f"{where}: <name> is missing")
            if flag.lower() not in _YES_OR_NO:
                raise InputError(f"{where}: <difficult> must be 0 or 1, not {flag[:80]!r}")
            boxes.append([_number(thing, f"bndbox/{side}", where) for side in ("xmin", "ymin", "xmax", "ymax")])
            image.append(index)
            names.append(name)
            difficult.append(_YES_OR_NO[flag.lower()])
            places.append(where)
    words, label = factorise(names)
    corners = np.array(boxes, np.float64).reshape(-1, 4)
    records = Records(
        path, "voc", images, np.array(image, np.int64), class_keys(words), label, corners, "xyxy", places.__getitem__
    )
    records.extra["difficult"] = np.array(difficult, bool)
    return records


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
