"""Check one batch of detection input, and reduce it to flat columns without a host sync."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from numbers import Integral
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aircraft_torch.errors import InputError
from aircraft_torch.functional.boxes import to_corners
from aircraft_torch.functional.pixels import as_stack, count_in_stacks, count_masks
from aircraft_torch.functional.scenes import SizeSource
from aircraft_torch.functional.segments import expand_ranges, send

Batch = Sequence[Mapping[str, Any]] | Mapping[str, Any]

PADDING = -1


class ImageRow(NamedTuple):
    """What is recorded about each image. A column that is optional holds rows only for the images that gave it."""

    detections: Any
    objects: Any
    detections_padded: Any
    objects_padded: Any
    detection_source: Any  # a SizeSource
    object_source: Any
    has_crowd: Any
    has_difficult: Any
    has_id: Any


_SIZE_KEYS = {SizeSource.MAP: "semantic_map", SizeSource.MASK: "masks", SizeSource.AREA: "area"}
_WHOLE_NUMBERS = ("labels", "object_ids")
_FLAGS = ("iscrowd", "difficult")
_EXACT_FLOATS = (torch.float32, torch.float64)


def read_batch(
    preds: Batch, target: Batch, device: torch.device, box_format: str, by_pixels: bool
) -> dict[str, Tensor]:
    """Copies of the batch's columns, by the names of `detection_state.COLUMNS`."""
    ours, theirs = _Side("preds", preds, device), _Side("target", target, device)
    if len(ours.sizes) != len(theirs.sizes):
        raise InputError(f"preds holds {len(ours.sizes)} images but target holds {len(theirs.sizes)}")
    if not ours.sizes:
        return {}
    columns = {
        "detection_boxes": ours.boxes(box_format),
        "detection_scores": ours.column("scores"),
        "detection_labels": ours.column("labels"),
        "object_boxes": theirs.boxes(box_format),
        "object_labels": theirs.column("labels"),
    }
    present = {key: theirs.has(key) for key in (*_FLAGS, "image_id")}
    for key in _FLAGS:
        if any(present[key]):
            columns[key] = theirs.column(key, present[key])
    if any(present["image_id"]):
        columns["image_ids"] = theirs.image_ids(present["image_id"])

    area, mask, by_map = SizeSource.AREA, SizeSource.MASK, SizeSource.MAP
    our_sources = ours.sources([mask, area] if by_pixels else [])
    their_sources = theirs.sources([by_map, mask, area] if by_pixels else [area, by_map, mask])
    for prefix, side, sources in (("detection", ours, our_sources), ("object", theirs, their_sources)):
        for source in {*sources} - {SizeSource.BOX}:
            columns[f"{prefix}_{source.name.lower()}_pixels"] = side.pixels(
                source, [s is source for s in sources], box_format
            )

    images = len(ours.sizes)
    padded = [ours.padded] * images, [theirs.padded] * images
    given = ours.for_images(our_sources), theirs.for_images(their_sources), *map(theirs.for_images, present.values())
    table = ImageRow(ours.sizes, theirs.sizes, *padded, *given)
    columns["images"] = send(table, device).T
    return columns


