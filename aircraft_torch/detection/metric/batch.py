"""Check one batch of detection input, and reduce it to flat columns without a host sync."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, cast

import torch
from torch import Tensor

from aircraft_torch.detection.geometry.boxes import to_corners
from aircraft_torch.detection.geometry.pixel_counts import as_stack, measure_in_maps, measure_masks
from aircraft_torch.detection.instances import SizeSource, size_sources
from aircraft_torch.errors import InputError
from aircraft_torch.utils.tensors import expand_ranges, send

Batch = Sequence[Mapping[str, Any]] | Mapping[str, Any]

PADDING = -1


# What an image gave, as bits. An optional column holds rows only for the images that gave it.
GAVE = {"padding": 1, "area": 2, "masks": 4, "semantic_map": 8, "iscrowd": 16, "difficult": 32, "image_id": 64}
GAVE["mask_area"] = 128

SIZE_KEYS = {
    "area": SizeSource.AREA,
    "masks": SizeSource.MASK,
    "mask_area": SizeSource.MASK,
    "semantic_map": SizeSource.MAP,
}

_PREDICTED_SIZES = ("masks", "area")  # the first that an image has is used
_TRUE_SIZES = {
    by_pixels: [key for source in size_sources(by_pixels) for key in SIZE_KEYS if SIZE_KEYS[key] is source]
    for by_pixels in (True, False)
}
_WHOLE_NUMBERS = ("labels", "object_ids")
_FLAGS = ("iscrowd", "difficult")
_FLAGS_AND_ID = (*_FLAGS, "image_id")
_EXACT_FLOATS = (torch.float32, torch.float64)


def read_batch(
    preds: Batch, target: Batch, device: torch.device, box_format: str, by_pixels: bool
) -> dict[str, Tensor]:
    """Copies of the batch's columns, by the names of `detection_state.COLUMNS`."""
    ours, theirs = _Side("preds", preds, device, box_format), _Side("target", target, device, box_format)
    images = len(ours.sizes)
    if images != len(theirs.sizes):
        raise InputError(f"preds holds {images} images but target holds {len(theirs.sizes)}")
    if not images:
        return {}
    columns = {
        "detection_boxes": ours.column("boxes"),
        "detection_scores": ours.column("scores"),
        "detection_labels": ours.column("labels"),
        "object_boxes": theirs.column("boxes"),
        "object_labels": theirs.column("labels"),
    }
    our_flags = ours.read_optional(_PREDICTED_SIZES if by_pixels else (), "detection_", columns)
    their_flags = theirs.read_optional(_TRUE_SIZES[by_pixels], "object_", columns)
    columns["images"] = send(ours.sizes + theirs.sizes + our_flags + their_flags, device).view(4, images).T
    return columns


