"""The truth of a detection set: its images, classes, boxes and maps."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aircraft_torch.errors import InputError
from aircraft_torch.formats.catalogue import Catalogue
from aircraft_torch.formats.classes import Classes
from aircraft_torch.formats.files import PathLike
from aircraft_torch.formats.images import read_map
from aircraft_torch.formats.readers import read_records
from aircraft_torch.formats.records import Records
from aircraft_torch.formats.source import MAP_VALUES, Source
from aircraft_torch.functional.boxes import Boxes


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
        self.catalogue, self.classes = Catalogue(records, images, sizes, maps), Classes(records, source.first_class)
        self.images = self.catalogue.images
        self.boxes = self.place(records, records.image)
        self.crowd = records.column("crowd", 0) != 0
        self.difficult = (records.column("difficult", 0) != 0) & difficult
        states_ids = records.kind in ("panoptic", "text") and "id" in records.extra
        self._map_values = map_values or ("id" if states_ids else "position")
        self.map_value = None if maps is None else self._values_in_maps()

    @cached_property
    def rows_of(self) -> list[NDArray[np.int64]]:
        """Each image's rows."""
        image = self.records.image
        return np.split(image.argsort(kind="stable"), np.bincount(image, minlength=len(self.images)).cumsum()[:-1])

    def place(self, records: Records, image: NDArray[np.int64]) -> Boxes:
        """Some records' boxes in pixels, given each row's image in the truth."""
        boxes, box_format = records.boxes, records.box_format
        if records.normalised:
            scale = np.ones((len(self.images), 2))
            for index in np.unique(image).tolist():
                if self.catalogue.size_of(index) is None:
                    raise InputError(
                        f"{records.path}: the boxes are normalised, and image {self.images[index]} has no known size: "
                        "pass --images with its photograph, or --sizes with a table of image, width, height"
                    )
                scale[index] = self.catalogue.size_of(index)
            if box_format == "cxcywh":
                boxes, box_format = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]]), "xywh"
            boxes = boxes * np.tile(scale[image], 2)
        return Boxes.measure(torch.from_numpy(boxes), box_format)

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
        return read_map(path, self.catalogue.size_of(index), grey_colours=self._map_values != "id")
