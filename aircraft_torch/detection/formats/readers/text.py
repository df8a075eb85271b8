"""Boxes as rows of text: YOLO's, or any whose columns a header or an option names."""

import re
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.readers import yolo_shapes
from aircraft_torch.detection.formats.readers.packed_cells import packed_table
from aircraft_torch.detection.formats.readers.rows import Places, images_of_files, plain_columns
from aircraft_torch.detection.formats.readers.table_fields import fields_of_tables
from aircraft_torch.detection.formats.readers.text_columns import (
    IMAGE_SIZE,
    VOCABULARY,
    box_columns,
    check_header,
    columns_of_header,
    columns_of_option,
    columns_of_retinanet,
    unknown_order,
)
from aircraft_torch.detection.formats.records import (
    Conventions,
    ImageInfo,
    ReadRequest,
    Records,
    class_keys,
    known_size,
)
from aircraft_torch.errors import InputError
from aircraft_torch.utils.columns import CodedCells, Columns, joined_numbers
from aircraft_torch.utils.text_table import TextTable, is_number, meaning

_YOLO = {"truth": ["class", "cxn", "cyn", "wn", "hn"], "prediction": ["class", "cxn", "cyn", "wn", "hn", "score"]}
_FLAGS = ("crowd", "difficult")
_OPTIONAL = ("score", "area", "id", *_FLAGS)
_WORDS = ("", "image", "class", *IMAGE_SIZE, *_FLAGS)  # the columns that need not hold numbers
# Open Images writes -1 for a flag that is not known.
_FLAG_WORDS = {"true": "1", "yes": "1", "difficult": "1", "false": "0", "no": "0", "": "0", "-1": "0"}
_PLAIN_ID = re.compile(r"0|[1-9][0-9]{0,17}")
_NO_CLASS = re.compile(r"\s*(0?[.,][0-9]*[1-9][0-9]*)?\s*")  # nothing, or a fraction


class _Cells(NamedTuple):
    """The rows of all files, split into columns."""

    named_columns: list[str] | None  # None for YOLO's rows
    parts: list[Columns]
    where: Places
    header_cells: list[str]  # of the first file
    empty_images: list[str]  # those that a row names without a box


def read(request: ReadRequest) -> Records:
    """Read one file for each image, or one table with an `image` column."""
    source = request.source
    side = request.side
    if cells := _read_plain_folder(request):
        return _records(request, cells)
    has_option = source.columns is not None
    tables = [packed_table(file, side, has_option) or TextTable(file, 5, VOCABULARY) for file in request.files]
    if request.path.is_file() and not tables[0].lines and not tables[0].header:
        raise InputError(f"{request.path} is empty")
    if not has_option and source.format != "text" and _holds_yolo_shapes(tables):
        return yolo_shapes.read(request)
    named_columns = _named_columns(request, tables)
    columns = _YOLO[side] if named_columns is None else named_columns
    box_columns(columns, side, request.path)  # reports a missing column before any fault in the rows
    all_rows = [table.rows for table in tables] if request.needs_fields else []
    parts = []
    empty_images = []
    for table in tables:
        part, names = _split_table(table, columns, request.known_names)
        parts.append(part)
        empty_images += names
    where = Places(request.files, [part.lines for part in parts])
    records = _records(request, _Cells(named_columns, parts, where, tables[0].header_cells, empty_images))
    if request.needs_fields:
        records.fields = fields_of_tables(tables, columns, all_rows, records)
    return records


def _read_plain_folder(request: ReadRequest) -> _Cells | None:
    """The usual folder, whose files hold nothing but rows with spaces between their cells. Any other gives None."""
    source = request.source
    if request.needs_fields or not request.path.is_dir() or (source.columns is None and source.format == "text"):
        return None
    named_columns = None if source.columns is None else columns_of_option(source.columns)
    columns = _YOLO[request.side] if named_columns is None else named_columns
    plain = plain_columns(request.files, _with_last_named(columns), _numeric(columns))
    if plain is None or _has_marks(plain[0], columns):
        return None
    part, where = plain
    flags = {cell.lower() for flag in _FLAGS for cell in CodedCells.of(part.cells.get(flag, ())).words}
    if not flags <= {"0", "1", *_FLAG_WORDS}:
        return None
    if named_columns is None and source.format != "yolo":
        are_fractions = all(
            chunk.min() > -0.5 and chunk.max() < 1.5 for chunk in chain.from_iterable(part.parsed.values())
        )
        if not are_fractions or not all(_fits_yolo([word]) for word in _joined([part], "class").words):
            return None
    return _Cells(named_columns, [part], where, [], [])


