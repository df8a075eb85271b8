"""Intervals, checked by simulation. benchmarks/coverage.py runs the larger one."""

import numpy as np
import pytest
import torch

from aircraft_torch.functional.evaluation import match_scenes, score_parts
from aircraft_torch.functional.precision import class_mean
from aircraft_torch.functional.uncertainty import class_mean_interval, wilson_interval
from tests.cases import close, filled, simulated_detector


def test_levels_of_rare_classes_carry_a_caution():
    tables = [
        filled(*simulated_detector(np.random.default_rng(0), 60, classes=n), levels=[64]).report().intervals(5)
        for n in (1, 60)
    ]
    assert [table["caution"] for table in tables] == [["few objects", "", ""], ["rare classes"] * 3]


def test_wilson_matches_published_values():
    low, high = wilson_interval(torch.tensor([0.0, 0.5, 1.0]), torch.tensor([10, 100, 10]), 0.95)
    assert low.tolist() == pytest.approx([0, 0.4038, 0.7225], abs=1e-4)
    assert high.tolist() == pytest.approx([0.2775, 0.5962, 1], abs=1e-4)


@pytest.mark.parametrize("counts", [[33] * 100, [33] * 20 + [400] * 10, [5] * 12])
def test_the_accuracy_interval_covers(counts):
    rng, counts = np.random.default_rng(0), np.array(counts)
    true = rng.beta(8, 2, len(counts))
    draws = torch.from_numpy(rng.binomial(counts, true, (1000, len(counts))) / counts)
    covered = [
        low <= true.mean() <= high for low, high in (class_mean_interval(d, torch.tensor(counts), 0.95) for d in draws)
    ]
    assert 0.925 < np.mean(covered) < 0.975


@pytest.mark.parametrize("protocol", ["pixel", "coco"])
@pytest.mark.parametrize("seed", range(5))
def test_weights_equal_really_repeating_the_images(protocol, seed, device):
    rng = np.random.default_rng(seed)
    preds, targets = simulated_detector(rng, 25)
    weights = rng.integers(0, 4, 25)
    metric = filled(preds, targets, device, protocol=protocol)
    scores = score_parts(
        match_scenes(metric._scenes(), metric.protocol), torch.tensor(weights, dtype=torch.int32, device=device)
    )
    repeated = ([side[i] for i in np.repeat(np.arange(25), weights)] for side in (preds, targets))
    *levels, overall = filled(*repeated, protocol=protocol).report().levels()["map"]
    assert class_mean(scores.ap).tolist() == close([overall, *levels])


@pytest.mark.parametrize("classes", [1, 30])
def test_the_map_interval_covers(classes):
    """With 30 classes the plain percentile interval holds the truth only half of the time."""
    rng = np.random.default_rng(0)
    true = np.array(
        filled(*simulated_detector(rng, 20_000, classes=classes), batch=1000, levels=[1024]).report().levels()["map"]
    )
    tables = [
        filled(*simulated_detector(rng, 150, classes=classes), batch=150, levels=[1024]).report().intervals(100, 0.9)
        for _ in range(80)
    ]
    assert 0.8 < np.mean([(table["low"] <= true) & (true <= table["high"]) for table in tables]) < 0.98
