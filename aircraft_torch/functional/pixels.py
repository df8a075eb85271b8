"""How many pixels each object covers in a map of ids or classes, or in a mask.

A map is mostly long runs of one value. One pass marks where the value changes, and the rest of
the work is on the runs, which are hundreds of times fewer than the pixels.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.errors import InputError
from aircraft_torch.functional.segments import (
    expand_ranges,
    large_empty,
    positions,
    running_total,
    send,
    take,
    where_true,
)

_BLOCK = 512  # marks are counted in blocks of 64 words of 8
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class _Layout(NamedTuple):
    """Where each map lies when all are laid end to end."""

    start: Tensor
    end: Tensor
    height: Tensor
    width: Tensor


class _Runs(NamedTuple):
    start: Tensor
    length: Tensor
    key: Tensor  # of the (value, map)


def count_pixels(semantic_map: Tensor, object_ids: Tensor | Sequence[int], boxes: Tensor | None = None) -> Tensor:
    """Count the pixels that hold each object's value.

    Args:
        semantic_map: integers, `[H, W]`, or a batch `[B, H, W]`.
        object_ids: each object's value, `[N]`, or `[B, N]` for a batch. A value that is absent counts 0.
        boxes: xyxy, `[N, 4]` or `[B, N, 4]`. Objects that share a value each count the pixels whose
            centres lie inside their own box. Needed only then.

    Returns:
        int64 counts in the shape of `object_ids`, on the map's device.

    >>> semantic_map = torch.tensor([[1, 1, 0, 2], [1, 0, 0, 2]])
    >>> count_pixels(semantic_map, [1, 2, 3]).tolist()
    [3, 2, 0]
    >>> count_pixels(semantic_map, [1, 1], torch.tensor([[0, 0, 1, 2], [1, 0, 4, 2]])).tolist()
    [2, 1]
    """
    semantic_map = torch.as_tensor(semantic_map).as_subclass(Tensor)
    device = semantic_map.device
    ids = torch.as_tensor(object_ids, device=device)
    stack = as_stack(semantic_map, ids.shape[0] if ids.dim() == 2 else 1)
    if ids.dim() not in (1, 2) or (ids.is_floating_point() and ids.numel()):
        raise InputError(f"object_ids must be integers of shape [N] or [B, N], not {ids.dtype} {list(ids.shape)}")
    if boxes is not None:
        boxes = torch.as_tensor(boxes, device=device).as_subclass(Tensor)
        if boxes.shape != (*ids.shape, 4) and (boxes.numel() or ids.numel()):
            raise InputError(f"boxes must have shape {[*ids.shape, 4]}, like object_ids, not {list(boxes.shape)}")
        boxes = boxes.reshape(-1, 4)
    owner = positions(stack)[:, None].expand(-1, ids.shape[-1]).reshape(-1)
    return count_in_stacks([stack], owner, ids.reshape(-1).long(), boxes).view(ids.shape)


def as_stack(semantic_map: Tensor, maps: int) -> Tensor:
    """Check that a tensor holds that many maps, perhaps with an axis of one channel, and view it as `[maps, H, W]`."""
    lead = [size for size in semantic_map.shape[:-2] if size != 1]
    if semantic_map.dim() < 2 or lead != ([] if maps == 1 else [maps]):
        wanted = "[H, W]" if maps == 1 else f"[{maps}, H, W]"
        raise InputError(f"semantic_map must have shape {wanted}, one value a pixel, not {list(semantic_map.shape)}")
    if semantic_map.is_floating_point() or semantic_map.is_complex():
        raise InputError(f"semantic_map must hold integers, not {semantic_map.dtype}: was it scaled like an image?")
    return semantic_map.reshape(maps, *semantic_map.shape[-2:])


def count_in_stacks(stacks: Sequence[Tensor], owner: Tensor, ids: Tensor, boxes: Tensor | None) -> Tensor:
    """`count_pixels` for maps of any sizes, with one host sync in all.

    Args:
        stacks: `[B, H, W]` tensors, whose maps are numbered through from 0.
        owner: `[K]`, each object's map, or -1 for padding, which counts 0.
        ids: `[K]`, int64.
        boxes: `[K, 4]`.
    """
    if not ids.shape[0] or not any(stack.numel() for stack in stacks):
        return torch.zeros_like(ids)
    offsets = [0, *accumulate(-(-stack.numel() // _BLOCK) * _BLOCK for stack in stacks)]
    places = [
        (at + i * h * w, at + (i + 1) * h * w, h, w)
        for at, (b, h, w) in zip(offsets, (s.shape for s in stacks), strict=False)
        for i in range(b)
    ]
    layout = _Layout(*send(list(zip(*places, strict=True)), ids.device).unbind())
    maps = len(places)

    # A slot is a (value, map) that objects ask for: the position of the first such key in sorted order.
    key = owner.add(ids, alpha=maps + 1)
    keys = key.sort().values
    slot = torch.searchsorted(keys, key)
    shares = (torch.searchsorted(keys, key, right=True).sub_(slot) > 1).logical_and_(owner >= 0)
    frames = None if boxes is None else _frames(boxes, layout, owner.clamp(min=0))
    rows = shares if frames is None else (frames[3] - frames[1]).clamp_(min=0).mul_(shares)

    words = _mark_changes(stacks, offsets, layout.start).view(torch.int64)
    # Adding words adds their eight marks side by side, far faster than counting bools.
    in_blocks = words.view(-1, _BLOCK // 8).sum(1).view(torch.uint8)
    totals = [
        part.sum() for part in (shares, rows, *in_blocks.split([(b - a) * 8 // _BLOCK for a, b in pairwise(offsets)]))
    ]
    sharers, box_rows, *run_counts = torch.stack(totals).tolist()  # the one host sync

    runs = _read_runs(stacks, offsets, layout, _find_marks(words, sum(run_counts)), run_counts)
    run_slot = torch.searchsorted(keys, runs.key).clamp_(max=keys.shape[0] - 1)
    runs.length.mul_(take(keys, run_slot) == runs.key)  # runs that no object asks for count nothing
    counts = take(torch.zeros_like(ids).index_add_(0, run_slot, runs.length), slot)
    if not sharers:
        return counts
    if frames is None:
        raise InputError("some objects share a value in object_ids, so their boxes are needed to tell them apart")
    thing, y = expand_ranges(frames[1], rows, box_rows)
    own_map = take(owner, thing)
    line = (
        y.mul_(take(layout.width, own_map)).add_(take(layout.start, own_map)).add_(take(slot, thing), alpha=offsets[-1])
    )
    spans = torch.stack([line + take(frames[0], thing), line + take(frames[2], thing)])
    left, right = _pixels_before(spans, runs.start.add(run_slot, alpha=offsets[-1]), runs.length).unbind()
    return counts.mul_(~shares).index_add_(0, thing, (right - left).clamp_(min=0))


def count_masks(masks: Tensor) -> Tensor:
    """int64 areas of `[..., H, W]` masks. A soft mask covers the pixels above 0.5."""
    covered = masks > 0.5 if masks.is_floating_point() else masks.bool()
    # Summing bools widens all of them first. A narrow type for the rows keeps that copy small.
    return covered.sum(-1, dtype=torch.int16 if masks.shape[-1] < 1 << 15 else torch.int32).sum(-1)


def _frames(boxes: Tensor, layout: _Layout, owner: Tensor) -> Tensor:
    """`[4, K]`: the half-open ranges of the pixels whose centres lie in each box, cut to the map."""
    edges = boxes.T.to(torch.promote_types(boxes.dtype, torch.float32)).sub(0.5).ceil_().nan_to_num_().clamp_(0, 2**31)
    limits = torch.stack([take(layout.width, owner), take(layout.height, owner)])
    return torch.minimum(edges.long(), limits.repeat(2, 1))


def _flat(stack: Tensor) -> Tensor:
    """Torch has few operations on wide unsigned types, so those are seen as signed."""
    return stack.reshape(-1).view(_SIGNED.get(stack.dtype, stack.dtype))


def _mark_changes(stacks: Sequence[Tensor], offsets: list[int], map_start: Tensor) -> Tensor:
    marks = large_empty([offsets[-1] + 1], torch.bool, map_start.device)
    for stack, start, stop in zip(stacks, offsets, offsets[1:], strict=False):
        if size := stack.numel():
            flat = _flat(stack)
            torch.ne(flat[1:], flat[:-1], out=marks[start + 1 : start + size])
            marks[start + size : stop].zero_()
    return marks.index_fill_(0, map_start, True)[:-1]


def _find_marks(words: Tensor, marks: int) -> Tensor:
    """Most words hold no mark, so the words are searched first. Any padding of that search comes last, and is cut."""
    word = where_true(words, marks)
    within = where_true(take(words, word).view(torch.bool), marks)
    return (within & 7).add_(take(word, within >> 3), alpha=8)


def _read_runs(
    stacks: Sequence[Tensor], offsets: list[int], layout: _Layout, start: Tensor, counts: list[int]
) -> _Runs:
    values = []
    for stack, offset, own in zip(stacks, offsets, start.split(counts), strict=False):
        value = take(_flat(stack), own - offset if offset else own).long()
        values.append(value & torch.iinfo(stack.dtype).max if stack.dtype in (torch.uint16, torch.uint32) else value)
    owner = torch.searchsorted(layout.end, start, right=True)
    end = take(layout.end, owner)
    torch.minimum(end[:-1], start[1:], out=end[:-1])
    return _Runs(start, end.sub_(start), owner.add_(torch.cat(values), alpha=layout.start.shape[0] + 1))


def _pixels_before(places: Tensor, start: Tensor, length: Tensor) -> Tensor:
    """How many pixels of some disjoint runs lie before each place."""
    start, order = start.sort()
    length = take(length, order)
    last = torch.searchsorted(start, places.view(-1)).sub_(1).clamp_(min=0)
    inside = torch.minimum((places.view(-1) - take(start, last)).clamp_(min=0), take(length, last))
    return inside.add_(take(running_total(length), last)).view_as(places)
