"""What every reader of detection files returns, before images and classes are matched up."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray


@dataclass
class ImageInfo:
    """What is known about an image. Each format gives a different part of it."""

    name: str | None = None
    id: int | str | None = None
    size: tuple[int, int] | None = None  # width, height
    path: Path | None = None
    map_name: str | None = None
    map_paths: tuple[Path, ...] = ()  # the files that could be its map

    def __str__(self) -> str:
        return str(self.id) if self.name is None else self.name


@dataclass
class Records:
    """The boxes of one file or folder, as it states them."""

    path: Path
    kind: str  # coco, panoptic, results, yolo, voc or text
    images: list[ImageInfo]
    image: NDArray[np.int64]  # each row's position in `images`
    classes: list[int] | list[str]  # the distinct class numbers or names
    label: NDArray[np.int64]  # each row's position in `classes`
    boxes: NDArray[np.float64]
    box_format: str
    where: Callable[[int], str]  # a row's place, for messages
    normalised: bool = False
    categories: dict[int, str] | None = None
    placeholder: int | None = None  # a category that is no class: Roboflow lists the project's name as one
    # Optional columns: score, area (NaN where missing), crowd, difficult, id, box_from_mask.
    extra: dict[str, NDArray[Any]] = field(default_factory=dict)
    segmentations: list[msgspec.Raw] | None = None  # each row's, as JSON that is not yet decoded
    file_per_image: bool = False
    yolo_rows: bool = False  # whether found to be YOLO's, or stated by their columns

    @property
    def numbered(self) -> bool:
        """Whether classes are given by number, and not by name."""
        return all(isinstance(key, int) for key in self.classes)

    def column(self, name: str, default: float) -> NDArray[Any]:
        """An optional column, or a constant one."""
        return self.extra[name] if name in self.extra else np.full(len(self.image), default)

    def first_with(self, codes: NDArray[np.int64], code: int) -> str:
        """The place of the first row with some image or label."""
        return self.where(int(np.argmax(codes == code)))

    def select(self, rows: NDArray[np.int64]) -> "Records":
        """The records at some rows, with the same images and classes."""
        return replace(
            self,
            image=self.image[rows],
            label=self.label[rows],
            boxes=self.boxes[rows],
            where=partial(_selected_place, self.where, rows),
            extra={name: column[rows] for name, column in self.extra.items()},
            segmentations=self.segmentations and [self.segmentations[row] for row in rows.tolist()],
        )


def _selected_place(where: Callable[[int], str], rows: NDArray[np.int64], row: int) -> str:
    return where(int(rows[row]))


def class_keys(words: list[str]) -> list[int] | list[str]:
    """Numbers if every word is a whole number, such as `3` or `3.0`, and otherwise names."""
    names = [unicodedata.normalize("NFC", word.strip()) for word in words]
    try:
        numbers = [float(word.replace(",", ".")) for word in words]
    except ValueError:
        return names
    return [int(n) for n in numbers] if all(n.is_integer() for n in numbers) else names
