import math
import re

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from aircraft_torch import Hierarchy, InputError
from aircraft_torch.datasets.annotations import Annotations

CLASSES = {"variant": list("abcdef"), "family": list("WXYZ"), "manufacturer": ["M", "N"]}
HIERARCHY = Hierarchy(CLASSES, family_of=[3, 0, 1, 3, 2, 0], manufacturer_of=[1, 0, 1, 0])
REDUCTIONS = {"max": torch.amax, "sum": torch.sum, "logsumexp": torch.logsumexp}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("coarse", ["variant", "family", "manufacturer"])
def test_roll_up_equals_reducing_each_classs_scored_children(coarse, reduce, seed, device):
    scores = np.random.default_rng(seed).choice([math.nan, -math.inf, math.inf, -2000, 2000, 0.5, -1, 3], (20, 6))
    parents = HIERARCHY.parents("variant", coarse).numpy()
    expected = torch.full((20, len(CLASSES[coarse])), -math.inf, dtype=torch.float64)
    for row, parent in np.ndindex(*expected.shape):
        children = scores[row, (parents == parent) & (scores[row] > -math.inf)]
        if len(children):
            expected[row, parent] = REDUCTIONS[reduce](torch.tensor(children), 0)
    rolled = HIERARCHY.roll_up(torch.tensor(scores, device=device).view(4, 5, 6), "variant", coarse, reduce)
    torch.testing.assert_close(rolled.cpu(), expected.view(4, 5, -1))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradients_are_right_and_stay_finite_beside_masked_classes(reduce):
    scores = torch.randn(3, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: HIERARCHY.roll_up(x, "variant", "family", reduce), scores)
    masked = scores + torch.tensor([0, -math.inf, 0, -math.inf, 0, -math.inf])  # all of family W, and half of Z
    loss = torch.nn.functional.cross_entropy(
        HIERARCHY.roll_up(masked, "variant", "family", reduce), torch.tensor([1, 2, 3])
    )
    loss.backward()
    assert scores.grad[:, 1::2].eq(0).all()
    assert scores.grad[:, ::2].abs().gt(0).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_rolled_up_logits_give_the_summed_probabilities(dtype, device):
    logits = (30 + torch.randn(5, 6, generator=torch.Generator().manual_seed(0))).to(device, dtype)
    rolled = HIERARCHY.roll_up(logits, "variant", "family", "logsumexp")
    summed = HIERARCHY.roll_up(logits.softmax(1), "variant", "family", "sum")
    assert rolled.dtype == summed.dtype == dtype
    torch.testing.assert_close(rolled.softmax(1).cpu(), summed.cpu(), atol=16 * torch.finfo(dtype).eps, rtol=0)


class WithoutAtomicSums(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert not function.__name__.startswith(("index_add", "scatter_add"))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("reduce", ["sum", "logsumexp"])
def test_sums_on_a_gpu_repeat_to_the_last_bit(reduce, cuda):
    names = {"variant": list(map(str, range(100))), "family": list("WXYZ"), "manufacturer": ["M"]}
    hierarchy = Hierarchy(names, family_of=[0] * 60 + [3, 1] * 20, manufacturer_of=[0] * 4)  # Y has no variant
    scores = torch.randn(500, 100, generator=torch.Generator().manual_seed(0))
    on_gpu = scores.to(cuda)
    with WithoutAtomicSums():
        first, *others = (hierarchy.roll_up(on_gpu, "variant", "family", reduce) for _ in range(5))
    assert all(torch.equal(first, other) for other in others)
    expected = hierarchy.roll_up(scores.double(), "variant", "family", reduce)
    torch.testing.assert_close(first.cpu().double(), expected, atol=1e-4, rtol=0)


def test_an_unknown_reduction_is_refused():
    with pytest.raises(InputError, match="max, sum, logsumexp"):
        HIERARCHY.roll_up(torch.zeros(6), "variant", "family", "mean")


def test_every_real_class_names_its_manufacturer_once(real_data):
    hierarchy = Annotations(real_data / "fgvc-aircraft-2013b").hierarchy
    makers = hierarchy.full_names("manufacturer")
    full = {}
    for level, count in (("manufacturer", 30), ("family", 70), ("variant", 100)):
        names = hierarchy.full_names(level)
        assert len(set(names)) == count
        for name, maker in zip(names, hierarchy.parents(level, "manufacturer").tolist(), strict=True):
            words = re.findall(r"\w+", name.lower())
            assert name.startswith(makers[maker])
            assert len(set(words)) == len(words)
            assert not {"bae", "company", "corporation", "aircraft", "aviation"} & set(words)
        full.update(zip(hierarchy.classes(level), names, strict=True))
    expected = {
        "737-700": "Boeing 737-700",
        "Boeing 737": "Boeing 737",
        "ATR-42": "ATR-42",
        "BAE 146-200": "British Aerospace 146-200",
        "BAE-125": "British Aerospace 125",
        "Hawk T1": "British Aerospace Hawk T1",
        "DC-3": "Douglas DC-3",
        "F-16A/B": "Lockheed Martin F-16A/B",
        "Gulfstream IV": "Gulfstream IV",
        "Falcon 900": "Dassault Falcon 900",
    }
    assert {name: full[name] for name in expected} == expected
