"""Choose the reader for a file or folder of boxes."""

from collections.abc import Collection
from pathlib import Path

from aircraft_torch.detection.formats.box_rows import read_box_rows
from aircraft_torch.detection.formats.class_lists import read_class_names
from aircraft_torch.detection.formats.coco import read_coco
from aircraft_torch.detection.formats.records import Records
from aircraft_torch.detection.formats.source import FORMATS, Source
from aircraft_torch.detection.formats.voc import read_voc
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import files_in

_TEXT = (".txt", ".csv", ".tsv")
_CLASS_LIST = "classes.txt"  # labelImg leaves it among the labels


def read_records(source: Source, side: str, known_names: Collection[str] = ()) -> Records:
    """Read the truth or the predictions, with the source's class names and corner convention applied."""
    path = Path(source.path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if source.format not in (None, *FORMATS):
        raise InputError(f"the {side} format must be one of {', '.join(FORMATS)}, not {source.format!r}")
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        option = "--truth" if side == "truth" else "--predictions"
        raise InputError(
            f"{path} describes a dataset and holds no boxes: pass the folder of labels as {option}, "
            f"and this file as --{side}-names"
        )
    files = files_in(path, (".xml", *_TEXT)) if path.is_dir() else [path]
    names = _class_list_among(files, side) if source.names is None else read_class_names(source.names)

    records = _read(source, files, side, [*known_names, *(names or {}).values()])
    if names is not None:
        first = source.first_class if isinstance(source.first_class, int) else None
        if first is None and records.kind in ("coco", "panoptic", "results") and min(names, default=0) == 0:
            raise InputError(f"{path}: tools number classes from 0 or from 1: say which with --{side}-first-class")
        shift = 0 if first is None else first - min(names, default=0)
        records.categories = {number + shift: name for number, name in names.items()}
        _settle_digit_names(records, side, source)
    if source.inclusive:
        if records.box_format != "xyxy" or records.normalised:
            raise InputError(f"{path} does not hold corners in pixels, so they cannot be inclusive")
        records.boxes[:, 2:] += 1
    if source.one_based:
        if records.normalised:
            raise InputError(f"{path} holds normalised boxes, which cannot count pixels from 1: name the other side")
        stated = records.column("box_from_mask", 0) == 0
        coordinates = 4 if records.box_format == "xyxy" else 2  # a width and a height stay as they are
        records.boxes[stated, :coordinates] -= 1
    return records


def _class_list_among(files: list[Path], side: str) -> dict[int, str] | None:
    """The class list that lies among the labels. Each subfolder may have a copy."""
    paths = [file for file in files if file.name == _CLASS_LIST]
    lists = [read_class_names(path) for path in paths]
    for path, names in zip(paths, lists, strict=True):
        if names != lists[0]:
            raise InputError(f"{paths[0]} and {path} list different classes: pass the right one as --{side}-names")
    return lists[0] if lists else None


def _settle_digit_names(records: Records, side: str, source: Source) -> None:
    """A class called "10" may be the third of its list. VOC gives names, YOLO numbers, and text either."""
    names, words = records.categories or {}, [str(key) for key in records.classes]
    could_be_names = records.numbered and {*words} <= {*names.values()}
    if could_be_names and records.kind == "voc":
        records.classes = words
    elif could_be_names and records.kind == "text" and source.first_class is None:
        for word in (word for word in words if names.get(int(word), word) != word):
            raise InputError(
                f"{records.path}: {word} is the name of one class and the number of another: "
                f"pass --{side}-first-class if it is a number, or leave the class list out if it is a name"
            )
        records.classes = records.classes if all(int(word) in names for word in words) else words


def _read(source: Source, files: list[Path], side: str, known_names: Collection[str]) -> Records:
    path = Path(source.path)
    if not path.is_dir():
        suffix = path.suffix.lower()
        if source.format == "coco" or (source.format is None and suffix == ".json"):
            return read_coco(path)
        xml, text = ([path], []) if source.format == "voc" or suffix == ".xml" else ([], [path])
    else:
        xml_allowed = source.format in (None, "voc") and source.columns is None
        text_allowed = source.format in (None, "yolo", "text")
        xml = [file for file in files if xml_allowed and file.suffix.lower() == ".xml"]
        text = [file for file in files if text_allowed and file.suffix.lower() in _TEXT and file.name != _CLASS_LIST]
    if xml and text:
        raise InputError(
            f"{path} holds both XML and text files, such as {xml[0]} and {text[0]}: choose with --{side}-format"
        )
    if not xml and not text:
        raise InputError(
            f"{path} holds no XML or text files to read: name a JSON file, or the folder that has the files"
        )
    return read_voc(path, xml) if xml else read_box_rows(source, text, side, known_names)