class _Side:
    """The predictions or the targets of a batch, as *records*: one for each image, or one for a padded batch."""

    def __init__(self, name: str, batch: Batch, device: torch.device, box_format: str) -> None:
        self.name, self.device, self.box_format = name, device, box_format
        self.padded = not isinstance(batch, list | tuple) and isinstance(batch, Mapping)
        self.records = cast("Sequence[Mapping[str, Any]]", [batch] if self.padded else batch)
        try:
            self.sizes = [record["labels"].numel() for record in self.records]
            self.keys = set().union(*self.records)
        except (LookupError, TypeError, AttributeError):
            for index in range(len(self.records)) if isinstance(self.records, Sequence) else ():
                self._shape(index)
            raise InputError(f"{name} must be a list of dicts or a dict of padded tensors") from None
        if self.padded:
            images, rows = self._shape(0)
            self.sizes = [rows] * images

    def _shape(self, index: int) -> torch.Size:
        """The shape of a record's labels, which its other values must follow."""
        shape = self._tensor(index, "labels").shape
        if len(shape) != 1 + self.padded:
            wanted = "[B, N] in a padded batch (put a single image's dict in a list)" if self.padded else "[N]"
            raise InputError(f"{self._path(index, 'labels')} must have shape {wanted}, not {list(shape)}")
        return shape

    def _path(self, index: int, key: str) -> str:
        return f"{self.name}[{key!r}]" if self.padded else f"{self.name}[{index}][{key!r}]"

    def _tensor(self, index: int, key: str) -> Tensor:
        record = self.records[index]
        if not isinstance(record, Mapping):
            raise InputError(f"{self.name}[{index}] must be a dict, not {type(record).__name__}")
        if key not in record:
            raise InputError(f"{self._path(index, key)} is missing")
        value = record[key]
        if not isinstance(value, Tensor):
            raise InputError(f"{self._path(index, key)} must be a tensor, not {type(value).__name__}")
        if value.device != self.device:
            raise InputError(
                f"{self._path(index, key)} is on {value.device} but the metric is on {self.device}: "
                "call metric.to(device)"
            )
        return value

    def read_optional(self, size_keys: Sequence[str], prefix: str, columns: dict[str, Tensor]) -> list[int]:
        """Add the optional columns that some records hold, and return each image's `GAVE` bits."""
        everyone = range(len(self.records))
        common, gave, unsized = GAVE["padding"] * self.padded, [0] * len(everyone), set(everyone)
        for key in (*size_keys, *(_FLAGS_AND_ID if self.name == "target" else ())):
            if key not in self.keys:
                continue
            chosen = [index for index, record in enumerate(self.records) if record.get(key) is not None]
            if key in size_keys:
                chosen = chosen if len(unsized) == len(everyone) else [index for index in chosen if index in unsized]
                unsized.difference_update(chosen)
            if chosen:
                columns[prefix + key] = _READERS.get(key, _Side.column)(self, key, chosen)
            if len(chosen) == len(everyone):
                common |= GAVE[key]
            else:
                for index in chosen:
                    gave[index] |= GAVE[key]
        return [common | own for own in gave] if any(gave) else [common] * len(self.sizes)

    def column(self, key: str, chosen: Sequence[int] | None = None) -> Tensor:
        """A flat copy of one key's values in some records, or in all."""
        if not self.padded and (chosen is None or len(chosen) == len(self.records)):
            joined = self._join_quickly(key)
            if joined is not None:
                return joined
        return torch.cat([self._checked(index, key) for index in chosen or range(len(self.records))])

    def _join_quickly(self, key: str) -> Tensor | None:
        """The usual case, with one tensor operation for the batch. None if each record needs a closer look."""
        try:
            parts = [record[key] for record in self.records]
            joined = torch.cat(parts)
        except (KeyError, TypeError, ValueError, RuntimeError):
            return None
        if key == "boxes":
            fits = joined.shape[1:] == (4,) and [part.numel() >> 2 for part in parts] == self.sizes
            for boxes in parts if {*map(type, parts)} != {Tensor} else ():
                self._check_format(boxes)
        else:
            fits = joined.dim() == 1 and [part.numel() for part in parts] == self.sizes
        dtype = joined.dtype
        if not fits or joined.device != self.device or (key in _WHOLE_NUMBERS and dtype != torch.int64):
            return None
        if key in _WHOLE_NUMBERS or key in _FLAGS or dtype in _EXACT_FLOATS:
            return joined
        return None if dtype.is_floating_point or dtype.is_complex else self._widened(joined)

    def _check_format(self, boxes: Tensor) -> None:
        """Boxes that know their own format must agree with the metric."""
        own = getattr(getattr(boxes, "format", None), "name", self.box_format).lower()
        if own != self.box_format:
            raise InputError(
                f"{self.name} holds {own} BoundingBoxes but the metric's box_format is {self.box_format!r}"
            )

    def _checked(self, index: int, key: str) -> Tensor:
        """One record's values, flat, and widened so that no later arithmetic can overflow."""
        value, labels, row = self._tensor(index, key), self._shape(index), (4,) if key == "boxes" else ()
        if value.shape != (*labels, *row) and (value.numel() or labels.numel()):
            raise InputError(
                f"{self._path(index, key)} must have shape {[*labels, *row]}, like its labels, not {list(value.shape)}"
            )
        if value.is_complex() or (key in _WHOLE_NUMBERS and value.is_floating_point() and value.numel()):
            wanted = "integers" if key in _WHOLE_NUMBERS else "real numbers"
            raise InputError(f"{self._path(index, key)} must hold {wanted}, not {value.dtype}")
        self._check_format(value)
        value = value.reshape(-1, *row)
        if key in _WHOLE_NUMBERS:
            return value.long()
        return value if key in _FLAGS else self._widened(value)

    def _widened(self, values: Tensor) -> Tensor:
        if values.dtype in _EXACT_FLOATS:
            return values
        return values.float() if values.element_size() <= 2 or self.device.type == "mps" else values.double()

    def image_ids(self, key: str, chosen: Sequence[int]) -> Tensor:
        """Ids may be ints or tensors, and may have stayed on the host."""
        values = [self.records[index][key] for index in chosen]
        if self.padded and isinstance(values[0], Iterable) and not isinstance(values[0], Tensor):
            values = list(values[0])
        ids = send(values, self.device) if all(map(_is_int64, values)) else torch.cat([*map(self._image_id, values)])
        if ids.shape[0] != (len(self.sizes) if self.padded else len(chosen)):
            raise InputError(
                f"{self.name} must hold one image_id for each image, not {ids.shape[0]} for {len(self.sizes)}"
            )
        return ids

    def _image_id(self, value: Any) -> Tensor:
        if _is_int64(value):
            return send([value], self.device)
        if not isinstance(value, Tensor) or value.is_floating_point() or (value.numel() != 1 and not self.padded):
            raise InputError(f"image_id must be one 64-bit integer for each image, not {value!r}")
        return value.reshape(-1).to(self.device, torch.int64, non_blocking=self.device.type == "cuda")

    def mask_pixels(self, key: str, chosen: Sequence[int]) -> Tensor:
        """`[N, 2]`: the areas of some records' masks, and whether each is misplaced."""
        stacks = []
        for index in chosen:
            masks, shape = self._tensor(index, key), self._shape(index)
            if not shape.numel() and not masks.numel():
                masks = masks.new_zeros(*shape, 1, 1)
            if masks.shape[:-2] not in (shape, (*shape, 1)):
                wanted = ", ".join(map(str, shape))
                raise InputError(f"{self._path(index, key)} must have shape [{wanted}, H, W], not {list(masks.shape)}")
            stacks.append(masks.flatten(end_dim=-3))
        return torch.stack(measure_masks(stacks, to_corners(self.column("boxes", chosen), self.box_format)), dim=1)

    def map_pixels(self, key: str, chosen: Sequence[int]) -> Tensor:
        """`[N, 2]`: the pixels of some records' objects in their maps, and whether they are misplaced."""
        stacks = [as_stack(self._tensor(index, key), len(self.sizes) if self.padded else 1) for index in chosen]
        sizes = self.sizes if self.padded else [self.sizes[index] for index in chosen]
        counts = send(sizes, self.device)
        owner, ids = expand_ranges(torch.ones_like(counts), counts, sum(sizes))  # by default, 1…N
        stated = [self.records[index].get("object_ids") is not None for index in chosen]
        if any(stated):
            options = zip(chosen, stated, [ids] if self.padded else ids.split(sizes), strict=True)
            ids = torch.cat([self._checked(index, "object_ids") if own else usual for index, own, usual in options])
        if self.padded:
            owner.masked_fill_(self._checked(0, "labels") == PADDING, -1)
        corners = to_corners(self.column("boxes", chosen), self.box_format)
        return torch.stack(measure_in_maps(stacks, owner, ids, corners), dim=1)


_READERS = {"masks": _Side.mask_pixels, "semantic_map": _Side.map_pixels, "image_id": _Side.image_ids}


def _is_int64(value: Any) -> bool:
    return isinstance(value, Integral) and -(2**63) <= int(value) < 2**63