def _records(request: ReadRequest, cells: _Cells) -> Records:
    source = request.source
    path = request.path
    side = request.side
    named_columns, parts, where, header_cells, empty_images = cells
    columns = _YOLO[side] if named_columns is None else named_columns
    box_format, sides = box_columns(columns, side, path)

    image = where.file_of_row
    if "image" in columns:
        with_boxes = _joined(parts, "image").map(str.strip)
        names = list(dict.fromkeys([*with_boxes.words, *empty_images]))
        are_ids = side == "prediction" and _are_image_ids(names, header_cells, columns.index("image"))
        images = [ImageInfo(id=int(name)) if are_ids else ImageInfo(name) for name in names]
        image = with_boxes.codes
    else:
        images = images_of_files(request)
    classes = _joined(parts, "class")
    optional = [name for name in _OPTIONAL if any(name in part for part in parts)]
    for part in parts:
        _spell_flags_as_numbers(part, optional)
    coordinates, others = joined_numbers(parts, sides, optional)

    conventions = Conventions(
        "yolo" if named_columns is None else "text",
        file_per_image="image" not in columns,
        omits_empty_images=True,
        merges_repeated_rows=list(filter(None, columns)) == _YOLO[side],  # as in Ultralytics
        digits_are="number" if named_columns is None or source.format == "yolo" else "either",
        map_values="id" if "id" in columns else "position",
    )
    boxes = coordinates.T
    records = Records(
        path, conventions, images, image, class_keys(classes.words), classes.codes, boxes, box_format, where
    )
    records.columns = dict(zip(optional, others, strict=True))
    # No box in pixels is that small. Open Images' header, for one, does not say that its boxes are normalised.
    lowest = records.boxes.min(initial=0.5)
    highest = records.boxes.max(initial=0.5)
    may_be_fractions = source.columns is None and lowest > -0.5 and highest < 1.5
    records.normalised = sides[0].endswith("n") or bool(may_be_fractions and (records.boxes % 1 != 0).any())
    if side == "truth" and all(name in columns for name in IMAGE_SIZE):
        _set_image_sizes(records, parts)
    for code, word in enumerate(classes.words):
        if _NO_CLASS.fullmatch(word):
            place = records.first_with(classes.codes, code)
            raise InputError(f"{place}: {word!r} is not a class: check --{side}-columns")
    is_near = lowest >= -1.5 and highest <= 2.5
    if records.normalised and not is_near and (is_far := (np.abs(records.boxes - 0.5) > 2).any(1)).any():
        raise InputError(f"{where(int(is_far.argmax()))}: the box is not normalised to 0…1: check --{side}-columns")
    if (
        named_columns is None
        and source.format is None
        and len(boxes)
        and not _only_yolo_fits(np.vstack([coordinates, others]), side)
    ):
        raise unknown_order(path, side)
    return records


def _joined(parts: list[Columns], name: str) -> CodedCells:
    return CodedCells.of(*(part.cells[name] for part in parts))


def _holds_yolo_shapes(tables: list[TextTable]) -> bool:
    """Whether there is no header, and the first row that is too long for a box starts like one of YOLO's."""
    if any(table.header for table in tables):
        return False
    longest_box = len(_YOLO["prediction"])
    long_rows = (_values(row) for table in tables for row in table.rows if len(row) > longest_box)
    first = next((cells for cells in long_rows if len(cells) > longest_box), None)
    return first is not None and _fits_yolo(first[:5])


def _values(row: list[str]) -> list[str]:
    return [cell.strip().replace(",", ".") for cell in row if cell.strip()]


def _fits_yolo(cells: list[str]) -> bool:
    """YOLO's rows are a class number and then nothing but fractions."""
    try:
        return float(cells[0]).is_integer() and all(-0.5 < float(cell) < 1.5 for cell in cells[1:])
    except (ValueError, IndexError):
        return False


def _named_columns(request: ReadRequest, tables: list[TextTable]) -> list[str] | None:
    """The columns that the option, a header or RetinaNet's layout gives, or None for YOLO's rows."""
    source = request.source
    if source.columns is not None:
        return columns_of_option(source.columns)
    if source.format == "yolo":
        return None
    columns = columns_of_header(tables, request.side, request.path) or columns_of_retinanet(tables, request.side)
    if columns is not None:
        # Open Images gives its ground truth a confidence, and other tools leave that column empty.
        return ["" if name == "score" and request.side == "truth" else name for name in columns]
    if source.format == "text":
        raise unknown_order(request.path, request.side)
    for table in tables:
        _check_looks_like_yolo(table, request.side)
    return None


def _check_looks_like_yolo(table: TextTable, side: str) -> None:
    for line, row in zip(table.lines[:3], table.rows, strict=False):
        cells = _values(row)
        if not _fits_yolo(cells) or len(cells) != len(_YOLO[side]):
            raise unknown_order(f"{table.path}, line {line}", side)


