"""What every reader of detection files returns, before images and classes are matched up."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
    # Optional columns: score, area (NaN where missing), crowd, difficult, id.
    extra: dict[str, NDArray[Any]] = field(default_factory=dict)
    # Counts the pixels of the segmentations in the rows of a mask; NaN for the other rows.
    count_masks: Callable[[NDArray[np.bool_]], NDArray[np.float64]] | None = None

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


def class_keys(words: list[str]) -> list[int] | list[str]:
    """Numbers if every word is a whole number, such as `3` or `3.0`, and otherwise names."""
    try:
        numbers = [float(word.replace(",", ".")) for word in words]
    except ValueError:
        return [word.strip() for word in words]
    return [int(n) for n in numbers] if all(n.is_integer() for n in numbers) else [word.strip() for word in words]
