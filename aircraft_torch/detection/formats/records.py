"""What a reader is given, and what it returns."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.source import Source
from aircraft_torch.errors import InputError
from aircraft_torch.utils.columns import factorise
from aircraft_torch.utils.folders import FileList
from aircraft_torch.utils.names import Lookup


class ReadRequest(NamedTuple):
    """The argument of every reader."""

    source: Source
    path: Path
    files: FileList  # `path` itself, or the files of the format inside it
    side: str  # "truth" or "prediction", as in the names of the options
    known_names: Collection[str]  # class names, which may hold spaces and numbers
    content: bytes | None = None  # COCO JSON that is in memory; `path` then only names it in messages
    needs_masks: bool = False  # the segmentations will be decoded, so a reader may do that while it reads them
    needs_fields: bool = False  # the reader should set `Records.fields`, if its format has any


class Fields(NamedTuple):
    """What the files say beyond boxes and classes, as a mapping from name to value for each image, object and class."""

    images: Sequence[Mapping[str, Any]] = ()  # in the order of `Records.images`, as the reader returns them
    objects: Sequence[Mapping[str, Any]] = ()  # in the order of the rows
    classes: Mapping[int, Mapping[str, Any]] = {}  # by the keys of `Records.class_list`


class Conventions(NamedTuple):
    """Everything in which formats differ once they are read."""

    name: str  # two sides with the same name are taken to number their classes in the same way
    is_results: bool = False  # can only be predictions, and the names of its images may have lost their folders
    file_per_image: bool = False
    omits_empty_images: bool = False  # so --images and --sizes add images
    mixes_splits: bool = False  # one folder usually holds the annotations of all splits
    merges_repeated_rows: bool = False  # identical rows are one object
    counts_classes_from_zero: bool = True  # otherwise a class list needs `first_class`
    digits_are: Literal["number", "name", "either"] = "number"  # the meaning of a class that is written "10"
    map_values: str = "position"  # the default of --map-values


@dataclass(slots=True)
class ImageInfo:
    """What is known about an image. Each format gives a different part of it."""

    name: str | None = None
    id: int | str | None = None
    size: tuple[int, int] | None = None  # width, height
    path: str | None = None  # in the folder of --images; see `FileList` on why it is no `Path`
    name_in_table: str | None = None  # of --sizes
    map_name: str | None = None
    map_paths: tuple[Path, ...] = ()  # the files that could be its map
    ignored_regions: NDArray[np.float64] | None = None  # [K, 4] corners; this and the next two are `AnnotationGaps`
    neg_category_ids: list[int] | None = None
    not_exhaustive_category_ids: list[int] | None = None

    def __str__(self) -> str:
        return str(self.id) if self.name is None else self.name


@dataclass
class Records:
    """The N boxes of one file or folder."""

    path: Path
    conventions: Conventions
    images: list[ImageInfo]
    image: NDArray[np.int64]  # [N] positions in `images`
    classes: list[int] | list[str]  # the distinct class numbers or names
    label: NDArray[np.int64]  # [N] positions in `classes`
    boxes: NDArray[np.float64]  # [N, 4], or [N, 8] if `box_format` is "xyxyxyxy"; in any memory order
    box_format: str
    where: Callable[[int], str]  # a row's place in the files, for messages
    # Optional [N] columns: score, area (NaN where missing), crowd, difficult, id, box_from_mask,
    # truncation, occlusion, object_index (the row as it was read).
    columns: dict[str, NDArray[Any]] = field(default_factory=dict)
    normalised: bool = False
    class_list: dict[int, str] | None = None
    placeholder: int | None = None  # an entry of the class list that is no class, such as Roboflow's project name
    # Classes beside the class list, which predictions may have although they never have objects.
    unscored_classes: dict[int, str] = field(default_factory=dict)
    segmentations: Sequence[msgspec.Raw] | None = None  # [N] as in COCO's JSON, and `normalised` like the boxes
    class_frequencies: dict[int, str] = field(default_factory=dict)  # by the keys of `class_list`
    split_files: Sequence[Path] = ()  # files that may each list the images of one split
    left_out: dict[str, int] = field(default_factory=dict)  # how many shapes of each kind are not rows
    fields: Fields = field(default_factory=Fields)

    @property
    def numbered(self) -> bool:
        """Whether classes are given by number, and not by name."""
        return all(isinstance(key, int) for key in self.classes)

    @property
    def class_number(self) -> NDArray[np.int64]:
        """`[N]` class numbers, if `numbered`."""
        return np.array(self.classes, np.int64)[self.label]

    @property
    def is_rotated(self) -> bool:
        """Whether the boxes are quadrilaterals."""
        return self.box_format == "xyxyxyxy"

    def rows_by_image(self) -> list[NDArray[np.int64]]:
        """Each image's rows."""
        ends = np.bincount(self.image, minlength=len(self.images)).cumsum()
        return np.split(self.image.argsort(kind="stable"), ends[:-1])

    def repeated_rows(self) -> NDArray[np.int64]:
        """The rows that equal an earlier one of their image in class and shape, if `numbered`."""
        # Sorting whole rows is slow, so a hash of image and place (with arbitrary factors) rules out most first.
        key = self.image + self.boxes[:, 0] / np.pi + self.boxes[:, 1] / np.e
        ordered = np.sort(key)
        candidates = np.flatnonzero(np.isin(key, ordered[1:][ordered[1:] == ordered[:-1]]))
        some = self._of_rows(candidates)
        rows = np.column_stack([some.image, some.class_number, some.boxes])
        if some.segmentations:  # different polygons may have one box
            rows = np.column_stack([rows, factorise(list(map(bytes, some.segmentations)))[1]])
        return np.delete(candidates, np.unique(rows, axis=0, return_index=True)[1])

    def column(self, name: str, default: float) -> NDArray[Any]:
        """An optional column, or a constant one."""
        return self.columns[name] if name in self.columns else np.full(len(self.image), default)

    def first_with(self, codes: NDArray[np.int64], code: int) -> str:
        """The place of the first row with some image or label."""
        return self.where(int(np.argmax(codes == code)))

    def numbered_by(self, class_list: dict[int, str]) -> "Records":
        """The same records with each class as a key of a class list, whether it was a number or a name."""
        keys = list(class_list)
        lookup = Lookup(class_list.values())
        numbers = []
        for code, key in enumerate(self.classes):
            position = lookup.find(key) if isinstance(key, str) else None
            number = key if position is None else keys[position]
            if isinstance(number, str):
                raise InputError(f"{self.first_with(self.label, code)}: {lookup.why_not_found('class', number)}")
            if number not in class_list:
                span = f" ({min(keys)} to {max(keys)})" if keys else ""
                raise InputError(f"{self.first_with(self.label, code)}: class {key} is not in the class list{span}")
            if not 0 <= number < 2**63:
                raise InputError(f"{self.first_with(self.label, code)}: the class number {number} is out of range")
            numbers.append(number)
        return replace(self, classes=numbers)

    def of_images(self, is_kept: NDArray[np.bool_]) -> "Records":
        """The records of some of the images."""
        kept = self._of_rows(np.flatnonzero(is_kept[self.image]))
        images = [self.images[position] for position in np.flatnonzero(is_kept)]
        return replace(kept, images=images, image=(is_kept.cumsum() - 1)[kept.image])

    def of_classes(self, is_kept: NDArray[np.bool_]) -> "Records":
        """The records of some of the `classes`."""
        kept = self._of_rows(np.flatnonzero(is_kept[self.label]))
        classes: list[Any] = [self.classes[code] for code in np.flatnonzero(is_kept)]
        return replace(kept, classes=classes, label=(is_kept.cumsum() - 1)[kept.label])

    def _of_rows(self, rows: NDArray[np.int64]) -> "Records":
        return replace(
            self,
            image=self.image[rows],
            label=self.label[rows],
            boxes=self.boxes[rows],
            where=partial(_selected_place, self.where, rows),
            columns={name: column[rows] for name, column in self.columns.items()},
            segmentations=self.segmentations and [self.segmentations[row] for row in rows.tolist()],
        )


def _selected_place(where: Callable[[int], str], rows: NDArray[np.int64], row: int) -> str:
    return where(int(rows[row]))


def as_segmentations(polygons: Iterable[list[float]]) -> list[msgspec.Raw]:
    """One polygon for each row, as `Records.segmentations` holds them. An empty one stands for none."""
    return [msgspec.Raw(msgspec.json.encode([polygon] if polygon else [])) for polygon in polygons]


def known_size(width: float | None, height: float | None) -> tuple[int, int] | None:
    """`ImageInfo.size`. Labelling tools write 0 or nothing when they do not know it."""
    if width is None or height is None or not (1 <= width < 2**31 and 1 <= height < 2**31):
        return None
    return int(width), int(height)


def class_keys(words: list[str]) -> list[int] | list[str]:
    """Numbers if every word is a whole number, such as `3` or `3.0`, and otherwise names."""
    names = [unicodedata.normalize("NFC", word.strip()) for word in words]
    try:
        numbers = [float(word.replace(",", ".")) for word in words]
    except ValueError:
        return names
    return [int(n) for n in numbers] if all(n.is_integer() for n in numbers) else names
