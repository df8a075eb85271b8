"""Packed sorting against NumPy's `lexsort`."""

import numpy as np
import pytest
import torch

from aircraft_torch.utils.sorting import falling, invert, order_by, order_by_small_key, rising
from aircraft_torch.utils.tensors import compact


def random_key(rng, rows, device):
    """A key with many ties, both ends of its range, and values one bit apart; and what `lexsort` needs for it."""
    if rng.random() < 0.5:
        bound = int(rng.choice([1, 2, 3, 256, 257, 2**15, 2**31, 2**40 + 1, 2**62]))
        values = rng.choice([0, bound - 1, bound // 2, max(bound // 2 - 1, 0), *rng.integers(bound, size=3)], rows)
        return rising(compact(torch.tensor(values, device=device), bound), bound), values
    info = np.finfo(np.float32 if rng.random() < 0.5 else np.float64)
    pool = np.array([0, info.smallest_subnormal, 1, 1 + info.eps, info.max, np.inf, *rng.random(3)], info.dtype)
    values = rng.choice(np.r_[pool, -pool], rows)
    return falling(torch.tensor(values, device=device)), -values


@pytest.mark.parametrize("rows", [0, 1, 2, 255, 256, 257, 70_000])
def test_the_order_is_stable_for_keys_of_any_width(rows, device):
    rng = np.random.default_rng(rows)
    for _ in range(10 if rows > 1000 else 100):
        keys, columns = zip(*(random_key(rng, rows, device) for _ in range(rng.integers(1, 4))), strict=True)
        before = [key.values.clone() for key in keys]
        order, expected = order_by(*keys), np.lexsort(columns[::-1])
        assert np.array_equal(order.cpu(), expected)
        assert np.array_equal(invert(order).cpu(), expected.argsort())
        assert all(torch.equal(key.values, values) for key, values in zip(keys, before, strict=True))


@pytest.mark.parametrize("bound", [2, 65_536, 65_537])
def test_a_small_key_gives_the_stable_order(bound, device):
    values = torch.randint(max(bound - 300, 0), bound, (5000,), generator=torch.Generator().manual_seed(0))
    assert order_by_small_key(values.to(device), bound).tolist() == values.argsort(stable=True).tolist()
