"""Boxes as rows of text: YOLO's, or any whose columns a header or an option names."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.errors import InputError
from aircraft_torch.formats.records import ImageInfo, Records, class_keys
from aircraft_torch.formats.source import Source
from aircraft_torch.formats.table import Columns, TextTable, column_name, factorise

_BOXES = {"xyxy": ("x1", "y1", "x2", "y2"), "xywh": ("x", "y", "w", "h"), "cxcywh": ("cx", "cy", "w", "h")}
_SPELLINGS = {
    "image": "imageid imagename img file filename",
    "class": "label classid classname category categoryid name cls",
    "score": "conf confidence probability",
    "x1": "xmin left",
    "y1": "ymin top",
    "x2": "xmax right",
    "y2": "ymax bottom",
    "w": "width",
    "h": "height",
    "cx": "xc xcenter xcentre centerx",
    "cy": "yc ycenter ycentre centery",
    "crowd": "iscrowd",
    "id": "objectid",
    "area": "pixels",
    "difficult": "",
    "x": "",
    "y": "",
    **{f"{side}n": "" for sides in _BOXES.values() for side in sides},  # normalised by the image's size
}
_VOCABULARY = {word: name for name, words in _SPELLINGS.items() for word in (name, *words.split())}
_YOLO = ["class", "cxn", "cyn", "wn", "hn"]
_FLAG_WORDS = {"true": "1", "yes": "1", "difficult": "1", "false": "0", "no": "0", "": "0"}


def read_box_rows(source: Source, files: list[Path], side: str, known_names: Collection[str]) -> Records:
    """Read one file for each image, or one table with an `image` column.

    `side` is "truth" or "prediction", and `known_names` are class names that may hold spaces and numbers.
    """
    path, scored = Path(source.path), side == "prediction"
    tables = [TextTable(file, 5, _VOCABULARY) for file in files]
    stated = None if source.columns is None else _parse_columns(source.columns)
    yolo = stated is None and source.format != "text" and not any(table.header for table in tables)
    if yolo and source.format is None:
        _check_is_yolo(tables, side)
    usual = (
        stated or ([*_YOLO, "score"] if scored else _YOLO)
        if yolo or stated
        else next((t.header for t in tables if t.header), None)
    )
    if usual is None:
        raise _order_unknown(path, side)
    usual = _settle_names(usual)
    box_format, sides = _box_columns(usual, ["class", "score"] if scored else ["class"], path)

    parts = [_columns(table, usual, stated, known_names) for table in tables]
    rows = [(part, row) for part in parts for row in range(len(part.lines))]
    numeric = [
        *sides,
        *(name for name in ("score", "area", "id", "crowd", "difficult") if any(name in p.cells for p in parts)),
    ]
    values = np.concatenate([_numbers(part, numeric) for part in parts], axis=1)
    words, label = factorise([cell for part in parts for cell in part.cells["class"]])
    images, image = _images(parts, by_column="image" in usual)

    def where(row: int) -> str:
        part, index = rows[row]
        return f"{part.path}, line {part.lines[index]}"

    for code, word in enumerate(words):
        if not word.strip() or re.fullmatch(r"\s*0?[.,][0-9]*[1-9][0-9]*\s*", word):
            raise InputError(f"{where(int(np.argmax(label == code)))}: {word!r} is not a class: check --{side}-columns")
    records = Records(
        path,
        "yolo" if yolo else "text",
        images,
        image,
        class_keys(words),
        label,
        values[:4].T.copy(),
        box_format,
        where,
    )
    records.normalised, records.extra = sides[0].endswith("n"), dict(zip(numeric[4:], values[4:], strict=True))
    if records.normalised and (far := np.abs(records.boxes - 0.5).max(1, initial=0) > 2).any():
        raise InputError(f"{where(int(far.argmax()))}: the box is not normalised to 0…1: check --{side}-columns")
    if yolo and scored and source.format is None:
        _check_score_is_last(values, path)
    return records


def _order_unknown(path: Path, side: str) -> InputError:
    score = " score" if side == "prediction" else ""
    return InputError(
        f"{path}: the order of the columns cannot be known: pass --{side}-columns, such as 'class{score} x1 y1 x2 y2' "
        f"or 'class{score} x y w h' in pixels, or 'class{score} cxn cyn wn hn' in 0…1; or --{side}-format yolo for "
        f"'class cxn cyn wn hn{score}'"
    )


def _check_is_yolo(tables: list[TextTable], side: str) -> None:
    """Only YOLO's rows are a class number and then nothing but fractions."""
    width = 6 if side == "prediction" else 5
    for table in tables:
        for line, row in zip(table.lines[:3], table.rows, strict=False):
            cells = [cell.strip().replace(",", ".") for cell in row if cell.strip()]
            try:
                fits = float(cells[0]).is_integer() and all(-0.5 < float(cell) < 1.5 for cell in cells[1:])
            except (ValueError, IndexError):
                fits = False
            if fits and len(cells) > 6:
                raise InputError(
                    f"{table.path}, line {line}: this is a polygon, a rotated box or a pose, not a YOLO box"
                )
            if not fits or len(cells) != width:
                raise _order_unknown(Path(f"{table.path}, line {line}"), side)


