"""VOC, DOTA, LVIS and VisDrone, each against its rule in plain loops."""

import json
import math

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from aircraft_torch import InputError, LimitError, PixelLevelMAP
from aircraft_torch.detection.engine import parts
from aircraft_torch.detection.engine.average_precision import Curves
from aircraft_torch.detection.engine.resampling import Resampler
from tests.cases import close, filled, numbers, one_image, random_case, tensors, with_gaps
from tests.references import coco_numbers, iou, rows

ELEVEN_POINTS = np.arange(0, 1.1, 0.1)


def average_precision(outcomes, objects, points=None):
    """`outcomes` is True or False for each prediction that counts, by falling score."""
    tp = np.cumsum(outcomes)
    curve = list(zip(tp / objects, tp / np.arange(1, len(tp) + 1), strict=True))

    def best(recall):
        return max((precision for reached, precision in curve if reached >= recall), default=0)

    if points is not None:
        return np.mean([best(point) for point in points])
    return sum(best(recall) for (recall, _), is_tp in zip(curve, outcomes, strict=True) if is_tp) / objects


def by_score(preds, label):
    own = [(image, row) for image, pred in enumerate(preds) for row in pred if row["labels"] == label]
    return sorted(own, key=lambda item: -item[1]["scores"])


def devkit_map(preds, targets, extra, passes, points):
    """The first of the best objects, whether it is free or not. `extra` is added to each side."""
    preds, targets = ([rows(image) for image in side] for side in (preds, targets))
    for row in (row for image in preds + targets for row in image):
        row["boxes"] = np.add(row["boxes"], [0, 0, extra, extra]).tolist()
    aps = []
    required = [row["labels"] for target in targets for row in target if not row.get("difficult")]
    for label in set(required):
        outcomes = []
        for image, pred in by_score(preds, label):
            objects = [row for row in targets[image] if row["labels"] == label]
            best = max(objects, key=lambda row: iou(pred["boxes"], row["boxes"]), default=None)
            if best is None or not passes(iou(pred["boxes"], best["boxes"])):
                outcomes.append(False)
            elif not best.get("difficult"):
                outcomes.append("taken" not in best)
                best["taken"] = True
        aps.append(average_precision(outcomes, required.count(label), points))
    return np.mean(aps or [math.nan])


DEVKITS = {
    "voc": (1, lambda value: value >= 0.5, None),
    "voc07": (1, lambda value: value >= 0.5, ELEVEN_POINTS),
    "dota": (0, lambda value: value > 0.5, ELEVEN_POINTS),
}


@pytest.mark.parametrize("seed", range(20))
def test_voc_and_dota(seed, device):
    preds, targets = random_case(seed, images=10, difficult=True)
    for target in targets:
        target.pop("iscrowd", None)
    for protocol, rule in DEVKITS.items():
        result = numbers(filled(preds, targets, device, protocol=protocol, trust=True))
        assert result["map"] == close(devkit_map(preds, targets, *rule))


def test_voc_counts_the_last_pixel_in_the_iou_and_in_the_size():
    preds, targets = [one_image([[3, 3, 6, 10]], [1.0])], [one_image([[3, 3, 10, 10]])]  # 32 of 64 pixels
    assert numbers(filled(preds, targets, protocol="voc"))["map_64_256"] == 1
    assert numbers(filled(preds, targets, protocol="dota"))["map_0_64"] == 0


def outside_regions(image, regions):
    """The rows that VisDrone's toolkit keeps, from a painted map whose pixels count from 1."""
    painted = np.zeros((400, 400), bool)
    for x1, y1, x2, y2 in regions:
        x, y = max(x1, 1), max(y1, 1)
        painted[y : y + y2 - y1 + 1, x : x + x2 - x1 + 1] = True
    kept = []
    for row in rows(image):
        x1, y1, x2, y2 = row["boxes"]
        x, y, w, h = (max(1, math.floor(value + 0.5)) for value in (x1, y1, x2 - x1, y2 - y1))
        if painted[y + 1 : y + h + 1, x + 1 : x + w + 1].sum() < w * h / 2:
            kept.append(row)
    return kept


def most_confident(pred, limit):
    return sorted(pred, key=lambda row: -row["scores"])[:limit]


