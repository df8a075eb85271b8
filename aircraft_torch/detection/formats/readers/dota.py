"""DOTA's `labelTxt`: a file for each image, with rows of four corners, a class and perhaps a difficulty."""

import re
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path

import numpy as np

from aircraft_torch.detection.formats.readers.rows import Places, images_of_files, plain_columns
from aircraft_torch.detection.formats.records import Conventions, Fields, ReadRequest, Records, class_keys
from aircraft_torch.utils.columns import CodedCells, Columns
from aircraft_torch.utils.files import read_text
from aircraft_torch.utils.text_table import TextTable

_DOTA = Conventions("dota", file_per_image=True, digits_are="either")
_CORNERS = ["x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"]
_COLUMNS = [*_CORNERS, "class", "difficulty"]
_HEADER_LINE = re.compile(r"\s*['\"]?[A-Za-z][A-Za-z_ ]*['\"]?:")  # such as imagesource:GoogleEarth
_DIFFICULTY = re.compile(r"\s*-?[0-9]([.,]0*)?\s*")  # one digit, since a name may end in a number: Boeing 737


def read(request: ReadRequest) -> Records:
    """Any difficulty but 0 makes an object difficult. The devkit gives 2 to objects that a tile's edge cuts."""
    parts, places = _read_files(request)
    classes = CodedCells.of(*(part.cells["class"] for part in parts))
    numbers = np.concatenate([part.numbers(*_CORNERS, "difficulty") for part in parts], axis=1)
    records = Records(
        request.path,
        _DOTA,
        images_of_files(request),
        places.file_of_row,
        class_keys(classes.words),
        classes.codes,
        numbers[:-1].T.copy(),
        "xyxyxyxy",
        places,
        {"difficult": numbers[-1] != 0},
    )
    if request.needs_fields:
        objects = [{"difficult": difficulty} for difficulty in numbers[-1].tolist()]
        records.fields = Fields([_read_header(file) for file in request.files], objects)
    return records


def _read_header(file: Path) -> dict[str, str]:
    """The lines above the rows, such as `imagesource:GoogleEarth`."""
    lines = takewhile(_HEADER_LINE.match, filter(str.strip, read_text(file).split("\n")))
    pairs = (line.split(":", 1) for line in lines)
    return {name.strip(" \t'\""): value.strip(" \t\r'\"") for name, value in pairs}


def _read_files(request: ReadRequest) -> tuple[list[Columns], Places]:
    """Plain files come as one part. The tools that cut images into tiles write such files, without a header."""
    plain = plain_columns(request.files, _COLUMNS, _CORNERS)
    if plain and all(map(_DIFFICULTY.fullmatch, CodedCells.of(plain[0].cells["difficulty"]).words)):
        return [plain[0]], plain[1]
    parts = [_read_file(file, request.known_names) for file in request.files]
    return parts, Places(request.files, [part.lines for part in parts])


def _read_file(file: Path, known_names: Collection[str]) -> Columns:
    table = TextTable(file, len(_COLUMNS) - 1, {}, preamble=_HEADER_LINE)
    table.drop_trailing_blanks()
    for row in table.rows:
        lacks_difficulty = len(row) < len(_COLUMNS) or not _DIFFICULTY.fullmatch(row[-1])
        if lacks_difficulty and len(row) > len(_CORNERS):
            row.append("0")
    return table.columns(_COLUMNS, "class", known_names)
