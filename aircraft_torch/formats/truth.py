"""The truth of a detection set: its images, classes, boxes and maps."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from aircraft_torch.errors import InputError
from aircraft_torch.formats.files import PathLike, files_in
from aircraft_torch.formats.images import naming_faults, read_map, read_sizes, upright_size
from aircraft_torch.formats.names import IMAGE_SUFFIXES, Lookup, file_stem, loose_image_name, loose_name
from aircraft_torch.formats.readers import read_records
from aircraft_torch.formats.records import ImageInfo, Records
from aircraft_torch.formats.source import Source
from aircraft_torch.functional.boxes import Boxes

MAP_VALUES = ("position", "id", "class")


class Truth:
    """Reads the truth, and finds each image's size, photograph and map.

    Args:
        source: the annotations.
        images: a folder of photographs.
        sizes: a table of image, width and height, for normalised boxes without photographs.
        maps: a folder with a map for each image that has objects.
        map_values: what an object's value in its map is: its `"position"` among its image's objects,
            from 1; the `"id"` that the file states; or its `"class"`. By default it is the id in
            panoptic files and in text rows that have one, and otherwise the position.
        difficult: whether objects that are marked difficult are ignored.

    Attributes:
        label: each row's class number. Classes without numbers of their own are numbered by name.
        class_names: class number -> name.
        declared: whether the classes come from a list, and not just from the objects.
        named: whether the file calls classes by name, and not by number.
    """

    def __init__(
        self,
        source: Source | PathLike,
        images: PathLike | None = None,
        sizes: PathLike | None = None,
        maps: PathLike | None = None,
        map_values: str | None = None,
        difficult: bool = True,
    ) -> None:
        self.source = source if isinstance(source, Source) else Source(source)
        self.records = records = read_records(self.source, "truth")
        if records.kind == "results":
            raise InputError(f"{records.path} is a list of results, not truth: are the two swapped?")
        self.images = records.images
        self._add_sizes_and_paths(images, sizes)
        self.lookup = Lookup(map(str, self.images), loose_image_name)
        self.declared = records.categories is not None
        self.named = any(isinstance(key, str) for key in records.classes)
        self.class_names, self.label = _number_classes(records)
        self.crowd = records.column("crowd", 0) != 0
        self.difficult = (records.column("difficult", 0) != 0) & difficult
        self.boxes = self.place(records, records.image)
        self._maps = None if maps is None else _MapFolder(Path(maps), self.lookup)
        self._stated_ids = map_values == "id" or (
            map_values is None and records.kind in ("panoptic", "text") and "id" in records.extra
        )
        self.map_value = (
            None if maps is None else self._map_values("id" if self._stated_ids else map_values or "position")
        )

    @cached_property
    def rows_of(self) -> list[NDArray[np.int64]]:
        """Each image's rows."""
        image = self.records.image
        return np.split(image.argsort(kind="stable"), np.bincount(image, minlength=len(self.images)).cumsum()[:-1])

    def _add_sizes_and_paths(self, folder: PathLike | None, table: PathLike | None) -> None:
        """Text files say nothing of an image without objects, so there the folder and the table add images."""
        found = (
            []
            if folder is None
            else [ImageInfo(path.name, path=path) for path in files_in(Path(folder), IMAGE_SUFFIXES)]
        )
        listed = [] if table is None else [ImageInfo(name, size=size) for name, size in read_sizes(Path(table)).items()]
        for more in (listed, found):
            lookup, used = Lookup(map(str, more), loose_image_name), set()
            for image in self.images if more else ():
                position = lookup.find(str(image))
                if position is None and str(image) in lookup:
                    raise InputError(f"{table if more is listed else folder}: {lookup.complaint('image', str(image))}")
                if position is not None:
                    image.size, image.path = image.size or more[position].size, more[position].path
                    used.add(position)
            if self.records.kind in ("yolo", "text"):
                self.images += [image for position, image in enumerate(more) if position not in used]
        for image in self.images if folder is not None else ():
            if image.name and self.records.kind in ("coco", "panoptic") and (Path(folder or "") / image.name).is_file():
                image.path = Path(folder or "") / image.name  # a name may hold subfolders

    def size_of(self, index: int) -> tuple[int, int] | None:
        """An image's width and height, from the annotations, the table or the photograph."""
        image = self.images[index]
        if image.size is None and image.path is not None:
            image.size = upright_size(image.path)
        return image.size

    def place(self, records: Records, image: NDArray[np.int64]) -> Boxes:
        """Some records' boxes in pixels, given each row's image in the truth."""
        boxes, box_format = records.boxes, records.box_format
        if records.normalised:
            scale = np.ones((len(self.images), 2))
            for index in np.unique(image).tolist():
                if self.size_of(index) is None:
                    raise InputError(
                        f"{records.path}: the boxes are normalised, and image {self.images[index]} has no known size: "
                        "pass --images with its photograph, or --sizes with a table of image, width, height"
                    )
                scale[index] = self.size_of(index)
            if box_format == "cxcywh":
                boxes, box_format = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]]), "xywh"
            boxes = boxes * np.tile(scale[image], 2)
        return Boxes.measure(torch.from_numpy(boxes), box_format)

    def _map_values(self, kind: str) -> NDArray[np.int64]:
        if kind not in MAP_VALUES:
            raise InputError(f"map values must be one of {', '.join(MAP_VALUES)}, not {kind!r}")
        if kind == "class":
            if not self.declared and self.named:
                raise InputError("a map of classes needs their numbers: pass --truth-names, listing them from value 0")
            return self.label
        if kind == "id":
            ids = self.records.extra.get("id")
            if ids is None or not (np.abs(ids) < 2**53).all() or (ids % 1).any():
                raise InputError(f"{self.records.path} does not state a whole number as the id of every object")
            return ids.astype(np.int64)
        values = np.empty_like(self.label)
        for rows in self.rows_of:
            values[rows] = np.arange(1, len(rows) + 1)
        return values

    def read_image(self, index: int) -> Image.Image:
        """An image's photograph in RGB, turned as its EXIF tag says only if that is how the boxes see it."""
        info = self.images[index]
        if info.path is None:
            raise InputError(f"there is no photograph of image {info}")
        with naming_faults(info.path), Image.open(info.path) as file:
            turn = self.records.normalised or self.size_of(index) != file.size
            image = (
                (ImageOps.exif_transpose(file) or file) if turn and file.format in ("JPEG", "MPO") else file
            ).convert("RGB")
        if info.size is not None and image.size != info.size:
            raise InputError(
                f"{info.path} is {image.width}×{image.height} but is labelled as {info.size[0]}×{info.size[1]}"
            )
        return image

    def map_path(self, index: int) -> Path | None:
        """An image's map. None if there are no maps, or if the image needs none and has none."""
        if self._maps is None:
            return None
        return self._maps.find(self.images[index], required=len(self.rows_of[index]) > 0)

    def read_map(self, index: int) -> Tensor | None:
        """An image's map, checked against the image's size."""
        path = self.map_path(index)
        return None if path is None else read_map(path, self.size_of(index), grey_colours=not self._stated_ids)