def _check_score_is_last(values: NDArray[np.float64], path: Path) -> None:
    """Tools put the confidence second or last. The wrong reading throws boxes out of the image."""

    def inside(boxes: NDArray[np.float64]) -> bool:
        return bool((np.abs(boxes[:2] - 0.5) + boxes[2:] / 2 <= 0.51).all())

    if values.size and (not inside(values[:4]) or inside(values[1:5])):
        raise _order_unknown(path, "prediction")


def _parse_columns(columns: str | Sequence[str]) -> list[str]:
    words = re.split(r"[\s,]+", columns.strip()) if isinstance(columns, str) else list(columns)
    for word in words:
        if word != "-" and column_name(word) not in _VOCABULARY:
            raise InputError(f"{word!r} is not a column: use {', '.join(_SPELLINGS)}, or - to skip one")
    return _settle_names([_VOCABULARY.get(column_name(word), "") for word in words])


def _settle_names(names: list[str]) -> list[str]:
    """Beside both corners, a width and height are the image's. Beside them alone, left and top are x and y."""
    renamed = {"w": "", "h": ""} if "x2" in names else {"x1": "x", "y1": "y"}
    return [renamed.get(name, name) for name in names]


def _box_columns(names: list[str], required: list[str], path: Path) -> tuple[str, list[str]]:
    for name in required:
        if name not in names:
            raise InputError(f"{path}: there is no {name} column")
    for box_format, sides in _BOXES.items():
        for ending in ("", "n"):
            if all(side + ending in names for side in sides):
                return box_format, [side + ending for side in sides]
    raise InputError(f"{path}: the columns hold no box: x1 y1 x2 y2, x y w h or cx cy w h, each with n if normalised")


def _columns(table: TextTable, usual: list[str], stated: list[str] | None, known_names: Collection[str]) -> Columns:
    names = usual
    if table.header:
        header = _settle_names(table.header)
        if stated is None and {*header} - {""} == {*usual} - {""}:
            names = header
        elif any(
            ours and theirs and ours.removesuffix("n") != theirs.removesuffix("n")
            for ours, theirs in zip(usual, header, strict=False)
        ):
            raise InputError(
                f"{table.path}: its header says {' '.join(filter(None, header))}, not {' '.join(filter(None, usual))}"
            )
    if "difficult" not in names and any(row[-1].strip().lower() == "difficult" for row in table.rows):
        names = [*names, "difficult"]  # a word at the end of just those rows
        for row in table.rows:
            row += [] if row[-1].strip().lower() == "difficult" else ["0"]
    return table.columns(names, "class", known_names)


def _numbers(part: Columns, names: list[str]) -> NDArray[np.float64]:
    for flag in {"crowd", "difficult"}.intersection(names):
        part.cells[flag] = [
            _FLAG_WORDS.get(cell.strip().lower(), cell) for cell in part.cells.get(flag, [""] * len(part.lines))
        ]
    return part.numbers(*names)


def _images(parts: list[Columns], by_column: bool) -> tuple[list[ImageInfo], NDArray[Any]]:
    if by_column:
        names, image = factorise([cell.strip() for part in parts for cell in part.cells["image"]])
        return [ImageInfo(name) for name in names], image
    return [ImageInfo(part.path.stem) for part in parts], np.arange(len(parts)).repeat(
        [len(part.lines) for part in parts]
    )
