"""VisDrone's annotations and results: a file for each image, in which class 0 marks the ignored regions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.readers.rows import Places, images_of_files, plain_columns, table_of
from aircraft_torch.detection.formats.records import Conventions, Fields, ReadRequest, Records
from aircraft_torch.errors import InputError
from aircraft_torch.utils.folders import FileList

_VISDRONE = Conventions("visdrone", file_per_image=True, counts_classes_from_zero=False)
_COLUMNS = ["x", "y", "w", "h", "score", "class", "truncation", "occlusion"]
_REQUIRED_COLUMNS = 6
_CLASSES = ("pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor")
_REGION = 0
_OTHERS = 11


def read(request: ReadRequest) -> Records:
    """In annotations, the score is 1 for an object that counts and 0 for one that is ignored."""
    numbers, places = _read_files(request.files)
    score, class_number, truncation, occlusion = numbers[:, 4:].T.copy()
    is_unknown = ~np.isin(class_number, np.arange(_OTHERS + 1))
    if is_unknown.any():
        row = int(is_unknown.argmax())
        raise InputError(f"{places(row)}: VisDrone's classes run from 0 to {_OTHERS}, not to {class_number[row]:g}")
    classes, label = np.unique(class_number.astype(np.int64), return_inverse=True)
    images = images_of_files(request)
    boxes = numbers[:, :4].copy()
    records = Records(
        request.path, _VISDRONE, images, places.file_of_row, classes.tolist(), label, boxes, "xywh", places
    )
    records.class_list = dict(enumerate(_CLASSES, 1))
    records.unscored_classes = {_REGION: "ignored regions", _OTHERS: "others"}
    if request.side == "prediction":
        records.columns = {"score": score}
        return records

    is_result = (score != 0) & (score != 1)
    if is_result.any():
        raise InputError(
            f"{places(int(is_result.argmax()))}: the score of an annotation must be 0 or 1: "
            "are the ground truth and the predictions swapped?"
        )
    records.columns = {"crowd": score == 0, "truncation": truncation, "occlusion": occlusion}
    _set_ignored_regions(records.of_classes(classes == _REGION))
    records = records.of_classes((classes != _REGION) & (classes != _OTHERS))
    if request.needs_fields:
        names = ("truncation", "occlusion")
        rows = np.column_stack([records.columns[name] for name in names])
        stated = np.where(rows < 0, np.nan, rows).tolist()
        records.fields = Fields(objects=[dict(zip(names, row, strict=True)) for row in stated])
    return records


def _read_files(files: FileList) -> tuple[NDArray[np.float64], Places]:
    """`[N, 8]` numbers and their places."""
    if plain := plain_columns(files, _COLUMNS, _COLUMNS, ","):
        return plain[0].numbers(*_COLUMNS).T, plain[1]
    parts = [_read_file(file) for file in files]
    return np.concatenate([rows for rows, _ in parts]), Places(files, [lines for _, lines in parts])


def _read_file(file: Path) -> tuple[NDArray[np.float64], Sequence[int]]:
    """Truncation and occlusion are -1 where they are left out, as in results."""
    if plain := plain_columns(FileList.of_file(file), _COLUMNS, _COLUMNS, ","):
        return plain[0].numbers(*_COLUMNS).T, plain[0].lines
    table = table_of(file, _COLUMNS, _REQUIRED_COLUMNS)
    table.drop_trailing_blanks()
    for row in table.rows:
        if len(row) == _REQUIRED_COLUMNS:
            row += ["-1", "-1"]
    cells = table.columns(_COLUMNS)
    return cells.numbers(*_COLUMNS).T, cells.lines


def _set_ignored_regions(regions: Records) -> None:
    is_invalid = ~np.isfinite(regions.boxes).all(1) | (regions.boxes[:, 2:] < 0).any(1)
    if is_invalid.any():
        where = regions.where(int(is_invalid.argmax()))
        raise InputError(f"{where}: an ignored region needs finite numbers, and sides that are not negative")
    corners = regions.boxes.copy()
    corners[:, 2:] += corners[:, :2]
    for image, rows in zip(regions.images, regions.rows_by_image(), strict=True):
        image.ignored_regions = corners[rows]
