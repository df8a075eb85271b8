"""Predictions and ground truth as flat columns: what the metric and the file readers hand to the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.geometry.base import Geometry
from aircraft_torch.detection.geometry.masks import Masks
from aircraft_torch.detection.geometry.rotated import FourCorners
from aircraft_torch.utils.tensors import expand_ranges, take


class SizeSource(IntEnum):
    """Where a pixel count came from."""

    BOX = 0
    AREA = 1
    MASK = 2
    MAP = 3


@dataclass(frozen=True)
class Instances:
    """One row for each prediction, or for each ground-truth object.

    Attributes:
        image: `[N]` int32, the image's position in its `DetectionSet`.
        label: `[N]` int64.
        geometry: N shapes.
        columns: further `[N]` columns by name, which every method carries along. The properties below read the
            ones that the engine knows, and give a default where a column is absent.
    """

    image: Tensor
    label: Tensor
    geometry: Geometry
    columns: Mapping[str, Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.label.shape[0]

    @property
    def score(self) -> Tensor:
        """A prediction's confidence, in float32 or float64."""
        return self.columns["score"]

    @property
    def has_sizes(self) -> bool:
        """Whether `sizes.assign_sizes` found anything better than the shapes' areas."""
        return "pixels" in self.columns

    @cached_property
    def pixels(self) -> Tensor:
        """The float64 size."""
        return self.columns["pixels"] if self.has_sizes else self.geometry.area()

    def is_sized_by(self, source: SizeSource) -> Tensor:
        """The rows whose size came from a source."""
        if not self.has_sizes:
            return torch.full_like(self.label, source is SizeSource.BOX, dtype=torch.bool)
        return self.columns["size_source"] == int(source)

    @cached_property
    def is_crowd(self) -> Tensor:
        """Regions in which any number of predictions are ignored."""
        return self._flag("iscrowd")

    @cached_property
    def is_difficult(self) -> Tensor:
        """Objects that are ignored, together with the predictions that match them."""
        return self._flag("difficult")

    @cached_property
    def is_required(self) -> Tensor:
        """The objects that a detector has to find."""
        is_required = ~(self.is_crowd | self.is_difficult)
        return is_required & self.columns["in_slice"] if "in_slice" in self.columns else is_required

    @cached_property
    def is_outside_slice(self) -> Tensor:
        """In a slice by a field of objects: those that would have to be found, but have another value."""
        return ~(self.is_crowd | self.is_difficult | self.is_required)

    @cached_property
    def is_oversized(self) -> Tensor:
        """The sizes that are more than twice the pixels of their box, once that is grown by one pixel on each side."""
        width, height = self.geometry.sides()
        return self.pixels > width.abs().add_(2).mul_(height.abs().add_(2)).mul_(2)

    @cached_property
    def is_undersized(self) -> Tensor:
        """The sizes of one pixel at most in a box of 16 or more."""
        return (self.pixels <= 1).logical_and_(self.geometry.area() >= 16)

    def _flag(self, name: str) -> Tensor:
        return self.columns[name] if name in self.columns else torch.zeros_like(self.label, dtype=torch.bool)

    def with_columns(self, **columns: Tensor) -> "Instances":
        """A copy with some columns added or replaced."""
        return replace(self, columns={**self.columns, **columns})

    def without_column(self, name: str) -> "Instances":
        """A copy that lacks a column, if this has it."""
        if name not in self.columns:
            return self
        return replace(self, columns={key: column for key, column in self.columns.items() if key != name})

    def apply(self, function: Callable[[Tensor], Tensor]) -> "Instances":
        """A copy in which each tensor is replaced by a function of it, such as `Tensor.cpu`."""
        columns = {name: function(column) for name, column in self.columns.items()}
        return Instances(function(self.image), function(self.label), self.geometry.apply(function), columns)

    def select(self, rows: Tensor) -> "Instances":
        """The instances at some rows."""
        return self.apply(lambda column: take(column, rows))

    def of_images(self, chosen: Tensor, images: int) -> "Instances":
        """The rows of some distinct ones of the `images`, which are numbered anew in the order given."""
        image, rows = _rows_of_images(self.image, chosen, images)
        return replace(self.select(rows), image=image.to(self.image.dtype))

    def in_image_order(self) -> "Instances":
        """Sorted by image. The rows of one image keep their order, which breaks ties in score."""
        return self if (self.image.diff() >= 0).all() else self.select(self.image.argsort(stable=True))

    def differs_from(self, other: "Instances") -> Tensor:
        """Compare objects row by row with as many others, whatever their images, and up to float32's rounding."""
        moved = ~torch.isclose(self.geometry.bounds().double(), other.geometry.bounds().double(), 1e-6, 1e-3).all(1)
        resized = ~torch.isclose(self.pixels, other.pixels, rtol=1e-3, atol=0.1)
        flagged = (self.is_crowd != other.is_crowd) | (self.is_difficult != other.is_difficult)
        flagged |= self.is_required != other.is_required
        return moved | resized | flagged | (self.label != other.label)


