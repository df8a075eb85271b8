"""Results in one file for each class, as for Pascal VOC and DOTA. A row is an image, a score and corners."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from aircraft_torch.detection.formats.readers.rows import Places, plain_columns, table_of
from aircraft_torch.detection.formats.records import Conventions, ImageInfo, ReadRequest, Records, class_keys
from aircraft_torch.detection.formats.registry import DOTA_RESULTS_PREFIX, VOC_RESULTS_PREFIX
from aircraft_torch.errors import InputError
from aircraft_torch.utils.columns import CodedCells, Columns, joined_numbers
from aircraft_torch.utils.files import without_gzip
from aircraft_torch.utils.folders import FileList
from aircraft_torch.utils.names import Lookup, loose_name

_CLASS_FILES = Conventions("class files", is_results=True, digits_are="either")
_PREFIX = re.compile(f"{DOTA_RESULTS_PREFIX}|{VOC_RESULTS_PREFIX}")
_CORNERS = {"xyxy": ["x1", "y1", "x2", "y2"], "xyxyxyxy": ["x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"]}


def read(request: ReadRequest) -> Records:
    """If some files have a benchmark's prefix, the others are not results, and are skipped as its own tools do."""
    with_prefix = [name for name in request.files.names if _PREFIX.match(name.rpartition("/")[2])]
    files = request.files.with_names(with_prefix) or request.files
    box_format = _box_format(request, files)
    class_names = _class_names(files, request.known_names)
    parts, places = _read_files(files, ["score", *_CORNERS[box_format]])

    images = CodedCells.of(*(part.cells["image"] for part in parts)).map(str.strip)
    score, corners = joined_numbers(parts, ["score"], _CORNERS[box_format])
    counts = [len(lines) for lines in places.lines if lines]
    classes = class_keys([name for name, lines in zip(class_names, places.lines, strict=True) if lines])
    return Records(
        request.path,
        _CLASS_FILES,
        [ImageInfo(name) for name in images.words],
        images.codes,
        classes,
        np.arange(len(classes)).repeat(counts),
        corners.T,
        box_format,
        places,
        {"score": score[0]},
    )


def _box_format(request: ReadRequest, files: FileList) -> str:
    """DOTA's first task has quadrilaterals. Its second task has upright boxes, as VOC does."""
    rotated = [file for file in files if _is_rotated(file)]
    upright = [file for file in files if _PREFIX.match(file.name) and not _is_rotated(file)]
    if rotated and upright:
        raise InputError(
            f"{request.path} holds rotated and upright results, such as {rotated[0].name} and {upright[0].name}: "
            "pass a folder with one kind"
        )
    is_dota = request.source.format in ("dota", "dota-results")
    return "xyxyxyxy" if rotated or (is_dota and not upright) else "xyxy"


def _is_rotated(file: Path) -> bool:
    return file.name.lower().startswith("task1_")


def _class_names(files: FileList, known_names: Collection[str]) -> list[str]:
    stems = [without_gzip(file).stem for file in files]
    names = [stem[prefix.end() :] if (prefix := _PREFIX.match(stem)) else stem for stem in stems]
    if not _PREFIX.match(files[0].name):
        names = _without_own_prefix(names, Lookup(known_names))
    first_file: dict[str, Path] = {}
    for name, file in zip(names, files, strict=True):
        other = first_file.setdefault(loose_name(name), file)
        if other != file:
            raise InputError(f"{other} and {file} both hold the class {name!r}: pass a folder with one run's results")
    return names


def _without_own_prefix(stems: list[str], known: Lookup) -> list[str]:
    """Darknet lets the user choose a prefix. It is the shortest common start that leaves the most known names."""
    cuts = [cut for cut in range(len(stems[0])) if all(stem.startswith(stems[0][:cut]) for stem in stems)]
    cut = max(cuts, key=lambda cut: sum(stem[cut:] in known for stem in stems))
    return [stem[cut:] for stem in stems]


def _read_files(files: FileList, numeric: list[str]) -> tuple[list[Columns], Places]:
    names = ["image", *numeric]
    if plain := plain_columns(files, names, numeric):
        return [plain[0]], plain[1]
    parts = []
    for file in files:
        table = table_of(file, names, len(names))
        # A name may hold spaces, but a spare word that is a number is more likely a column too many.
        parts.append(table.columns(table.header or names, phrase="image", phrases=(), numeric=numeric))
    return parts, Places(files, [part.lines for part in parts])