def _only_yolo_fits(values: NDArray[np.float64], side: str) -> bool:
    """Given `[4 or 5, N]` fractions in file order. A wrong reading of them puts boxes outside the image."""
    is_inside = yolo_shapes.is_inside_image(values[:4].T)
    if side == "truth":  # the other reading is as corners
        return bool(is_inside.mean() > 0.9 or not (values[2:] >= values[:2]).all())
    return bool(is_inside.all() and not yolo_shapes.is_inside_image(values[1:].T).all())  # or with the score first


def _take_empty_images(table: TextTable, columns: list[str]) -> list[str]:
    """Remove the rows that name an image but have no box, and return the names.

    Such a row may have a class that no box has, such as "No finding". With any other class, its box is missing.
    """
    if "image" not in columns:
        return []
    place = columns.index("image")
    about_box = [index for index, name in enumerate(columns) if name not in ("", "image", "class", *IMAGE_SIZE)]
    first = about_box[0]  # one look at this cell settles nearly every row
    bare = {
        number: row[place].strip()
        for number, row in enumerate(table.rows)
        if (len(row) <= first or not row[first].strip())
        and len(row) > place
        and not any(row[index].strip() for index in about_box if index < len(row))
    }
    if bare:
        class_place = columns.index("class")
        classes = ["".join(row[class_place : class_place + 1]).strip() for row in table.rows]
        with_boxes = {name for number, name in enumerate(classes) if name and number not in bare}
        bare = {number: name for number, name in bare.items() if classes[number] not in with_boxes}
        table.keep([number for number in range(len(table.rows)) if number not in bare])
    return [name for name in bare.values() if name]


def _are_image_ids(names: list[str], header_cells: list[str], place: int) -> bool:
    """Whole numbers under the title `image_id` are matched like those of COCO's results: by id or by name."""
    title = "".join(header_cells[place : place + 1])
    return meaning(title, {"imageid": "id"}) == "id" and all(map(_PLAIN_ID.fullmatch, names))


def _set_image_sizes(records: Records, parts: list[Columns]) -> None:
    """Take the sizes from their columns, unless those hold the sides of the boxes, or differ within an image."""
    stated = np.empty((len(records.image), 2))
    for axis, name in enumerate(IMAGE_SIZE):
        cells = _joined(parts, name)
        words = [word.replace(",", ".") for word in cells.words]
        stated[:, axis] = np.array([float(word) if is_number(word) else 0 for word in words])[cells.codes]
    if not np.isfinite(stated).all() or (stated % 1).any():
        return
    if records.box_format == "xyxy":
        box_sides = records.boxes[:, 2:] - records.boxes[:, :2]
        if not records.normalised and 2 * (np.abs(stated - box_sides) <= 1).all(1).sum() > len(stated):
            return
    sizes = np.zeros((len(records.images), 2))
    sizes[records.image] = stated
    if (sizes[records.image] == stated).all():
        for image, (width, height) in zip(records.images, sizes.tolist(), strict=True):
            image.size = known_size(width, height)


def _split_table(table: TextTable, columns: list[str], known_names: Collection[str]) -> tuple[Columns, list[str]]:
    """A table's columns, and the names of its images without boxes."""
    plain = table.plain_columns(_with_last_named(columns), _numeric(columns))
    if plain is not None and not _has_marks(plain, columns):
        check_header(table, columns)
        return plain, []
    empty_images = _take_empty_images(table, columns)
    if table.rows:
        check_header(table, columns)
    marked = [_is_mark(row[-1]) for row in table.rows]
    if "difficult" not in columns and any(marked):
        columns = [*columns, "difficult"]
        table.rows = [row if mark else [*row, "0"] for row, mark in zip(table.rows, marked, strict=True)]
    return table.columns(columns, "class", known_names), empty_images


def _is_mark(cell: str) -> bool:
    """Whether the last cell of a row is the word that only the rows of difficult objects end in."""
    return cell.strip().lower() == "difficult"


def _has_marks(part: Columns, columns: list[str]) -> bool:
    last_cells = part.cells.get(_with_last_named(columns)[-1], ())
    return "difficult" not in columns and any(map(_is_mark, CodedCells.of(last_cells).words))


def _with_last_named(columns: list[str]) -> list[str]:
    """The last column is read even if it is skipped, since it may hold a mark."""
    return [*columns[:-1], columns[-1] or "last"]


def _numeric(columns: list[str]) -> list[str]:
    return [name for name in columns if name not in _WORDS]


def _spell_flags_as_numbers(part: Columns, names: list[str]) -> None:
    for flag in {*_FLAGS}.intersection(names):
        cells = part.cells.get(flag, [""] * len(part.lines))
        part.cells[flag] = [_FLAG_WORDS.get(cell.strip().lower(), cell) for cell in cells]