def visdrone_class(preds, targets, label, threshold):
    taken = set()
    outcomes = []
    for image, pred in by_score(preds, label):
        free = [row for row in targets[image] if row["labels"] == label and id(row) not in taken]
        best = max(reversed(free), key=lambda row: iou(pred["boxes"], row["boxes"]), default=None)
        outcomes.append(best is not None and iou(pred["boxes"], best["boxes"]) >= threshold)
        if outcomes[-1]:
            taken.add(id(best))
    objects = sum(row["labels"] == label for target in targets for row in target)
    return average_precision(outcomes, objects), sum(outcomes) / objects


@pytest.mark.parametrize("seed", range(12))
def test_visdrone(seed, device):
    preds, targets = random_case(seed, images=10)
    for pred in preds:  # halves, which have to be rounded up
        pred["boxes"] = np.add(pred["boxes"], [-0.5, 0, 0, 0.5]).tolist() if pred["boxes"] else []
    regions = [target.get("ignored_regions", ()) for target in with_gaps(seed, preds, targets)]
    targets = [
        {"boxes": target["boxes"], "labels": target["labels"], "ignored_regions": own}
        for target, own in zip(targets, regions, strict=True)
    ]
    result = numbers(filled(preds, targets, device, protocol="visdrone", max_detections=[1, 5, 12], trust=True))

    preds, targets = (list(map(outside_regions, side, regions)) for side in (preds, targets))
    holders = [label for target in targets for label in {row["labels"] for row in target}]
    for limit in (1, 5, 12):
        kept = [most_confident(pred, limit) for pred in preds]
        of_class = {
            label: [visdrone_class(kept, targets, label, 0.5 + 0.05 * step) for step in range(10)]
            for label in set(holders)
        }
        ap, recall = np.mean([of_class[label] for label in holders], axis=(0, 1))
        assert result[f"mar_{limit}"] == close(recall)
    assert result["map"] == close(ap)


def as_columns(image_rows, keys):
    return {key: [row[key] for row in image_rows] for key in keys}


@pytest.mark.parametrize("seed", range(12))
def test_lvis_is_coco_on_the_predictions_that_its_lists_allow(seed, device):
    preds, targets = random_case(seed, images=10)
    lists = with_gaps(seed, preds, targets)
    key = "neg_category_ids"
    targets = [target | ({key: own[key]} if key in own else {}) for target, own in zip(targets, lists, strict=True)]
    result = numbers(filled(preds, targets, device, protocol="lvis", max_detections=7, trust=True))

    allowed = []
    for pred, target in zip(preds, targets, strict=True):
        checked = [*target["labels"], *target.get(key, pred["labels"])]
        kept = [row for row in most_confident(rows(pred), 7) if row["labels"] in checked]
        allowed.append(as_columns(kept, pred))
    expected = coco_numbers(allowed, targets)
    expected["mar_7"] = expected["mar_100"]
    shared = expected.keys() & result.keys()
    assert len(shared) == 10
    assert {key: result[key] for key in shared} == close({key: expected[key] for key in shared})


@pytest.mark.parametrize("protocol", ["pixel", "coco", "lvis", "voc", "visdrone"])
def test_what_was_not_labelled_is_left_out_under_every_protocol(protocol):
    first, second, third, in_region = ([x, 10, x + 20, 30] for x in (10, 50, 90, 130))
    pred = {"boxes": [first, second, third, third, third, in_region], "labels": [0, 1, 0, 1, 2, 0]}
    pred["scores"] = [0.1, 0.1, 0.9, 0.9, 0.9, 0.9]
    target = {"boxes": [first, second, in_region], "labels": [0, 1, 1], "ignored_regions": ([135, 0, 200, 50],)}
    target |= {"neg_category_ids": (), "not_exhaustive_category_ids": (0,)}
    report = filled([pred], [target], protocol=protocol).report()
    assert [row["map"] for row in report.classes() if row["level"] == "all"] == close([1, 0.5])
    assert report.left_out() == {
        "objects_in_ignored_regions": 1,
        "predictions_in_ignored_regions": 1,
        "predictions_of_classes_not_checked_in_their_image": 1,
        "predictions_without_a_match_in_partly_labelled_classes": 1,
    }
    assert report.describe_scored().startswith("Scored 1 image with 2 objects and 6 predictions.")
    assert report.errors()[-1]["fp"] == 1