class ImageRows(NamedTuple):
    """A list of any length for each image."""

    image: Tensor  # [K] int64, rising
    values: Tensor  # [K, ...]
    is_given: Tensor  # [images] bool: the image has such a list, if only an empty one

    def of_images(self, chosen: Tensor) -> "ImageRows":
        """The lists of some distinct images, which are numbered anew in the order given."""
        image, rows = _rows_of_images(self.image, chosen, len(self.is_given))
        return ImageRows(image, take(self.values, rows), take(self.is_given, chosen))


def _rows_of_images(image: Tensor, chosen: Tensor, images: int) -> tuple[Tensor, Tensor]:
    """For each row of the chosen images: its image's place among them, and the row. `image` must be rising."""
    chosen = chosen.to(image.dtype)
    start = torch.searchsorted(image, chosen)
    stop = torch.searchsorted(image, chosen, right=True)
    total = image.shape[0] if chosen.shape[0] == images else None  # all images, in another order
    return expand_ranges(start, stop - start, total)


class AnnotationGaps(NamedTuple):
    """What the annotators did not label. These are facts about the ground truth, so they hold under every protocol.

    Attributes:
        ignored_regions: `[K, 4]` corners of regions in which nothing counts, whatever its class.
        neg_category_ids: labels that are known to be absent. An image that has this list was checked only for
            these classes and for those of its objects.
        not_exhaustive_category_ids: labels of which the image may hold more objects than are annotated.
    """

    ignored_regions: ImageRows | None = None
    neg_category_ids: ImageRows | None = None
    not_exhaustive_category_ids: ImageRows | None = None


@dataclass(frozen=True)
class DetectionSet:
    """The predictions and the ground truth of the same images, both in image order.

    Attributes:
        image_names: what to call each image in messages and reports.
        left_out: how many things of each kind were dropped on the way in, such as `"repeated_images"`.
        image_sizes: `[images, 2]` widths and heights on the CPU, infinite where they are not known.
        warnings: what looked wrong on the way in, but is scored as it is.
        gaps: what the annotators did not label, on the device of the instances.
        class_frequencies: label -> `"rare"`, `"common"` or `"frequent"`, as in LVIS.
        remarks: sentences on what was found or decided while reading, such as the split and the class numbering.
        unchosen_are: if the predictions have the column `is_chosen`, the key under which the others are counted.
        image_fields: attributes to slice by, each with one value for every image, or None where it has none.
        source_image: `[images]` int64 from 0, if several images were made from one. Those are resampled together.
        object_fields: the same for objects. The ground truth's column `object_index` gives an object's place in them.
        class_fields: the same for classes, each from a label to its value.
        parent_images: in a slice, each image's index in the set that was sliced. None if it has all of them.
        area_scale: `[images]` float64 on the CPU. The engine multiplies every pixel count by its image's factor.
        image_paths: from an image's index to its file, which can tell a size that `image_sizes` lacks.
    """

    pred: Instances
    gt: Instances
    image_names: Sequence[str]
    left_out: Mapping[str, int] = field(default_factory=dict)
    image_sizes: Tensor | None = None
    warnings: Sequence[str] = ()
    gaps: AnnotationGaps = field(default_factory=AnnotationGaps)
    class_frequencies: Mapping[int, str] = field(default_factory=dict)
    remarks: Sequence[str] = ()
    unchosen_are: str = ""
    image_fields: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    source_image: Tensor | None = None
    object_fields: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    class_fields: Mapping[str, Mapping[int, Any]] = field(default_factory=dict)
    parent_images: Sequence[int] | None = None
    area_scale: Tensor | None = None
    image_paths: Mapping[int, str] = field(default_factory=dict)

    @property
    def images(self) -> int:
        """The number of images."""
        return len(self.image_names)

    @property
    def iou_type(self) -> str:
        """What kind of shapes are matched, under the names of `--iou-type`."""
        if isinstance(self.gt.geometry, Masks):
            return "segm"
        return "rotated" if isinstance(self.gt.geometry, FourCorners) else "bbox"

    def image_of(self, instances: Instances, row: int) -> str:
        """The name of a row's image."""
        return self.image_names[int(instances.image[row])]

    def with_scaled_sizes(self, instances: Instances) -> Instances:
        """Some of this set's instances, with `area_scale` applied to their pixel counts. Their shapes stay."""
        if self.area_scale is None:
            return instances
        factor = take(self.area_scale.to(instances.label.device), instances.image)
        from_box = torch.full_like(instances.label, int(SizeSource.BOX), dtype=torch.uint8)
        size_source = instances.columns.get("size_source", from_box)
        return instances.with_columns(pixels=instances.pixels * factor, size_source=size_source)

    def has_same_ground_truth(self, other: "DetectionSet") -> bool:
        """Whether two sets can be compared, whatever their devices."""
        gt, other_gt = (data.with_scaled_sizes(data.gt).apply(Tensor.cpu) for data in (self, other))
        same_rows = self.images == other.images and torch.equal(gt.image, other_gt.image)
        return same_rows and self.iou_type == other.iou_type and not gt.differs_from(other_gt).any()
