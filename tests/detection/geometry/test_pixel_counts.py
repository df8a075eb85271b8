import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aircraft_torch import InputError, count_pixels
from aircraft_torch.detection.geometry.pixel_counts import measure_in_maps, measure_masks
from aircraft_torch.utils.images import read_map

DTYPES = [np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64]


def by_loops(values, ids, boxes):
    ys, xs = np.indices(values.shape) + 0.5
    inside = [(x1 <= xs) & (xs < x2) & (y1 <= ys) & (ys < y2) for x1, y1, x2, y2 in boxes]
    return [int(((values == id_) & (own | (ids.count(id_) == 1))).sum()) for id_, own in zip(ids, inside, strict=True)]


def random_map(rng, dtype):
    palette = np.array([0, 1, 2, 3, np.iinfo(dtype).max, np.iinfo(dtype).min + 9], dtype)
    values = rng.choice(palette, rng.integers(0, 9, 2)).repeat(rng.integers(1, 5), 0).repeat(rng.integers(1, 30), 1)
    ids = rng.choice([*palette.tolist(), 257], rng.integers(0, 6)).tolist()
    corner = rng.integers(-4, 40, (len(ids), 2)) / 2
    return values, ids, np.hstack([corner, corner + rng.integers(0, 90, corner.shape) / 2])


@pytest.fixture(params=[False, True])
def either_route(request, monkeypatch):
    """A GPU finds marks without a sync, by calls that work on the CPU too."""
    if request.param:
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)


@pytest.mark.usefixtures("either_route")
@given(st.integers(0, 10**6))
def test_maps_of_mixed_sizes_and_types_equal_loops(device, seed):
    rng = np.random.default_rng(seed)
    cases = [random_map(rng, DTYPES[i]) for i in rng.integers(0, len(DTYPES), 4)]
    owner = torch.tensor([i for i, (_, ids, _) in enumerate(cases) for _ in ids], dtype=torch.int64, device=device)
    ids = torch.tensor([id_ for _, some, _ in cases for id_ in some], dtype=torch.int64, device=device)
    stacks = [torch.from_numpy(values)[None].to(device) for values, _, _ in cases]
    boxes = torch.from_numpy(np.vstack([case[2] for case in cases])).to(device)
    counts = measure_in_maps(stacks, owner, ids, boxes).pixels
    assert counts.tolist() == [count for case in cases for count in by_loops(*case)]


def test_a_batch_keeps_its_maps_apart_and_may_be_strided(device):
    maps = torch.tensor([[[1, 1], [0, 2]], [[2, 2], [2, 1]]], device=device).transpose(1, 2)
    counts = count_pixels(maps, torch.tensor([[1, 2], [1, 2]]))
    assert (counts.tolist(), counts.dtype, counts.device) == ([[2, 1], [1, 3]], torch.int64, device)
    assert count_pixels(maps[0] > 0, [1]).tolist() == [3]
    assert count_pixels(maps[0], []).tolist() == []


def test_masks_are_counted_without_overflow(device):
    wide = torch.full((1, 300, 40_000), 255, dtype=torch.uint8, device=device)
    soft = torch.tensor([[[0.5, 0.51, 1.0]]], device=device)
    assert measure_masks([wide, soft], torch.zeros(2, 4, device=device)).pixels.tolist() == [12_000_000, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(4, 4), [1]), "must hold integers"),
        ((torch.ones(3, 4, 4, dtype=torch.uint8), [1]), "one value a pixel"),
        ((torch.ones(4, 4, dtype=torch.uint8), [1.5]), "object_ids must be integers"),
        ((torch.ones(4, 4, dtype=torch.uint8), [1, 1]), "boxes are needed"),
        ((torch.ones(4, 4, dtype=torch.uint8), [1, 2], torch.zeros(1, 4)), "boxes must have shape"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        count_pixels(*arguments)


@pytest.mark.parametrize(
    "folder", ["pennfudan/masks", "voc/SegmentationObject", "cityscapes/instanceIds", "coco-panoptic/png"]
)
def test_real_maps_give_the_recorded_counts(folder, real_data, device):
    folder = real_data / "maps" / folder
    recorded = json.loads((folder.parent / "derived" / "pixel_counts.json").read_text())
    assert sorted(recorded) == sorted(path.name for path in folder.iterdir())
    for name, counts in recorded.items():
        assert count_pixels(read_map(folder / name).to(device), list(map(int, counts))).tolist() == list(
            counts.values()
        )
