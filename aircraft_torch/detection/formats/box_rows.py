"""Boxes as rows of text: YOLO's, or any whose columns a header or an option names."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats import box_columns
from aircraft_torch.detection.formats.records import ImageInfo, Records, class_keys
from aircraft_torch.detection.formats.source import Source
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import name_in
from aircraft_torch.utils.text_table import Columns, TextTable, factorise

_OPTIONAL = ("score", "area", "id", "crowd", "difficult")
_FLAG_WORDS = {"true": "1", "yes": "1", "difficult": "1", "false": "0", "no": "0", "": "0"}
_NO_CLASS = re.compile(r"\s*(0?[.,][0-9]*[1-9][0-9]*)?\s*")  # nothing, or a fraction


def read_box_rows(source: Source, files: list[Path], side: str, known_names: Collection[str]) -> Records:
    """Read one file for each image, or one table with an `image` column.

    `side` is "truth" or "prediction", and `known_names` are class names that may hold spaces and numbers.
    """
    path, tables = Path(source.path), [TextTable(file, 5, box_columns.VOCABULARY) for file in files]
    if path.is_file() and not tables[0].rows and not tables[0].header:
        raise InputError(f"{path} is empty")
    kind, columns = _layout(source, tables, side)
    box_format, sides = box_columns.box_sides(columns, side, path)
    blank = [name for table in tables for name in _take_empty_images(table, columns)]
    parts = [_cells(table, columns, known_names) for table in tables]
    starts = np.cumsum([0] + [len(part.lines) for part in parts])
    lines = np.array([line for part in parts for line in part.lines], np.int64)
    where = partial(_place, files, starts, lines)

    if "image" in columns:
        names, image = factorise([cell.strip() for part in parts for cell in part.cells["image"]] + blank)
    else:
        names = [name_in(path, file).removesuffix(file.suffix) for file in files]
        image = np.arange(len(files)).repeat(np.diff(starts))
    words, label = factorise([cell for part in parts for cell in part.cells["class"]])
    optional = [name for name in _OPTIONAL if any(name in part.cells for part in parts)]
    values = np.concatenate([_numbers(part, sides + optional) for part in parts], axis=1)

    images, boxes = [ImageInfo(name) for name in names], values[:4].T.copy()
    records = Records(path, kind, images, image[: starts[-1]], class_keys(words), label, boxes, box_format, where)
    records.normalised, records.extra = sides[0].endswith("n"), dict(zip(optional, values[4:], strict=True))
    records.file_per_image = "image" not in columns
    records.yolo_rows = columns == box_columns.YOLO[side]
    for code, word in enumerate(words):
        if _NO_CLASS.fullmatch(word):
            raise InputError(f"{records.first_with(label, code)}: {word!r} is not a class: check --{side}-columns")
    if records.normalised and (far := (np.abs(boxes - 0.5) > 2).any(1)).any():
        raise InputError(f"{where(int(far.argmax()))}: the box is not normalised to 0…1: check --{side}-columns")
    if kind == "yolo" and source.format is None:
        box_columns.check_only_yolo_fits(values, side, path)
    return records


def _place(files: list[Path], starts: NDArray[np.int64], lines: NDArray[np.int64], row: int) -> str:
    file = files[int(starts.searchsorted(row, "right")) - 1]
    return f"{file}, line {lines[row]}"


def _layout(source: Source, tables: list[TextTable], side: str) -> tuple[str, list[str]]:
    """The kind of file, and its columns."""
    if source.columns is not None:
        return "text", box_columns.stated_columns(source.columns)
    if source.format == "yolo":
        return "yolo", box_columns.YOLO[side]
    for table in tables:
        if table.header:
            columns = box_columns.header_columns(table, side)
            if "image" not in columns and "" in table.header and table.path == Path(source.path):
                raise InputError(f"{table.path}: no column is known to name the image: pass --{side}-columns")
            return "text", columns
    if source.format == "text":
        raise box_columns.order_unknown(Path(source.path), side)
    for table in tables:
        box_columns.check_looks_like_yolo(table, side)
    return "yolo", box_columns.YOLO[side]


def _take_empty_images(table: TextTable, columns: list[str]) -> list[str]:
    """Remove the rows that hold nothing but an image's name, and return the names."""
    if "image" not in columns:
        return []
    place = columns.index("image")
    bare = [len(row) > place and "".join(row).strip() == row[place].strip() for row in table.rows]
    names = [row[place].strip() for row, empty in zip(table.rows, bare, strict=True) if empty]
    table.keep([index for index, empty in enumerate(bare) if not empty])
    return names


def _cells(table: TextTable, columns: list[str], known_names: Collection[str]) -> Columns:
    box_columns.check_header(table, columns)
    marked = [row[-1].strip().lower() == "difficult" for row in table.rows]
    if "difficult" not in columns and any(marked):  # a word at the end of just those rows
        columns = [*columns, "difficult"]
        table.rows = [row if mark else [*row, "0"] for row, mark in zip(table.rows, marked, strict=True)]
    return table.columns(columns, "class", known_names)


def _numbers(part: Columns, names: list[str]) -> NDArray[np.float64]:
    for flag in {"crowd", "difficult"}.intersection(names):
        cells = part.cells.get(flag, [""] * len(part.lines))
        part.cells[flag] = [_FLAG_WORDS.get(cell.strip().lower(), cell) for cell in cells]
    return part.numbers(*names)