def test_real_lvis_from_tensors(real_data):
    folder = real_data / "detection" / "lvis-100"
    truth, results, expected = (json.loads((folder / f"{name}.json").read_text()) for name in ("gt", "dt", "expected"))

    def side(annotations, image, **keys):
        own = [row for row in annotations if row["image_id"] == image["id"]]
        keys |= {"boxes": "bbox", "labels": "category_id"}
        return {ours: [row[theirs] for row in own] for ours, theirs in keys.items()}

    preds = [side(results, image, scores="score") for image in truth["images"]]
    targets = [
        side(truth["annotations"], image, area="area")
        | {key: tuple(image[key]) for key in ("neg_category_ids", "not_exhaustive_category_ids")}
        | {"image_id": image["id"]}
        for image in truth["images"]
    ]
    frequencies = {category["id"]: category["frequency"] for category in truth["categories"]}
    result = numbers(filled(preds, targets, protocol="lvis", box_format="xywh", class_frequencies=frequencies))
    keys = ["map", "map_50", "map_75", "map_small", "map_medium", "map_large", "map_rare", "map_common"]
    keys += ["map_frequent", "mar_300", "mar_small", "mar_medium", "mar_large"]
    assert [result[key] for key in keys] == close(list(expected["bbox"].values()))


@pytest.mark.parametrize("protocol", ["lvis", "visdrone"])
def test_padding_image_order_and_ranges_of_classes_change_nothing(protocol, device, monkeypatch):
    preds, targets = random_case(5, images=12)
    keys = ("ignored_regions", "neg_category_ids", "not_exhaustive_category_ids")
    targets = [
        {key: target.get(key, ()) for key in ("boxes", "labels", *keys)} | {"image_id": number}
        for number, target in enumerate(with_gaps(5, preds, targets))
    ]
    options = {"protocol": protocol, "trust": True, "class_frequencies": dict.fromkeys(targets[0]["labels"], "r")}
    expected = close(numbers(filled(preds, targets, **options)))
    assert numbers(filled(preds[::-1] + preds[:2], targets[::-1] + targets[:2], device, **options)) == expected

    def padded(images):
        def column(key):
            rows = [torch.as_tensor(image[key], dtype=torch.int64 if key in keys else None) for image in images]
            rows = [some.reshape(-1, 4) if key == "ignored_regions" else some for some in rows]
            return pad_sequence(rows, batch_first=True, padding_value=-1).to(device)

        return {key: column(key) for key in images[0] if key != "image_id"}

    metric = PixelLevelMAP(**options).to(device)
    metric.update(padded(tensors(preds)), padded(tensors(targets)))
    assert numbers(metric) == expected
    monkeypatch.setattr(parts, "chunk_rows", lambda _: 1)
    assert numbers(metric) == expected


def test_a_resample_weighs_the_classes_by_its_own_images():
    preds, targets = random_case(5, images=12)
    report = filled(preds, targets, protocol="visdrone", trust=True).report()
    half = Resampler(Curves(report.matches)).mean_ap(torch.arange(12)[None] % 2 == 1)[0, 0].item()
    assert half == close(numbers(filled(preds[1::2], targets[1::2], protocol="visdrone", trust=True))["map"])
    assert report.intervals(resamples=20)[-1]["map"] == close(report.summary["map"])


@pytest.mark.parametrize(
    ("gaps", "error", "message"),
    [
        ({"ignored_regions": (1, 2, 3, 4)}, InputError, r"numbers of shape \[K, 4\]"),
        ({"ignored_regions": ([9, 9, 3, 4],)}, InputError, "an ignored region"),
        ({"ignored_regions": ([0, 0, math.nan, 4],)}, InputError, "an ignored region"),
        ({"ignored_regions": ([0, 0, 3, 4],) * 1001}, LimitError, "1,001 ignored regions"),
        ({"neg_category_ids": (0.5,)}, InputError, r"integers of shape \[K\]"),
        ({"neg_category_ids": ("cat",)}, InputError, r"integers of shape \[K\]"),
        ({"not_exhaustive_category_ids": 3}, InputError, r"integers of shape \[K\]"),
    ],
)
def test_bad_lists(gaps, error, message):
    box = [[0, 0, 20, 20]]
    with pytest.raises(error, match=message):
        filled([one_image(box, [1.0])], [one_image(box, **gaps)]).compute()
