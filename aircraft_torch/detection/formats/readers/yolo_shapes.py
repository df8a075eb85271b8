"""YOLO's rotated boxes and polygons: a class, the points as fractions of the image, and in results a score."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.readers.rows import Places, images_of_files, plain_numbers
from aircraft_torch.detection.formats.records import Conventions, ReadRequest, Records, as_segmentations, class_keys
from aircraft_torch.errors import InputError
from aircraft_torch.utils.columns import CodedCells, Columns, factorise
from aircraft_torch.utils.folders import FileList
from aircraft_torch.utils.text_table import TextTable

_YOLO = Conventions("yolo", file_per_image=True, omits_empty_images=True, merges_repeated_rows=True)
_BOX = 4  # coordinates in a row
_QUADRILATERAL = 8


class _Rows(NamedTuple):
    """N rows of different lengths."""

    numbers: NDArray[np.float64]  # those of all rows, without the classes
    start: NDArray[np.int64]  # [N] where each row's coordinates start
    length: NDArray[np.int64]  # [N] how many coordinates it has

    def of_length(self, count: int) -> NDArray[np.float64]:
        """`[K, count]`: the coordinates of the rows that have just so many."""
        return self.numbers[self.start[self.length == count, None] + np.arange(count)]

    def bounds(self) -> NDArray[np.float64]:
        """`[N, 4]` corners. Four coordinates are a centre and sides, and none give zeros."""
        corners = np.zeros((len(self.start), 4))
        for count in np.unique(self.length[self.length > 0]).tolist():
            # With the rows in the last dimension, NumPy finds the extremes of many of them at once.
            points = np.ascontiguousarray(self.of_length(count).T).reshape(count // 2, 2, -1)
            if count == _BOX:
                low = points[0] - points[1] / 2
                corners[self.length == count] = np.vstack([low, low + points[1]]).T
            else:
                corners[self.length == count] = np.vstack([points.min(0), points.max(0)]).T
        return corners


class _File(NamedTuple):
    classes: Sequence[str]
    numbers: NDArray[np.float64]  # those after the class, of all rows
    lengths: NDArray[np.int64]  # how many of them each row has
    lines: Sequence[int]


def read(request: ReadRequest) -> Records:
    """If every row has four points, they are rotated boxes. Otherwise boxes and polygons may be mixed."""
    has_scores = request.side == "prediction"
    parts, places = _read_files(request.files)
    lengths = np.concatenate([part.lengths for part in parts])
    rows = _Rows(np.concatenate([part.numbers for part in parts]), lengths.cumsum() - lengths, lengths - has_scores)
    _check_rows(request, rows, places)

    classes = CodedCells.of(*(part.classes for part in parts))
    stated = request.source.format
    is_rotated = stated != "yolo-seg" and bool((rows.length == _QUADRILATERAL).all())
    records = Records(
        request.path,
        _YOLO._replace(merges_repeated_rows=not has_scores),
        images_of_files(request),
        places.file_of_row,
        class_keys(classes.words),
        classes.codes,
        rows.of_length(_QUADRILATERAL) if is_rotated else rows.bounds(),
        "xyxyxyxy" if is_rotated else "xyxy",
        places,
        normalised=True,
    )
    for code, word in enumerate(classes.words):
        if not isinstance(class_keys([word])[0], int):
            raise InputError(f"{records.first_with(classes.codes, code)}: {word[:80]!r} is not a class number")
    if has_scores:
        records.columns["score"] = rows.numbers[rows.start + rows.length]
    if not is_rotated:
        ranges = zip(rows.start.tolist(), (rows.start + rows.length).tolist(), strict=True)
        records.segmentations = as_segmentations(_polygon(rows.numbers[start:stop].tolist()) for start, stop in ranges)
    return records


def _read_files(files: FileList) -> tuple[list[_File], Places]:
    """Plain files come as one part."""
    if plain := plain_numbers(files):
        numbers, lengths, places = plain
        starts = lengths.cumsum() - lengths
        classes, codes = factorise(numbers[starts].tolist())
        if all(number.is_integer() for number in classes):
            words = CodedCells(list(map(str, classes)), codes)
            return [_File(words, np.delete(numbers, starts), lengths - 1, ())], places
    parts = [_read_file(file) for file in files]
    return parts, Places(files, [part.lines for part in parts])


def _read_file(file: Path) -> _File:
    table = TextTable(file, 1 + _BOX, {})
    table.drop_trailing_blanks()
    lengths = np.array([len(row) - 1 for row in table.rows], np.int64)
    cells = list(chain.from_iterable(row[1:] for row in table.rows))
    values = Columns(file, np.repeat(table.lines, lengths).tolist(), {"value": cells})
    return _File([row[0] for row in table.rows], values.numbers("value").ravel(), lengths, table.lines)


def _polygon(coordinates: list[float]) -> list[float]:
    """A box has no polygon. Ultralytics writes a mask that is all but empty as one point or none."""
    if len(coordinates) == _BOX:
        return []
    return coordinates if len(coordinates) > _BOX else (coordinates or [0.0, 0.0]) * 3


def _check_rows(request: ReadRequest, rows: _Rows, places: Places) -> None:
    """Refuse rows that are malformed, or that more likely mean something else."""
    side = request.side
    stated = request.source.format
    is_guessed = stated not in ("yolo-obb", "yolo-seg")
    if is_guessed and _are_poses(rows):
        raise InputError(
            f"{places(0)}: this may be a box with keypoints or other columns, and not a polygon: keep only the "
            f"boxes, or pass --{side}-format yolo-seg if the rows are polygons"
        )
    if stated == "yolo-obb":
        is_malformed = rows.length != _QUADRILATERAL
    else:
        may_be_empty = side == "prediction" and (rows.length > _QUADRILATERAL).any()
        is_malformed = (rows.length % 2 == 1) | (rows.length < (0 if may_be_empty else _BOX))
    if is_malformed.any():
        row = int(is_malformed.argmax())
        shape = "four x y pairs" if stated == "yolo-obb" else "a box or x y pairs"
        if side == "prediction":
            found = rows.length[row] + 2
            cause = f"a class, {shape} and a score, but found {found} values (Ultralytics needs save_conf=True)"
        else:
            found = rows.length[row] + 1
            cause = f"a class and {shape}, but found {found} values (are these predictions with a score?)"
        raise InputError(f"{places(row)}: expected {cause}")

    bounds = rows.bounds()
    is_far = ~(np.abs(bounds - 0.5) <= 2).all(1)
    if is_far.any():
        raise InputError(f"{places(int(is_far.argmax()))}: the points are not normalised to 0…1")
    if is_guessed and side == "prediction":
        # A score that is taken for a coordinate stretches the shape.
        shifted = rows._replace(start=rows.start + 1).bounds()
        is_tighter = 2 * _area(shifted) < _area(bounds)
        if is_tighter[rows.length > _BOX].mean() > 0.5:
            raise InputError(
                f"{request.path}: the score seems to come before the points: move it to the end of each row, "
                "or pass --prediction-format yolo-obb or yolo-seg if it is there already"
            )


def is_inside_image(boxes: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which `[N, 4]` normalised centres and sides lie within their image, up to rounding."""
    return np.asarray((np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2 <= 0.51).all(1))


