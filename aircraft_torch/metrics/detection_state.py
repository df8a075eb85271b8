"""From the columns that `update` recorded, on any number of ranks, to one set of scenes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aircraft_torch.errors import InputError
from aircraft_torch.functional.boxes import Boxes
from aircraft_torch.functional.scenes import Detections, Objects, Rows, Scenes, SizeSource
from aircraft_torch.functional.segments import expand_ranges, send, take, where_true
from aircraft_torch.metrics.base import Column
from aircraft_torch.metrics.detection_batch import PADDING, ImageRow

COLUMNS: dict[str, Column] = {
    "images": (torch.int64, (len(ImageRow._fields),)),
    "image_ids": (torch.int64, ()),
    "detection_boxes": (torch.float64, (4,)),
    "detection_scores": (torch.float64, ()),
    "detection_labels": (torch.int64, ()),
    "detection_area_pixels": (torch.float64, ()),
    "detection_mask_pixels": (torch.int64, ()),
    "object_boxes": (torch.float64, (4,)),
    "object_labels": (torch.int64, ()),
    "object_area_pixels": (torch.float64, ()),
    "object_mask_pixels": (torch.int64, ()),
    "object_map_pixels": (torch.int64, ()),
    "iscrowd": (torch.float64, ()),
    "difficult": (torch.float64, ()),
}

Read = Callable[[str], Tensor]
Host = NDArray[Any]  # one value an image; bookkeeping on so few is cheaper in NumPy than on any device


class ImageNames(Sequence[str]):
    """Each image's id, or failing that its position. Made on demand, since few are ever shown."""

    def __init__(self, numbers: Host, has_id: Host) -> None:
        self._numbers, self._has_id = numbers, has_id

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return f"{self._numbers[index]}" if self._has_id[index] else f"{self._numbers[index]} (by arrival, from 0)"


def assemble(read: Read, box_format: str) -> Scenes:
    """Drop padding and repeated images, and order images by id, then those without one by arrival."""
    images = ImageRow(*read("images").cpu().numpy().T)
    detections, objects = _detections(read, images, box_format), _objects(read, images, box_format)
    if images.detections_padded.any():
        detections = _without_padding(detections, images.detections_padded)
    if images.objects_padded.any():
        objects = _without_padding(objects, images.objects_padded)

    has_id, numbers = images.has_id > 0, np.arange(len(images.has_id))
    if not has_id.any():
        return Scenes(detections, objects, ImageNames(numbers, has_id))
    numbers[has_id] = read("image_ids").cpu().numpy()
    order = np.lexsort((numbers, ~has_id))
    repeat = np.r_[False, (np.diff(numbers[order]) == 0) & has_id[order][1:]]
    if repeat.any():
        _check_repeats(objects, order[repeat], order[np.flatnonzero(repeat) - 1], numbers)
    kept = order[~repeat]
    if not np.array_equal(kept, np.arange(len(order))):
        detections, objects = _of_images(detections, kept, len(order)), _of_images(objects, kept, len(order))
    return Scenes(detections, objects, ImageNames(numbers[kept], has_id[kept]))


def _image_of_rows(counts: Host, like: Tensor) -> Tensor:
    return torch.repeat_interleave(send(counts, like.device, np.int32), output_size=like.shape[0])


def _spread(values: Tensor, given: Host, image: Tensor, default: Tensor) -> Tensor:
    """A column that holds rows only for some images, with a default in the other rows."""
    if given.all():
        return values.to(default.dtype)
    return default.masked_scatter(take(send(given, image.device, bool), image), values.to(default.dtype))


def _pixels(read: Read, prefix: str, sources: Host, image: Tensor, box_area: Tensor) -> Tensor:
    pixels = box_area
    for source in {*sources.tolist()} - {SizeSource.BOX}:
        pixels = _spread(read(f"{prefix}_{SizeSource(source).name.lower()}_pixels"), sources == source, image, pixels)
    return pixels


def _detections(read: Read, images: ImageRow, box_format: str) -> Detections:
    label, boxes = read("detection_labels"), Boxes.measure(read("detection_boxes"), box_format)
    detections = Detections(_image_of_rows(images.detections, label), boxes, label, read("detection_scores"))
    if not images.detection_source.any():
        return detections
    return detections._replace(
        pixels=_pixels(read, "detection", images.detection_source, detections.image, boxes.area),
        sized=take(send(images.detection_source, label.device, bool), detections.image),
    )


def _objects(read: Read, images: ImageRow, box_format: str) -> Objects:
    label, boxes = read("object_labels"), Boxes.measure(read("object_boxes"), box_format)
    image, unset = _image_of_rows(images.objects, label), torch.zeros_like(label, dtype=torch.bool)
    crowd, difficult = (
        _spread(read(name), given, image, unset) if given.any() else unset
        for name, given in (("iscrowd", images.has_crowd), ("difficult", images.has_difficult))
    )
    pixels = _pixels(read, "object", images.object_source, image, boxes.area)
    return Objects(image, boxes, label, pixels, take(send(images.object_source, label.device), image), crowd, difficult)


def _without_padding(rows: Rows, padded: Host) -> Rows:
    keep = rows.label != PADDING
    if not padded.all():  # in a list, a label of -1 is a fault that must stay in sight
        keep |= take(send(~padded.astype(bool), keep.device, bool), rows.image)
    return rows if keep.all() else rows.select(where_true(keep))


def _of_images(rows: Rows, chosen: Host, images: int) -> Rows:
    """The rows of some images, which are numbered anew in the order given."""
    count, index = torch.bincount(rows.image, minlength=images), send(chosen, rows.image.device)
    image, row = expand_ranges(take(count.cumsum(0) - count, index), take(count, index))
    return rows.select(row)._replace(image=image.int())


def _check_repeats(objects: Objects, repeats: Host, originals: Host, numbers: Host) -> None:
    again, first = (_of_images(objects, images, len(numbers)) for images in (repeats, originals))
    differs = torch.bincount(again.image, minlength=len(repeats)) != torch.bincount(first.image, minlength=len(repeats))
    faulty = where_true(differs) if differs.any() else again.image[again.differs(first)]
    if faulty.shape[0]:
        raise InputError(
            f"image {numbers[repeats[int(faulty[0])]]} came twice with different truth: image_id must be unique across the epoch"
        )
