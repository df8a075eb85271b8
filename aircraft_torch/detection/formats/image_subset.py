"""The images that `--only` names."""

import os
from collections.abc import Iterable
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.records import ImageInfo
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike, read_text
from aircraft_torch.utils.folders import files_in
from aircraft_torch.utils.names import IMAGE_SUFFIXES, ImageLookup, Lookup, names_or_numbers


def read_image_list(only: PathLike | Iterable[str | int | PathLike]) -> list[str | int]:
    """Names or ids, from a sequence, a file with one on each line, or a folder of images."""
    entries: list[str | int]
    if not isinstance(only, str | os.PathLike):
        entries = names_or_numbers(only, "the images to score")
    elif Path(only).is_dir():
        entries = [str(file) for file in files_in(Path(only).resolve(), IMAGE_SUFFIXES)]
    elif Path(only).is_file() and not str(only).lower().endswith(IMAGE_SUFFIXES):
        entries = [line.strip() for line in read_text(Path(only)).splitlines() if line.strip()]
    else:
        raise InputError(f"--only needs a folder of images, or a file with one name on each line, and {only} is not")
    if not entries:
        raise InputError("--only names no images")
    return entries


def find_listed(
    entries: list[str | int], images: list[ImageInfo], images_by: str | None, among: NDArray[np.bool_] | None = None
) -> NDArray[np.bool_]:
    """Which of the ground truth's images a list holds, of all or `among` some. Integers are ids, if there are ids."""
    if among is not None:
        is_listed = np.zeros(len(images), bool)
        is_listed[among] = find_listed(entries, list(compress(images, among)), images_by)
        return is_listed
    ids = {str(image.id): position for position, image in enumerate(images) if image.id is not None}
    lookup = ImageLookup(map(str, images))
    by_id = [ids.get(str(entry)) for entry in entries]
    by_name = [lookup.find(str(entry)) for entry in entries]
    if ids and all(isinstance(entry, int) for entry in entries):
        positions = by_id
    elif None not in by_id and None not in by_name and {*by_id} != {*by_name}:
        if images_by is None:
            raise InputError("--only lists numbers that could be ids or file names: pass --images-by id or name")
        positions = by_id if images_by == "id" else by_name
    elif all(isinstance(entry, str) for entry in entries):
        positions = by_id if by_id.count(None) < by_name.count(None) else by_name
    else:
        positions = [
            by_id[row] if ids and isinstance(entry, int) else by_name[row] for row, entry in enumerate(entries)
        ]
    if None in positions:
        entry = entries[positions.index(None)]
        if ids and (positions is by_id or isinstance(entry, int)):
            raise InputError(f"--only: {Lookup(ids).why_not_found('image id', str(entry))}")
        raise InputError(f"--only: {lookup.why_not_found('image', str(entry))}")
    return np.isin(np.arange(len(images)), np.array(positions, np.int64))