def _area(corners: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray((corners[:, 2:] - corners[:, :2]).prod(1))


def _are_poses(rows: _Rows) -> bool:
    """Whether all rows are a box and then the same number of keypoints, each perhaps with its visibility."""
    count = int(rows.length[0])
    if count <= _BOX or (rows.length != count).any():
        return False
    if count == _BOX + 2:  # nothing but triangles
        return True
    values = rows.of_length(count)[:1000]
    if count == _QUADRILATERAL and np.median(np.abs(values @ [1, 1, -1, -1, 1, 1, -1, -1])) < 1e-3:
        return False  # parallelograms
    return any(
        _keypoints_fill_boxes(values[:, :_BOX], values[:, _BOX:].reshape(len(values), -1, width)[..., :2])
        for width in (2, 3)
        if (count - _BOX) % width == 0
    )


def _keypoints_fill_boxes(boxes: NDArray[np.float64], points: NDArray[np.float64]) -> bool:
    """Whether nearly all `[N, 4]` boxes hold their `[N, K, 2]` points, and these spread over them."""
    is_labelled = points.any(2, keepdims=True)  # a keypoint that is not labelled is written as zeros
    offset = np.abs(points - boxes[:, None, :2]) * is_labelled
    reach = (offset / boxes[:, None, 2:].clip(1e-9)).max((1, 2))  # 0.5 at the edge of the box
    return bool(((reach <= 0.6) & is_inside_image(boxes)).mean() >= 0.9 and np.median(reach) >= 0.2)
