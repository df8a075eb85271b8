"""A geometry, a protocol and a per-object column are each one class or entry, as docs/architecture.md says."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from aircraft_torch import PixelLevelMAP
from aircraft_torch.detection import protocol
from aircraft_torch.detection.geometry import registry
from aircraft_torch.detection.geometry.base import Geometry
from aircraft_torch.detection.metric import batch, columns, state
from tests import references
from tests.cases import close, filled, numbers, one_image, random_case, tensors


@dataclass(frozen=True)
class Squares(Geometry):
    """Rows of x, y and side."""

    rows: torch.Tensor

    def area(self):
        return self.rows[:, 2].double() ** 2

    def bounds(self):
        return torch.cat([self.rows[:, :2], self.rows[:, :2] + self.rows[:, 2:]], dim=1)

    def paired_iou(self, gt, is_crowd):
        low = torch.maximum(self.bounds(), gt.bounds())[:, :2]
        high = torch.minimum(self.bounds(), gt.bounds())[:, 2:]
        intersection = (high - low).clamp(min=0).prod(1).double()
        return intersection / torch.where(is_crowd, self.area(), self.area() + gt.area() - intersection)


@pytest.mark.parametrize("seed", range(10))
def test_a_new_geometry(seed, monkeypatch):
    monkeypatch.setitem(registry.SHAPE_FORMATS, "squares", registry.ShapeFormat(3, Squares))
    preds, targets = random_case(seed, images=10)
    for image in preds + targets:
        image["boxes"] = [[x1, y1, x2, y1 + x2 - x1] for x1, y1, x2, _ in image["boxes"]]
        image.pop("area", None)

    def as_squares(images):
        return [
            i | {"boxes": torch.cat([i["boxes"][:, :2], i["boxes"][:, 2:3] - i["boxes"][:, :1]], 1)}
            for i in tensors(images)
        ]

    options = {"protocol": "coco", "iou_thresholds": [0.05, 0.5]}
    metric = PixelLevelMAP(box_format="squares", **options)
    metric.update(as_squares(preds), as_squares(targets))
    as_boxes = filled(preds, targets, **options)
    assert numbers(metric) == close(numbers(as_boxes))
    assert metric.report().errors().rows == as_boxes.report().errors().rows


def eleven_point_map(preds, targets, points):
    """Plain loops: the best object and no second choice, IoU >= 0.5, and ties in order of arrival."""
    aps = []
    for label in {label for target in targets for label in target["labels"]}:
        objects = [[row for row in references.rows(target) if row["labels"] == label] for target in targets]
        rows = [
            (row, image) for image, pred in enumerate(preds) for row in references.rows(pred) if row["labels"] == label
        ]
        taken = set()
        curve = []
        for count, (row, image) in enumerate(sorted(rows, key=lambda item: -item[0]["scores"]), 1):
            ious = [(references.iou(row["boxes"], gt["boxes"]), index) for index, gt in enumerate(objects[image])]
            iou, index = max(ious, default=(0, None))
            if iou >= 0.5:
                taken.add((image, index))
            curve.append((len(taken) / sum(map(len, objects)), len(taken) / count))
        aps.append(np.mean([max((p for recall, p in curve if recall >= point), default=0) for point in points]))
    return np.mean(aps)


@pytest.mark.parametrize("seed", range(10))
def test_a_new_protocol(seed, monkeypatch):
    points = tuple(np.arange(0, 1.1, 0.1).tolist())
    rules = {"threshold_is_inclusive": True, "merges_equal_scores": False, "recall_points": points}
    monkeypatch.setitem(protocol.PRESETS, "eleven", replace(protocol.PRESETS["pixel"], name="eleven", **rules))
    preds, targets = random_case(seed, images=10)
    targets = [{key: target[key] for key in ("boxes", "labels")} for target in targets]
    assert numbers(filled(preds, targets, protocol="eleven"))["map"] == close(eleven_point_map(preds, targets, points))


def test_a_protocol_with_uneven_recall_points_is_refused():
    with pytest.raises(ValueError, match="even steps"):
        replace(protocol.PRESETS["coco"], recall_points=tuple(np.arange(1, 41) / 40))


def test_a_new_column_reaches_the_matches_and_older_states_still_load(monkeypatch):
    box = [[0.0, 0, 20, 20]]
    older = filled([one_image(box, [1.0])], [one_image(box)])
    older.persistent(True)
    table = (*columns.OPTIONAL_COLUMNS, columns.OptionalColumn("occlusion", ("gt",), torch.int64))
    for module in (columns, batch, state):
        monkeypatch.setattr(module, "OPTIONAL_COLUMNS", table)
    metric = PixelLevelMAP()
    metric.load_state_dict(older.state_dict())
    metric.update(tensors([one_image(box, [1.0])]), tensors([one_image(box, occlusion=[2])]))
    assert metric.report().matches.gt.columns["occlusion"].tolist() == [0, 2]