class _Side:
    """The predictions or the targets of a batch, as *records*: one for each image, or one for a padded batch."""

    def __init__(self, name: str, batch: Batch, device: torch.device) -> None:
        self.name, self.device = name, device
        self.padded = isinstance(batch, Mapping)
        if not self.padded and not isinstance(batch, Sequence):
            raise InputError(f"{name} must be a list of dicts or a dict of padded tensors, not {type(batch).__name__}")
        self.records: Sequence[Mapping[str, Any]] = [batch] if isinstance(batch, Mapping) else batch
        try:
            self.shapes = [record["labels"].shape for record in self.records]
            self.keys = set().union(*self.records)
            if self.padded:
                ((images, rows),) = self.shapes
                self.sizes = [rows] * images
            else:
                self.sizes = [rows for (rows,) in self.shapes]
        except (KeyError, TypeError, AttributeError, ValueError, IndexError):
            raise self._label_fault() from None

    def _label_fault(self) -> InputError:
        for index in range(len(self.records)):
            labels = self._tensor(index, "labels")
            if labels.dim() != 1 + self.padded:
                wanted = "[B, N] in a padded batch (put a single image's dict in a list)" if self.padded else "[N]"
                return InputError(f"{self._path(index, 'labels')} must have shape {wanted}, not {list(labels.shape)}")
        return InputError(f"{self.name} must be a list of dicts or a dict of padded tensors")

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
                f"{self._path(index, key)} is on {value.device} but the metric is on {self.device}: call metric.to(device)"
            )
        return value

    def _indices(self, chosen: Sequence[bool] | None) -> Iterable[int]:
        return range(len(self.records)) if chosen is None else compress(range(len(chosen)), chosen)

    def has(self, key: str) -> list[bool]:
        """Which records hold a key."""
        if key not in self.keys:
            return [False] * len(self.records)
        return [record.get(key) is not None for record in self.records]

    def for_images(self, values: list[Any]) -> list[Any]:
        """A value for each record as a value for each image."""
        return values * len(self.sizes) if self.padded else values

    def sources(self, preferred: Sequence[SizeSource]) -> list[SizeSource]:
        """For each record, the first of the preferred sources of pixel counts that it holds."""
        sources = [SizeSource.BOX] * len(self.records)
        for source in reversed(preferred):
            if _SIZE_KEYS[source] in self.keys:
                sources = [
                    source if has else other for has, other in zip(self.has(_SIZE_KEYS[source]), sources, strict=True)
                ]
        return sources

    def boxes(self, box_format: str) -> Tensor:
        """The column of boxes. Those that know their own format must agree with the metric."""
        boxes = self.column("boxes")
        for record in self.records:
            if type(record["boxes"]) is not Tensor:
                own = getattr(getattr(record["boxes"], "format", None), "name", box_format).lower()
                if own != box_format:
                    raise InputError(
                        f"{self.name} holds {own} BoundingBoxes but the metric's box_format is {box_format!r}"
                    )
        return boxes

    def column(self, key: str, chosen: Sequence[bool] | None = None) -> Tensor:
        """A flat copy of one key's values in the chosen records."""
        if not self.padded and (chosen is None or all(chosen)):
            joined = self._join_quickly(key)
            if joined is not None:
                return joined
        return torch.cat([self._checked(index, key) for index in self._indices(chosen)])

    def _join_quickly(self, key: str) -> Tensor | None:
        """The usual case, with one tensor operation for the batch. None if each record needs a closer look."""
        try:
            parts = list(map(itemgetter(key), self.records))
            joined = torch.cat(parts)
        except (KeyError, TypeError, ValueError, RuntimeError):
            return None
        row, sizes = ((4,), [4 * size for size in self.sizes]) if key == "boxes" else ((), self.sizes)
        if joined.shape[1:] != row or list(map(Tensor.numel, parts)) != sizes or joined.device != self.device:
            return None
        if key in _WHOLE_NUMBERS:
            return joined if joined.dtype == torch.int64 else None
        if key in _FLAGS or joined.dtype in _EXACT_FLOATS:
            return joined
        return None if joined.is_floating_point() or joined.is_complex() else self._widened(joined)

    def _checked(self, index: int, key: str) -> Tensor:
        """One record's values, flat, and widened so that no later arithmetic can overflow."""
        value, row = self._tensor(index, key), (4,) if key == "boxes" else ()
        shape = (*self.shapes[index], *row)
        if value.shape != shape and (value.numel() or self.shapes[index].numel()):
            raise InputError(
                f"{self._path(index, key)} must have shape {list(shape)}, like its labels, not {list(value.shape)}"
            )
        if value.is_complex() or (key in _WHOLE_NUMBERS and value.is_floating_point() and value.numel()):
            raise InputError(
                f"{self._path(index, key)} must hold {'integers' if key in _WHOLE_NUMBERS else 'real numbers'}, not {value.dtype}"
            )
        value = value.reshape(-1, *row)
        if key in _WHOLE_NUMBERS:
            return value.long()
        return value if key in _FLAGS else self._widened(value)

    def _widened(self, values: Tensor) -> Tensor:
        if values.dtype in _EXACT_FLOATS:
            return values
        return values.float() if values.element_size() <= 2 or self.device.type == "mps" else values.double()

    def image_ids(self, chosen: Sequence[bool]) -> Tensor:
        """The ids of the chosen records. They may be ints or tensors, and may have stayed on the host."""
        values = [self.records[index]["image_id"] for index in self._indices(chosen)]
        if self.padded and not isinstance(values[0], Tensor):
            values = list(values[0]) if isinstance(values[0], Iterable) else values
        if all(isinstance(value, Integral) and -(2**63) <= int(value) < 2**63 for value in values):
            ids = send(values, self.device)
        else:
            ids = torch.cat([self._image_id(value) for value in values])
        if ids.shape[0] != (len(self.sizes) if self.padded else len(values)):
            raise InputError(
                f"{self.name} must hold one image_id for each image, not {ids.shape[0]} for {len(self.sizes)}"
            )
        return ids

    def _image_id(self, value: Any) -> Tensor:
        if isinstance(value, Integral) and -(2**63) <= int(value) < 2**63:
            return send([int(value)], self.device)
        if not isinstance(value, Tensor) or value.is_floating_point() or (value.numel() != 1 and not self.padded):
            raise InputError(f"image_id must be one 64-bit integer for each image, not {value!r}")
        return value.reshape(-1).to(self.device, torch.int64, non_blocking=self.device.type == "cuda")

    def pixels(self, source: SizeSource, chosen: Sequence[bool], box_format: str) -> Tensor:
        """The pixel counts of the chosen records."""
        if source is SizeSource.AREA:
            return self.column("area", chosen)
        if source is SizeSource.MASK:
            return torch.cat([self._mask_pixels(index) for index in self._indices(chosen)])
        return self._map_pixels(chosen, box_format)

    def _mask_pixels(self, index: int) -> Tensor:
        masks, shape = self._tensor(index, "masks"), tuple(self.shapes[index])
        if not self.shapes[index].numel() and not masks.numel():
            return masks.new_zeros(0, dtype=torch.int64)
        if masks.shape[:-2] not in (shape, (*shape, 1)):
            wanted = ", ".join(map(str, shape))
            raise InputError(f"{self._path(index, 'masks')} must have shape [{wanted}, H, W], not {list(masks.shape)}")
        return count_masks(masks).reshape(-1)

    def _map_pixels(self, chosen: Sequence[bool], box_format: str) -> Tensor:
        indices = list(self._indices(chosen))
        stacks = [
            as_stack(self._tensor(index, "semantic_map"), len(self.sizes) if self.padded else 1) for index in indices
        ]
        sizes = self.sizes if self.padded else [self.sizes[index] for index in indices]
        counts = send(sizes, self.device)
        owner, ids = expand_ranges(torch.ones_like(counts), counts, sum(sizes))
        stated = self.has("object_ids")
        if any(stated):
            defaults = [ids] if self.padded else ids.split(sizes)
            ids = torch.cat(
                [
                    self._checked(i, "object_ids") if stated[i] else usual
                    for i, usual in zip(indices, defaults, strict=True)
                ]
            )
        if self.padded:
            owner.masked_fill_(self._checked(0, "labels") == PADDING, -1)
        return count_in_stacks(stacks, owner, ids, to_corners(self.column("boxes", chosen), box_format))
