"""Stable sorting by several keys at once.

A row's keys and its number are packed into one 64-bit integer, the number in the lowest bits.
Sorting those integers alone then gives the order, with ties by arrival, and moves no index beside
them. Keys that are too wide for that take several passes, from the least significant bits up.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aircraft_torch.utils.tensors import numpy_can_read, positions, take

_WORD_BITS = 63  # the sign is left to signed keys


class Key(NamedTuple):
    """One integer for each row, signed or not, that fits some number of bits."""

    values: Tensor
    bits: int


def rising(values: Tensor, bound: int) -> Key:
    """Sorts integers in `[0, bound)` from the lowest."""
    return Key(values, max(bound - 1, 1).bit_length())


def falling(values: Tensor) -> Key:
    """Sorts float32 or float64 values from the highest."""
    integer = torch.int32 if values.dtype == torch.float32 else torch.int64
    pattern = (0.0 - values).view(integer)  # unlike negation, this gives both zeros the same bits
    limits = torch.iinfo(integer)
    return Key(pattern.bitwise_xor_((pattern >> (limits.bits - 1)).bitwise_and_(limits.max)), limits.bits)


def order_by(*keys: Key) -> Tensor:
    """The stable order of rows by some keys, the most significant first."""
    rows = keys[0].values
    row_bits = rows.shape[0].bit_length()
    waiting = list(keys)
    order = None
    while True:
        words = positions(rows)
        used = row_bits
        while waiting and used < _WORD_BITS:
            values, bits = waiting.pop()
            room = _WORD_BITS - used
            if bits > room:
                waiting.append(Key(values >> room, bits - room))
                values = values & ((1 << room) - 1)
            words.add_(values if order is None else take(values, order), alpha=1 << used)
            used += bits
        step = _sorted(words).bitwise_and_((1 << row_bits) - 1)
        order = step if order is None else take(order, step)
        if not waiting:
            return order


def order_by_small_key(values: Tensor, bound: int) -> Tensor:
    """`order_by(rising(values, bound))`. For 16 bits NumPy has a radix sort, which takes two thirds of the time."""
    if bound > 1 << 16 or not numpy_can_read(values):
        return order_by(rising(values, bound))
    return torch.from_numpy(values.numpy().astype(np.uint16).argsort(kind="stable"))


def invert(order: Tensor) -> Tensor:
    """Where each row went under a permutation."""
    place = torch.arange(order.shape[0], dtype=torch.int32, device=order.device)
    return torch.empty_like(place).scatter_(0, order, place)


def _sorted(words: Tensor) -> Tensor:
    """Sort a tensor that may be overwritten. NumPy's sort is vectorised, and needs no second buffer."""
    if not numpy_can_read(words):
        return words.sort().values
    words.numpy().sort()
    return words
