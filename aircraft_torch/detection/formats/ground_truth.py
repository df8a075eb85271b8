"""The ground truth of a detection set: its images, classes, objects and maps."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from aircraft_torch.detection.formats import image_files
from aircraft_torch.detection.formats.fields import FileFields
from aircraft_torch.detection.formats.projects.project import Split
from aircraft_torch.detection.formats.read import read_records
from aircraft_torch.detection.formats.records import ImageInfo, Records
from aircraft_torch.detection.formats.shapes import rotated_boxes, upright_boxes
from aircraft_torch.detection.formats.source import MAP_VALUES, Source
from aircraft_torch.detection.instances import Instances
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike
from aircraft_torch.utils.folders import name_in
from aircraft_torch.utils.images import read_image, read_map, upright_size
from aircraft_torch.utils.names import loose_name


class GroundTruth:
    """Reads ground-truth files. The arguments are those of `evaluate_detection_files`, and a project's `Split`.

    Attributes:
        source: the files, and how they were read.
        records: the objects, whose classes are keys of `class_names`.
        class_names: number -> name. Classes that the files only name are numbered in alphabetical order.
        has_class_list: the classes come from a list, and not just from the objects.
        has_named_classes: the files call classes by name, and not by number.
        is_one_split: the files are one split of a project.
        remarks: sentences on where the files were found.
        fields: what the files say beyond boxes and classes.
    """

    def __init__(
        self,
        source: Source | PathLike,
        images: PathLike | None = None,
        sizes: PathLike | None = None,
        maps: PathLike | None = None,
        map_values: str | None = None,
        difficult: bool = True,
        split: Split | None = None,
    ) -> None:
        if map_values is not None and maps is None:
            raise InputError("map values were given without maps")
        source = source if isinstance(source, Source) else Source(source)
        read = partial(read_records, source, "truth", among=None if split is None else split.label_files)
        records = read()
        records.columns["object_index"] = np.arange(len(records.image))
        if records.conventions.is_results:
            raise InputError(f"{records.path} holds results: are the ground truth and the predictions swapped?")
        self._images_in_labels = len(records.images)
        self._has_folder_of_images = images is not None
        if split is not None and split.image_files is not None:
            image_files.add_split_images(records, split.image_files, use_files=images is None)
        elif split is not None and images is None:
            images = split.images
        if sizes is not None:
            image_files.find_sizes(records, Path(sizes))
        if images is not None:
            image_files.find_images(records, Path(images), maps)
        if maps is not None:
            image_files.find_maps(records.images, Path(maps), images)

        self.source = source
        self.class_names = _class_names(records)
        self.has_class_list = records.class_list is not None
        self.has_named_classes = not records.numbered
        self.first_class = source.first_class if isinstance(source.first_class, int) else 0
        self.records = records.numbered_by(self.class_names)
        self.maps = None if maps is None else Path(maps)
        self._map_values = map_values or records.conventions.map_values
        self._ignores_difficult = difficult
        self.is_one_split = split is not None
        self.remarks: list[str] = []
        self._dropped: Counter[str] = Counter(records.left_out)
        self.fields = FileFields(
            partial(read, needs_fields=True),
            len(records.image),
            self.images,
            np.arange(len(self.images)),
            None if images is None else Path(images),
            None if sizes is None else Path(sizes),
        )

    @property
    def images(self) -> list[ImageInfo]:
        """The images that are scored."""
        return self.records.images

    @property
    def listed_classes(self) -> dict[int, str]:
        """`class_names` without a placeholder."""
        return {number: name for number, name in self.class_names.items() if number != self.records.placeholder}

    @property
    def listings(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which images the folder of images holds, and which the table of sizes. Only what the user gave counts."""
        in_folder = np.array([image.path is not None for image in self.images], bool) & self._has_folder_of_images
        return in_folder, np.array([image.name_in_table is not None for image in self.images], bool)

    @property
    def unlabelled_images(self) -> list[ImageInfo]:
        """The images that only a folder, a list or a table of sizes names."""
        return list(compress(self.images, self.fields.image_index >= self._images_in_labels))

    def keep_images(self, is_kept: NDArray[np.bool_], is_subset: bool = False) -> None:
        """Drop all other images with their objects. They are of other splits, or else outside the user's subset."""
        self._dropped["images_outside_the_subset" if is_subset else "images_of_other_splits"] += int((~is_kept).sum())
        if is_subset:
            self._dropped["objects_of_other_images"] += int((~is_kept[self.records.image]).sum())
        self.records = self.records.of_images(is_kept)
        self.fields = replace(self.fields, images=self.images, image_index=self.fields.image_index[is_kept])
        for cached in ("objects", "rows_of"):
            vars(self).pop(cached, None)

    def left_out(self, drop_repeated: bool) -> dict[str, int]:
        """How many images and rows were dropped, if any were."""
        counts = {
            **self._dropped,
            "repeated_label_rows": int(self.objects.columns["repeated"].sum()) if drop_repeated else 0,
        }
        return {kind: count for kind, count in counts.items() if count}

    @cached_property
    def objects(self) -> Instances:
        """The rows of `records`. They are built on first use, since images of other splits may have no size."""
        records = self.records
        is_repeated = np.zeros(len(records.image), bool)
        if records.conventions.merges_repeated_rows:
            is_repeated[records.repeated_rows()] = True
        columns = {
            "iscrowd": records.column("crowd", 0) != 0,
            "difficult": (records.column("difficult", 0) != 0) & self._ignores_difficult,
            "repeated": is_repeated,
            "object_index": records.columns["object_index"],
        }
        if self.maps is not None:
            columns["map_value"] = self._values_in_maps()
        return self.instances(records, columns)

    @cached_property
    def rows_of(self) -> list[NDArray[np.int64]]:
        """Each image's rows."""
        return self.records.rows_by_image()

    def instances(self, records: Records, columns: dict[str, NDArray[np.generic]], rotated: bool = False) -> Instances:
        """Records that have the images and class numbers of this ground truth, as tensors with boxes in pixels."""
        if records.normalised:
            self.read_sizes(records)
        boxes = rotated_boxes(records) if rotated else upright_boxes(records)
        image = torch.from_numpy(records.image.astype(np.int32))
        tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
        return Instances(image, torch.from_numpy(records.class_number), boxes, tensors)

    def lacks_sizes(self, records: Records) -> bool:
        """Whether some records are normalised, and nothing tells the size of any image."""
        is_needed = records.normalised and len(records.image) > 0
        return is_needed and not any(image.size or image.path for image in self.images)

    def require_sizes(self, predictions: Iterable[Records]) -> None:
        """Ask for the sizes of the images if either side `lacks_sizes`."""
        for records in (self.records, *predictions):
            if self.lacks_sizes(records):
                raise _unknown_size(records, records.images[records.image[0]])

    def read_sizes(self, records: Records) -> None:
        """Call `size_of` for the images on which some records have rows. Normalised ones need all those sizes."""
        for index in np.flatnonzero(np.bincount(records.image)).tolist():
            if self.size_of(index) is None and records.normalised:
                raise _unknown_size(records, self.images[index])

    def _values_in_maps(self) -> NDArray[np.int64]:
        label = self.records.class_number
        if self._map_values not in MAP_VALUES:
            raise InputError(f"map values must be one of {', '.join(MAP_VALUES)}, not {self._map_values!r}")
        if self._map_values == "position":
            values = np.empty_like(label)
            for rows in self.rows_of:
                values[rows] = np.arange(1, len(rows) + 1)
            return values
        if self._map_values == "id":
            ids = self.records.column("id", np.nan)
            if not (np.abs(ids) < 2**53).all() or (ids % 1).any():
                raise InputError(f"{self.records.path} does not state a whole number as the id of every object")
            return ids.astype(np.int64)
        if self.has_named_classes and not self.has_class_list:
            raise InputError("a map of classes needs their numbers: pass --truth-names, listing them from value 0")
        if self._map_values == "class" and (label == 0).any():
            raise InputError(
                "some objects are of class 0, which in most maps is the background: pass --map-values class+1 if "
                "the maps count classes from 1, or class+0 if 0 really is that class"
            )
        return label + 1 if self._map_values == "class+1" else label

    def size_of(self, index: int) -> tuple[int, int] | None:
        """An image's width and height, from the annotations, the table or its file."""
        image = self.images[index]
        if image.size is None and image.path is not None:
            image.size = upright_size(image.path)
        return image.size

    def read_image(self, index: int) -> Image.Image | None:
        """An image in RGB, or None if it has no file. Normalised boxes refer to the image as EXIF turns it."""
        path = self.images[index].path
        size = self.size_of(index)
        return None if path is None or size is None else read_image(Path(path), size, upright=self.records.normalised)

    def map_path(self, index: int) -> Path | None:
        """An image's map. None if there are no maps, or if the image has neither a map nor objects."""
        image = self.images[index]
        if self.maps is not None and len(image.map_paths) > 1:
            first, second = (name_in(self.maps, path) for path in image.map_paths[:2])
            raise InputError(f"{self.maps}: {first} and {second} could both be the map of {image}")
        if self.maps is not None and not image.map_paths and len(self.rows_of[index]):
            usual = self.maps / image_files.usual_map_name(image)
            raise InputError(f"{self.maps} holds no map for image {image}, such as {usual}")
        return image.map_paths[0] if image.map_paths else None

    def read_map(self, index: int) -> Tensor | None:
        """The `[H, W]` values in `map_path`, which must have the image's size."""
        path = self.map_path(index)
        if path is None:
            return None
        grey_colours = self._map_values != "id"
        return read_map(path, self.size_of(index), grey_colours=grey_colours, upright=self.records.normalised)


def _unknown_size(records: Records, image: ImageInfo) -> InputError:
    return InputError(
        f"{records.path}: the boxes are normalised, and image {image} has no known size: "
        "pass --images with its file, or --sizes with a table of image, width, height"
    )


def _class_names(records: Records) -> dict[int, str]:
    if records.class_list is not None:
        return records.class_list
    if records.numbered:
        return {number: str(number) for number in sorted(map(int, records.classes))}
    first_spellings = {loose_name(str(name)): str(name) for name in reversed(records.classes)}
    return dict(enumerate(first_spellings[key] for key in sorted(first_spellings)))
