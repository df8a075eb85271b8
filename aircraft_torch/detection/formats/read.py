"""Read one side with the reader of its format, and apply its class list and its way of counting pixels."""

from collections.abc import Collection
from importlib import import_module
from pathlib import Path

from aircraft_torch.detection.formats.class_lists import YAML_SUFFIXES, read_class_names
from aircraft_torch.detection.formats.coco_objects import as_file_content
from aircraft_torch.detection.formats.records import ReadRequest, Records
from aircraft_torch.detection.formats.registry import CLASS_LIST, FORMATS, Format, choose_format
from aircraft_torch.detection.formats.source import Source
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import GZIP
from aircraft_torch.utils.folders import FileList, files_in


def read_records(
    source: Source,
    side: str,
    known_names: Collection[str] = (),
    among: FileList | None = None,
    needs_masks: bool = False,
    needs_fields: bool = False,
) -> Records:
    """The arguments are those of `ReadRequest`. Of a folder, only the files in `among` are read, if it is given."""
    if source.is_in_memory:
        if source.format not in (None, "coco"):
            raise InputError(f"data in memory must be in COCO's format, not in {source.format!r}")
        path = Path("the ground truth" if side == "truth" else "the list of results")
        content = as_file_content(source.path, side)
        format_ = FORMATS["coco"]
        files = FileList.of_file(path)
    else:
        path = Path(source.path)
        content = None
        format_, files = _find_files(source, side, among)
    names = None if source.names is None else read_class_names(source.names)
    if names is None and content is None:
        names = _class_list_in(path, side)
    reader = import_module(f"{__package__}.readers.{format_.reader}")
    known_names = [*known_names, *(names or {}).values()]
    request = ReadRequest(source, path, files, side, known_names, content, needs_masks, needs_fields)
    records: Records = reader.read(request)
    if names is not None:
        _apply_class_list(records, names, source.first_class, side)

    if source.inclusive:
        if records.box_format != "xyxy" or records.normalised:
            raise InputError(f"{path} does not hold corners of upright boxes in pixels, so they cannot be inclusive")
        records.boxes[:, 2:] += 1
    if source.one_based:
        if records.normalised:
            raise InputError(f"{path} holds normalised boxes, which cannot count pixels from 1: name the other side")
        is_stated = records.column("box_from_mask", 0) == 0
        coordinates = {"xyxy": 4, "xyxyxyxy": 8}.get(records.box_format, 2)  # a width and a height stay as they are
        records.boxes[is_stated, :coordinates] -= 1
        for image in records.images:
            if image.ignored_regions is not None:
                image.ignored_regions -= 1
    return records


def _find_files(source: Source, side: str, among: FileList | None) -> tuple[Format, FileList]:
    path = Path(source.path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.suffix.lower() in YAML_SUFFIXES and path.is_file():
        option = "--truth" if side == "truth" else "--predictions"
        raise InputError(
            f"{path} describes a dataset and holds no boxes: pass the folder of labels as {option}, "
            f"and this file as --{side}-names"
        )
    return choose_format(source, side, among)


def _apply_class_list(records: Records, names: dict[int, str], first_class: int | str | None, side: str) -> None:
    lowest = min(names, default=0)
    if isinstance(first_class, int):
        names = {number - lowest + first_class: name for number, name in names.items()}
    elif lowest == 0 and side == "truth" and not records.conventions.counts_classes_from_zero:
        raise InputError(f"{records.path}: tools number classes from 0 or from 1: say which with --{side}-first-class")
    records.class_list = names

    # A class that is written "10" may be the class with that name, and not the one with that number.
    words = [str(key) for key in records.classes]
    if not records.numbered or not set(words) <= set(names.values()):
        return
    if records.conventions.digits_are == "either" and first_class is None:
        for word in words:
            if names.get(int(word), word) != word:
                raise InputError(
                    f"{records.path}: {word} is the name of one class and the number of another: "
                    f"pass --{side}-first-class if it is a number, or leave the class list out if it is a name"
                )
        if any(int(word) not in names for word in words):
            records.classes = words
    elif records.conventions.digits_are == "name":
        records.classes = words


def _class_list_in(folder: Path, side: str) -> dict[int, str] | None:
    """The class list in a folder of labels. Each subfolder may have a copy."""
    file_names = (CLASS_LIST, CLASS_LIST + GZIP)
    paths = [file for file in files_in(folder, file_names) if file.name in file_names] if folder.is_dir() else []
    lists = [read_class_names(path) for path in paths]
    for path, names in zip(paths, lists, strict=True):
        if names != lists[0]:
            raise InputError(f"{paths[0]} and {path} list different classes: pass the right one as --{side}-names")
    return lists[0] if lists else None