def _number_classes(records: Records) -> tuple[dict[int, str], NDArray[np.int64]]:
    names = records.categories
    if names is None and all(isinstance(key, int) for key in records.classes):
        names = {number: str(number) for number in sorted(map(int, records.classes))}
    if names is None:
        spellings = {loose_name(str(key)): str(key) for key in reversed(records.classes)}
        names = dict(enumerate(spellings[key] for key in sorted(spellings)))
    return names, labels_in(records, names)


def labels_in(records: Records, names: dict[int, str]) -> NDArray[np.int64]:
    """Each row's class as a key of `names`, whether the file gives numbers or names."""
    numbers, lookup, labels = list(names), Lookup(names.values()), []
    for code, key in enumerate(records.classes):
        if isinstance(key, int) and key in names and 0 <= key < 2**63:
            labels.append(key)
        elif (position := lookup.find(str(key))) is not None and 0 <= numbers[position] < 2**63:
            labels.append(numbers[position])
        else:
            span = f"{min(names, default=0)} to {max(names, default=0)}"
            cause = (
                lookup.complaint("class", key)
                if isinstance(key, str)
                else f"class {key} is not in the class list ({span})"
            )
            raise InputError(f"{records.first_with(records.label, code)}: {cause}")
    return np.array(labels, np.int64)[records.label]


class _MapFolder:
    """Finds a map that is named like its image, perhaps with an ending such as `_mask`."""

    def __init__(self, folder: Path, images: Lookup) -> None:
        self._folder, self._files = folder, files_in(folder, IMAGE_SUFFIXES)
        self._lookup = Lookup((file.name for file in self._files), loose_image_name)
        self._by_start: dict[str, list[Path]] = defaultdict(list)
        for file in self._files:
            cuts = [] if file.stem in images else [i for i, char in enumerate(file.stem) if char in "_-."]
            starts = [file.stem[:cut] for cut in reversed(cuts)]
            # Cityscapes ends the image's name in _leftImg8bit, and its map of objects in _instanceIds.
            starts += [f"{start}_leftImg8bit" for start in starts if file.stem.endswith("_instanceIds")]
            owner = next((start for start in starts if start in images), None)
            if owner is not None:
                self._by_start[loose_image_name(owner)].append(file)

    def find(self, image: ImageInfo, required: bool) -> Path | None:
        name = image.map_name or str(image)
        position = self._lookup.find(f"{file_stem(name)}.png")
        options = self._by_start.get(loose_image_name(name), []) if position is None else [self._files[position]]
        if len(options) > 1:
            raise InputError(
                f"{self._folder}: {options[0].name} and {options[1].name} could both be the map of image {image}"
            )
        if required and not options:
            raise InputError(f"{self._folder} holds no map for image {image}")
        return options[0] if options else None
