"""Matches that are joined from ranges of classes are those of the whole set, in every row."""

from dataclasses import fields, is_dataclass, replace

import pytest
import torch

from aircraft_torch.detection.engine import parts
from aircraft_torch.detection.engine.pipeline import match_and_apply
from aircraft_torch.detection.protocol import PRESETS
from tests.cases import filled, random_case


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


@pytest.mark.parametrize("protocol", PRESETS)
@pytest.mark.parametrize("seed", range(6))
def test_joined_matches_equal_those_of_one_matching(seed, protocol, device, monkeypatch):
    case = random_case(seed, images=15, difficult=True, sized=seed % 2)
    metric = filled(*case, device, protocol=protocol, trust=True, max_detections=[None, 2][seed % 3 == 0])
    data = metric.detection_set()
    if seed >= 4:
        data = replace(data, gt=data.gt.with_columns(in_slice=torch.arange(len(data.gt), device=device) % 3 > 0))

    whole, (classes,) = match_and_apply(lambda matches: matches.class_labels.tolist(), data, metric.protocol)
    monkeypatch.setattr(parts, "_SAMPLE_STEP", 1)
    monkeypatch.setattr(parts, "chunk_rows", lambda _: 3)
    joined, ranges = match_and_apply(lambda matches: matches.class_labels.tolist(), data, metric.protocol)

    assert len(ranges) > 1 or len(classes) == 1
    assert [label for labels in ranges for label in labels] == classes
    assert plain(replace(joined, matched_gt=joined.matched_gt.long())) == plain(whole)
    assert (joined.counts_as_tp is joined.finds_gt) == (whole.counts_as_tp is whole.finds_gt)
