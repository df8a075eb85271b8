"""Which column of a row of text is which: from an option, from a header, or because only YOLO's order fits."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.errors import InputError
from aircraft_torch.utils.text_table import TextTable, meaning, vocabulary

_BOXES = {"xyxy": ("x1", "y1", "x2", "y2"), "xywh": ("x", "y", "w", "h"), "cxcywh": ("cx", "cy", "w", "h")}
_SIDES = dict.fromkeys(side for sides in _BOXES.values() for side in sides)
_SPELLINGS = {
    "image": "imageid imagename imagepath img file filename filepath path",
    "class": "label labelname classid classname category categoryid name cls",
    "score": "conf confidence probability",
    **dict.fromkeys(_SIDES, ""),
    "x1": "xmin left",
    "y1": "ymin top",
    "x2": "xmax right",
    "y2": "ymax bottom",
    "w": "width",
    "h": "height",
    "cx": "xc xcenter xcentre centerx",
    "cy": "yc ycenter ycentre centery",
    **{f"{side}n": "" for side in _SIDES},  # normalised by the image's size
    "area": "pixels",
    "id": "objectid",
    "crowd": "iscrowd isgroupof ignore",
    "difficult": "",
}
VOCABULARY = vocabulary(_SPELLINGS)
YOLO = {"truth": ["class", "cxn", "cyn", "wn", "hn"], "prediction": ["class", "cxn", "cyn", "wn", "hn", "score"]}


def order_unknown(where: Path | str, side: str) -> InputError:
    """The error that asks for the option."""
    score = " score" if side == "prediction" else ""
    return InputError(
        f"{where}: the meaning of the columns cannot be known: pass --{side}-columns, such as "
        f"'class{score} x1 y1 x2 y2', 'class{score} x y w h' from the corner, or 'class{score} cxn cyn wn hn' from "
        f"the centre and in 0…1; or --{side}-format yolo for 'class cxn cyn wn hn{score}'"
    )


def stated_columns(columns: str | Sequence[str]) -> list[str]:
    """The columns that an option names."""
    words = re.split(r"[\s,]+", columns.strip()) if isinstance(columns, str) else list(columns)
    for word in words:
        if word != "-" and not meaning(word, VOCABULARY):
            raise InputError(f"{word!r} is not a column: use {', '.join(_SPELLINGS)}, or - to skip one")
    return _settled([meaning(word, VOCABULARY) for word in words])


def header_columns(table: TextTable, side: str) -> list[str]:
    """The columns that a header names. A bare x is the corner in some tools and the centre in others."""
    header = table.header or []
    if "x" in header or "xn" in header:
        raise order_unknown(table.path, side)
    return _settled(header)


def check_header(table: TextTable, columns: list[str]) -> None:
    """A header may be vaguer than the columns in use, but must not contradict them."""
    for ours, theirs in zip(columns, table.header or (), strict=False):
        options = {theirs, f"{theirs}n", f"c{theirs}", f"c{theirs}n", theirs.removesuffix("1"), f"{theirs[:1]}n"}
        if ours and theirs and ours not in options:
            raise InputError(f"{table.path}: its header says {theirs} where the columns in use say {ours}")


def _settled(names: list[str]) -> list[str]:
    """Beside both corners, a width and height are the image's. Beside them alone, left and top are x and y."""
    renamed = {"w": "", "h": ""} if "x2" in names else {"x1": "x", "y1": "y"}
    return [renamed.get(name, name) for name in names]


def box_sides(columns: list[str], side: str, path: Path) -> tuple[str, list[str]]:
    """The box format and its four columns, once it is checked that all required columns are there."""
    for name in {"class", "score"}.intersection(YOLO[side]).difference(columns):
        raise InputError(f"{path}: there is no {name} column: name the columns with --{side}-columns")
    for box_format, sides in _BOXES.items():
        for ending in ("", "n"):
            if all(name + ending in columns for name in sides):
                return box_format, [name + ending for name in sides]
    raise InputError(f"{path}: the columns hold no box: x1 y1 x2 y2, x y w h or cx cy w h, each with n if normalised")


def check_looks_like_yolo(table: TextTable, side: str) -> None:
    """YOLO's rows are a class number and then nothing but fractions."""
    for line, row in zip(table.lines[:3], table.rows, strict=False):
        cells, where = [cell.strip().replace(",", ".") for cell in row if cell.strip()], f"{table.path}, line {line}"
        try:
            fits = float(cells[0]).is_integer() and all(-0.5 < float(cell) < 1.5 for cell in cells[1:])
        except (ValueError, IndexError):
            fits = False
        if fits and len(cells) > 6:
            raise InputError(f"{where}: this is a polygon, a rotated box or a pose: export boxes, or COCO JSON")
        if not fits or len(cells) != len(YOLO[side]):
            raise order_unknown(where, side)


def check_only_yolo_fits(values: NDArray[np.float64], side: str, path: Path) -> None:
    """Given `[4 or 5, N]` fractions in file order. A wrong reading of them throws boxes out of the image."""

    def inside(boxes: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.asarray((np.abs(boxes[:2] - 0.5) + boxes[2:] / 2 <= 0.51).all(0))

    if not values.size:
        return
    if side == "truth":  # they might be corners
        fits = inside(values).mean() > 0.9 or not (values[2:] >= values[:2]).all()
    else:  # the score might be second
        fits = inside(values[:4]).all() and not inside(values[1:]).all()
    if not fits:
        raise order_unknown(path, side)
