"""The truth of a detection set: its images, classes, boxes and maps."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aircraft_torch.detection.formats.catalogue import Catalogue
from aircraft_torch.detection.formats.classes import Classes
from aircraft_torch.detection.formats.readers import read_records
from aircraft_torch.detection.formats.records import ImageInfo, Records
from aircraft_torch.detection.formats.source import MAP_VALUES, Source
from aircraft_torch.detection.geometry.boxes import Boxes
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike
from aircraft_torch.utils.images import read_map


class Truth:
    """Reads the truth. The arguments are those of `evaluate_detection_files`.

    Attributes:
        map_value: each row's value in its map, or None without maps.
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
        source = source if isinstance(source, Source) else Source(source)
        self.records = records = read_records(source, "truth")
        if records.kind == "results":
            raise InputError(f"{records.path} is a list of results, not truth: are the two swapped?")
        self.catalogue = Catalogue(records, images, sizes, maps)
        self.classes = Classes(records, source.first_class)
        self.crowd = records.column("crowd", 0) != 0
        self.difficult = (records.column("difficult", 0) != 0) & difficult
        states_ids = records.kind in ("panoptic", "text") and "id" in records.extra
        self._map_values = map_values or ("id" if states_ids else "position")
        self.map_value = None if maps is None else self._values_in_maps()
        self._images_of_other_splits = 0
        self.repeated = self._find_repeated_rows()

    @property
    def images(self) -> list[ImageInfo]:
        """The images that are scored."""
        return self.catalogue.images

    def left_out(self, drop_repeated: bool) -> dict[str, int]:
        """How many of each kind of thing were dropped, for the kinds of which any were."""
        counts = {
            "images_of_other_splits": self._images_of_other_splits,
            "repeated_label_rows": int(self.repeated.sum()) if drop_repeated else 0,
        }
        return {kind: count for kind, count in counts.items() if count}

    def _find_repeated_rows(self) -> NDArray[np.bool_]:
        """Identical rows of a YOLO label file are one object, as they are for Ultralytics."""
        repeated = np.full(len(self.records.image), self.records.yolo_rows)
        if self.records.yolo_rows:
            rows = np.column_stack([self.records.image, self.classes.label, self.records.boxes])
            repeated[np.unique(rows, axis=0, return_index=True)[1]] = False
        return repeated

    def is_split(self, positions: Collection[int]) -> bool:
        """Whether some of the images are so much fewer than all that the others are not merely missing files."""
        others = len(self.images) - len(positions)
        return len(positions) > 0 and others >= max(2, len(self.images) / 10)

    def keep_images(self, positions: Collection[int]) -> NDArray[np.int64]:
        """Drop all other images with their objects. Returns each former image's new position, or -1."""
        kept = sorted(positions)
        new_position = np.full(len(self.images), -1)
        new_position[kept] = np.arange(len(kept))
        self._images_of_other_splits += len(self.images) - len(kept)
        self.catalogue.keep(kept)
        self._keep_rows(np.flatnonzero(new_position[self.records.image] >= 0))
        self.records.images = self.images
        self.records.image = new_position[self.records.image]
        return new_position

    def _keep_rows(self, rows: NDArray[np.int64]) -> None:
        self.records = self.records.select(rows)
        self.classes.label = self.classes.label[rows]
        self.repeated = self.repeated[rows]
        self.crowd = self.crowd[rows]
        self.difficult = self.difficult[rows]
        if self.map_value is not None:
            self.map_value = self.map_value[rows]
        for cached in ("boxes", "rows_of"):
            vars(self).pop(cached, None)

    @cached_property
    def boxes(self) -> Boxes:
        """The boxes in pixels. They are not placed at once, since the images of other splits may have no size."""
        return self.place(self.records, self.records.image)

    @cached_property
    def rows_of(self) -> list[NDArray[np.int64]]:
        """Each image's rows."""
        image = self.records.image
        return np.split(image.argsort(kind="stable"), np.bincount(image, minlength=len(self.images)).cumsum()[:-1])

    def place(self, records: Records, image: NDArray[np.int64]) -> Boxes:
        """Some records' boxes in pixels, given each row's image in the truth."""
        boxes, box_format = records.boxes, records.box_format
        if records.normalised:
            scale = self._sizes_of(image, records.path)
            if box_format == "cxcywh":
                boxes, box_format = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]]), "xywh"
            boxes = boxes * np.tile(scale[image], 2)
        return Boxes.from_format(torch.from_numpy(boxes), box_format)

    def check_sizes(self) -> None:
        """Stop if the boxes are normalised and an image with objects has no known size."""
        if self.records.normalised:
            self._sizes_of(self.records.image, self.records.path)

    def _sizes_of(self, image: NDArray[np.int64], source: PathLike) -> NDArray[np.float64]:
        """`[images, 2]` widths and heights, filled in for the positions in `image`."""
        sizes = np.ones((len(self.images), 2))
        for index in np.unique(image).tolist():
            if self.catalogue.size_of(index) is None:
                raise InputError(
                    f"{source}: the boxes are normalised, and image {self.images[index]} has no known size: "
                    "pass --images with its file, or --sizes with a table of image, width, height"
                )
            sizes[index] = self.catalogue.size_of(index)
        return sizes

    def _values_in_maps(self) -> NDArray[np.int64]:
        kind, label = self._map_values, self.classes.label
        if kind not in MAP_VALUES:
            raise InputError(f"map values must be one of {', '.join(MAP_VALUES)}, not {kind!r}")
        if kind == "position":
            values = np.empty_like(label)
            for rows in self.rows_of:
                values[rows] = np.arange(1, len(rows) + 1)
            return values
        if kind == "id":
            ids = self.records.extra.get("id")
            if ids is None or not (np.abs(ids) < 2**53).all() or (ids % 1).any():
                raise InputError(f"{self.records.path} does not state a whole number as the id of every object")
            return ids.astype(np.int64)
        if self.classes.named and not self.classes.declared:
            raise InputError("a map of classes needs their numbers: pass --truth-names, listing them from value 0")
        if kind == "class" and (label == 0).any():
            raise InputError(
                "some objects are of class 0, which in most maps is the background: pass --map-values class+1 if "
                "the maps count classes from 1, or class+0 if 0 really is that class"
            )
        return label + (kind == "class+1")

    def read_map(self, index: int) -> Tensor | None:
        """An image's map, checked against the image's size. None if it has none and needs none."""
        path = self.catalogue.map_path(index, required=len(self.rows_of[index]) > 0)
        if path is None:
            return None
        size = self.catalogue.size_of(index)
        return read_map(path, size, grey_colours=self._map_values != "id", upright=self.catalogue.upright)
