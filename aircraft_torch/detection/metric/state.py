"""From the columns that `update` recorded, on any number of ranks, to one set of scenes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from aircraft_torch.detection.geometry.boxes import Boxes
from aircraft_torch.detection.instances import Detections, Objects, Rows, Scenes
from aircraft_torch.detection.metric.batch import GAVE, PADDING, SIZE_KEYS
from aircraft_torch.errors import InputError
from aircraft_torch.utils.metric import Column, State
from aircraft_torch.utils.tensors import expand_ranges, send, take, where_true

# The columns of masks and maps hold each pixel count, and 1 beside it if the pixels do not lie on the box.
COLUMNS: dict[str, Column] = {
    "images": (torch.int64, (4,)),  # each image's numbers of detections and objects, and their `GAVE` bits
    "detection_boxes": (torch.float64, (4,)),
    "detection_scores": (torch.float64, ()),
    "detection_labels": (torch.int64, ()),
    "detection_area": (torch.float64, ()),
    "detection_masks": (torch.int64, (2,)),
    "object_boxes": (torch.float64, (4,)),
    "object_labels": (torch.int64, ()),
    "object_area": (torch.float64, ()),
    "object_mask_area": (torch.float64, ()),
    "object_masks": (torch.int64, (2,)),
    "object_semantic_map": (torch.int64, (2,)),
    "object_iscrowd": (torch.float64, ()),
    "object_difficult": (torch.float64, ()),
    "object_image_id": (torch.int64, ()),
}

Read = Callable[[str], Tensor]
Host = NDArray[Any]  # one value an image; bookkeeping on so few is cheaper in NumPy than on any device


def migrate_format_1(state: State) -> State:
    """Format 1 had no `mask_area`, and kept only the counts of masks and maps."""
    measured = {"detection_masks", "object_masks", "object_semantic_map"} & state.keys()
    widened = {name: [pad(counts[:, None], (0, 1)) for counts in state[name]] for name in measured}
    return {**state, **widened, "object_mask_area": []}


class ImageNames(Sequence[str]):
    """Each image's id, or failing that its position. Made on demand, since few are ever shown."""

    def __init__(self, numbers: Host, has_id: Host, arrival: Host) -> None:
        self._numbers, self._has_id, self.arrival = numbers, has_id, arrival

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return f"{self._numbers[index]}" if self._has_id[index] else f"{self._numbers[index]} (by arrival, from 0)"


def assemble(read: Read, box_format: str) -> Scenes:
    """Drop padding and repeated images, and order images by id, then those without one by arrival."""
    predicted, true, our_flags, their_flags = read("images").cpu().numpy().T
    ours, theirs = (
        _Side(read, "detection_", predicted, our_flags, box_format),
        _Side(read, "object_", true, their_flags, box_format),
    )
    detections, objects = ours.without_padding(_detections(ours)), theirs.without_padding(_objects(theirs))

    has_id, numbers = theirs.gave("image_id"), np.arange(len(true))
    if not has_id.any():
        return Scenes(detections, objects, ImageNames(numbers, has_id, numbers))
    numbers[has_id] = theirs.read("image_id").cpu().numpy()
    order = np.lexsort((numbers, ~has_id))
    repeat = np.r_[False, (np.diff(numbers[order]) == 0) & has_id[order][1:]]
    if repeat.any():
        _check_repeats(objects, order[repeat], order[np.flatnonzero(repeat) - 1], numbers)
    kept = order[~repeat]
    if not np.array_equal(kept, np.arange(len(order))):
        detections, objects = _of_images(detections, kept, len(order)), _of_images(objects, kept, len(order))
    names = ImageNames(numbers[kept], has_id[kept], kept)
    return Scenes(detections, objects, names, {"repeated_images": int(repeat.sum())})


class _Side:
    """The recorded predictions or targets."""

    def __init__(self, read: Read, prefix: str, counts: Host, flags: Host, box_format: str) -> None:
        self.read: Read = lambda key: read(prefix + key)
        self.label, self.boxes = self.read("labels"), Boxes.measure(self.read("boxes"), box_format)
        self.image = torch.repeat_interleave(send(counts, self.label.device, np.int32), output_size=len(self.label))
        self._flags, self._any = flags, int(np.bitwise_or.reduce(flags))

    def gave(self, key: str) -> Host:
        """Which images gave a key."""
        return self._flags & GAVE[key] > 0

    def for_rows(self, values: Host) -> Tensor:
        """A value for each image as a value for each row."""
        return take(send(values, self.label.device, values.dtype), self.image)

    def optional(self, key: str, default: Tensor, field: int = 0) -> Tensor:
        """A column that only some images may have given, with a default in the other rows.

        `field` picks one of the two values in a row of masks or maps.
        """
        if not self._any & GAVE[key]:
            return default
        values = self.read(key)
        values = (values[:, field] if values.dim() == 2 else values).to(default.dtype)
        return (
            values if values.shape == default.shape else default.masked_scatter(self.for_rows(self.gave(key)), values)
        )

    @property
    def sized(self) -> bool:
        """Some image gave more than boxes to size its rows by."""
        return any(self._any & GAVE[key] for key in SIZE_KEYS)

    def sizes(self) -> tuple[Tensor, Host]:
        """Each row's pixel count, and each image's `SizeSource`."""
        pixels, source = self.boxes.area(), np.zeros_like(self._flags)
        for key, kind in SIZE_KEYS.items():
            if self._any & GAVE[key]:
                pixels, source[self.gave(key)] = self.optional(key, pixels), kind
        return pixels, source

    def misplaced(self) -> Tensor | None:
        """The rows whose mask, or pixels in the map, do not lie on their box. None without masks and maps."""
        if not self._any & (GAVE["masks"] | GAVE["semantic_map"]):
            return None
        nowhere = torch.zeros_like(self.label, dtype=torch.bool)
        return self.optional("semantic_map", self.optional("masks", nowhere, field=1), field=1)

    def without_padding(self, rows: Rows) -> Rows:
        """In a list, a label of -1 is a fault that must stay in sight."""
        if not self._any & GAVE["padding"] or not self.label.numel() or self.label.min() > PADDING:
            return rows
        return rows.select(where_true((self.label != PADDING).logical_or_(self.for_rows(~self.gave("padding")))))


def _detections(side: _Side) -> Detections:
    detections = Detections(side.image, side.boxes, side.label, side.read("scores"))
    if not side.sized:
        return detections
    pixels, source = side.sizes()
    return detections._replace(pixels=pixels, source=side.for_rows(source.astype(np.uint8)), misplaced=side.misplaced())


def _objects(side: _Side) -> Objects:
    (pixels, source), unset = side.sizes(), torch.zeros_like(side.label, dtype=torch.bool)
    crowd, difficult = side.optional("iscrowd", unset), side.optional("difficult", unset)
    return Objects(
        side.image, side.boxes, side.label, pixels, side.for_rows(source), crowd, difficult, side.misplaced()
    )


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
            f"image {numbers[repeats[int(faulty[0])]]} came twice with different truth: "
            "image_id must be unique across the epoch"
        )
