"""The engine against pycocotools and against plain loops."""

import importlib.util
import json
import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from aircraft_torch import LimitError
from aircraft_torch.detection.engine import parts, pipeline, resampling
from aircraft_torch.detection.engine.matching import Attempts, Choices, MatchRules, match_greedily
from aircraft_torch.detection.geometry import sweep
from tests import references
from tests.cases import COCO_SETS, close, filled, load_coco_set, numbers, one_image, random_case
from tests.conftest import run_python

EDGES = [64, 256, 1024, 9216]
SPANS = list(pairwise([0, *EDGES, math.inf]))


def assert_pixel_rules(preds, targets, device, threshold=0.5, **options):
    metric = filled(preds, targets, device, iou_thresholds=[threshold], **options)
    result, report, events = (
        numbers(metric),
        metric.report().to_dict(),
        references.pixel_events(preds, targets, threshold),
    )
    overall = references.pixel_level(events)
    assert (result["map"], result["mar"]) == close((overall["map"], overall["mar"]))
    for level, span in zip(report["levels"], SPANS, strict=True):
        ours = {key: level[key] for key in ("objects", "tp", "fp", "fn")} | {
            key: result[f"{key}_{level['name']}"] for key in ("map", "mar")
        }
        assert ours == close(references.pixel_level(events, *span))


@pytest.mark.parametrize("seed", range(120))
def test_coco_equals_pycocotools_on_random_cases(seed, device):
    preds, targets = random_case(seed)
    if seed % 2:
        ids = np.random.default_rng(seed).permutation(50)[: len(targets)].tolist()
        targets = [{**target, "image_id": id_} for target, id_ in zip(targets, ids, strict=True)]
    expected = references.coco_numbers(preds, targets)
    result = numbers(filled(preds, targets, device, torch.float32 if seed % 3 else torch.float64, protocol="coco"))
    assert {key: result[key] for key in expected} == close(expected)


@pytest.mark.parametrize("seed", range(40))
def test_coco_with_other_levels_thresholds_and_caps(seed, device):
    preds, targets = random_case(seed, images=10)
    levels, thresholds, caps = {"a": (0, 64), "b": (32, 1024), "c": (1024, 4096)}, [0.3, 0.05, 1.0, 0.6], [2, 5]
    ranges = [[0, 1e10], *map(list, levels.values())]
    theirs = references.run_pycocotools(preds, targets, iouThrs=np.array(thresholds), maxDets=caps, areaRng=ranges).eval
    result = numbers(
        filled(preds, targets, device, protocol="coco", levels=levels, iou_thresholds=thresholds, max_detections=caps)
    )
    for index, suffix in enumerate(["", "_a", "_b", "_c"]):
        assert result[f"map{suffix}"] == close(references.defined_mean(theirs["precision"][..., index, -1]))
        assert result[f"mar{suffix}"] == close(references.defined_mean(theirs["recall"][..., index, -1]))
    assert result["mar_2"] == close(references.defined_mean(theirs["recall"][..., 0, 0]))


@pytest.mark.parametrize("seed", range(120))
def test_pixel_equals_plain_loops_on_random_cases(seed, device):
    preds, targets = random_case(seed, difficult=True, sized=seed % 2)
    assert_pixel_rules(
        preds, targets, device, [0.5, 0.25, 0.0, 0.75][seed % 4], dtype=torch.float32 if seed % 3 else torch.float64
    )


@pytest.mark.parametrize("seed", range(10))
def test_several_pixel_thresholds_are_averaged(seed, device):
    preds, targets = random_case(seed, images=12, difficult=True)
    singles = [numbers(filled(preds, targets, device, iou_thresholds=[t])) for t in (0.75, 0.3, 0.5)]
    result = numbers(filled(preds, targets, device, iou_thresholds=[0.75, 0.3, 0.5]))
    for key in ("map", "mar", "map_64_256", "mar_256_1024"):
        assert result[key] == close(
            torch.tensor([single[key] for single in singles], dtype=torch.float64).nanmean().item()
        )
    assert (result["map_75"], result["map_50"]) == close((singles[0]["map"], singles[2]["map"]))


@pytest.mark.parametrize("protocol", ["pixel", "coco"])
@pytest.mark.parametrize("seed", range(8))
def test_parts_and_chunks_change_nothing(seed, protocol, device, monkeypatch):
    metric = filled(*random_case(seed, images=20, sized=True), device, protocol=protocol)

    def everything():
        tables = metric.report().tables(resamples=5)
        return {
            f"{key}/{i}/{name}": value
            for key, table in tables.items()
            for i, row in enumerate(table)
            for name, value in row.items()
        } | numbers(metric)

    whole = everything()
    monkeypatch.setattr(parts, "_SAMPLE_STEP", 1)
    for module in (parts, sweep, resampling):
        monkeypatch.setattr(module, "chunk_rows", lambda _: 3 if device.type == "cpu" else 12)
    assert everything() == close(whole)


@pytest.mark.parametrize("protocol", ["pixel", "coco"])
@pytest.mark.parametrize("seed", range(8))
def test_the_shortcuts_change_nothing(seed, protocol, monkeypatch):
    def match_every_attempt(choices, rules):
        attempts = Attempts(*torch.cartesian_prod(*map(torch.arange, (len(rules.min_iou), len(choices.rank)))).T)
        return attempts, match_greedily(choices, attempts, rules)

    metric = filled(*random_case(seed, images=20, difficult=True, sized=True), protocol=protocol)
    with_shortcuts = numbers(metric)
    monkeypatch.setattr(pipeline, "match_quickly", match_every_attempt)
    assert numbers(metric) == close(with_shortcuts)


def test_the_example_in_the_matchers_docstring():
    choices = Choices(*map(torch.tensor, ([0, 1, 2], [0, 1, 3], [1, 2, 1], [0, 0, 1, 1], [0.9, 0.8, 0.6, 0.7])))
    rules = MatchRules(torch.tensor([0.5]), torch.zeros(1, 2, dtype=torch.bool), torch.zeros(2, dtype=torch.bool))
    attempts = Attempts(torch.zeros(3, dtype=torch.int64), torch.arange(3))
    assert match_greedily(choices, attempts, rules).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("name", COCO_SETS)
def test_real_sets_give_the_recorded_coco_numbers(name, real_data, device):
    recorded = json.loads((real_data / "detection" / name / "expected.json").read_text())["results"][0]["stats"]
    result = numbers(filled(*load_coco_set(real_data, name, corners=False), device, protocol="coco", box_format="xywh"))
    assert [result[key] for key in references.COCO_KEYS] == close(
        [math.nan if v == -1 else v for v in recorded.values()]
    )


def load_cartucho(real_data):
    def image(path):
        rows = [line.split() for line in path.read_text().splitlines() if line.strip()]
        boxes = [[float(row[-4]), float(row[-3]), float(row[-2]) + 1, float(row[-1]) + 1] for row in rows]
        scores = {"scores": [float(row[1]) for row in rows]} if path.parent.name == "dt" else {}
        return {"boxes": boxes, "labels": [labels.setdefault(row[0], len(labels)) for row in rows], **scores}

    labels = {}
    return [
        [image(path) for path in sorted((real_data / "detection" / "cartucho" / side).iterdir())]
        for side in ("dt", "gt")
    ]


def test_cartucho_gives_voc_map_and_pycocotools_numbers(real_data, device):
    preds, targets = load_cartucho(real_data)
    assert numbers(filled(preds, targets, device))["map"] == pytest.approx(0.310477, abs=5e-7)
    expected, result = references.coco_numbers(preds, targets), numbers(filled(preds, targets, device, protocol="coco"))
    assert {key: result[key] for key in expected} == close(expected)


def test_the_pixel_protocol_differs_from_vocs_devkit_on_small_boxes_as_the_manual_says():
    """The IoU is 24 / 48. The devkit adds 1 to each side, which makes it 35 / 63, and would accept 0.5 too."""
    for added, expected in ((0, 0), (1, 1)):
        pred = one_image([[12.0, 10, 18 + added, 16 + added]], [1.0])
        target = one_image([[10.0, 10, 16 + added, 16 + added]])
        assert numbers(filled([pred], [target]))["map"] == expected


def real_pixel_case(real_data, name):
    preds, targets = load_cartucho(real_data) if name == "cartucho" else load_coco_set(real_data, name)
    if name == "sahi-visdrone":  # its area is wrong
        targets = [{key: value for key, value in target.items() if key != "area"} for target in targets]
    return preds, targets


@pytest.mark.parametrize("name", [*COCO_SETS, "cartucho"])
def test_real_sets_under_pixel(name, real_data):
    assert_pixel_rules(*real_pixel_case(real_data, name), "cpu")


@pytest.mark.parametrize("case", [*COCO_SETS, "cartucho", *range(20)])
def test_pixel_equals_the_reference_beside_the_data(case, real_data):
    path = real_data.parent / "reference.py"
    spec = importlib.util.spec_from_file_location("reference", path)
    reference = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), path, "exec"), vars(reference))
    preds, targets = (
        random_case(case, difficult=True, sized=True) if isinstance(case, int) else real_pixel_case(real_data, case)
    )
    *levels, overall = filled(preds, targets, batch=100).report().levels()
    for edges, rows in ((EDGES, levels), ([], [overall])):
        for ours, theirs in zip(rows, reference.evaluate(preds, targets, edges, 0.5, True), strict=True):
            assert {key: ours[key] for key in theirs} == close(theirs)


@pytest.fixture(scope="module")
def real_objects(real_data):
    """Each COCO object as an image of its own, all of one class."""
    _, targets = load_coco_set(real_data, "coco-val2014-100-fake")
    things = [row for target in targets for row in references.rows(target) if not row["iscrowd"]]
    return [one_image([row["boxes"]], area=[row["area"]]) for row in sorted(things, key=lambda row: row["area"])]


def level_maps(preds, targets, fill=True):
    if not fill:
        preds = [{**pred, "area": [references.box_area(box) for box in pred["boxes"]]} for pred in preds]
    return filled(preds, targets, batch=100).report().levels()["map"][:-1]


def test_fill_keeps_a_detector_that_finds_80_percent_flat(real_objects):
    preds = [one_image(t["boxes"] if i % 5 else [], [1.0] if i % 5 else []) for i, t in enumerate(real_objects)]
    assert level_maps(preds, real_objects) == pytest.approx([0.8] * 5, abs=0.015)
    without = level_maps(preds, real_objects, fill=False)
    assert without[0] < 0.7 < 0.83 < without[-1]


def scaled(box, factor):
    x1, y1, x2, y2 = box
    return [x1, y1, x1 + (x2 - x1) * factor, y1 + (y2 - y1) * factor]


@pytest.mark.parametrize("factor", [0.9, 1.15])
def test_loose_or_tight_boxes_do_not_look_like_an_effect_of_size(factor, real_objects):
    preds = [one_image([scaled(t["boxes"][0], factor)], [1.0]) for t in real_objects]
    some = [pred if i % 5 < 3 else one_image([], []) for i, pred in enumerate(preds)]
    assert level_maps(some, real_objects) == pytest.approx([0.6] * 5, abs=0.05)
    large = [pred if t["area"][0] >= 64 else one_image([], []) for pred, t in zip(preds, real_objects, strict=True)]
    assert level_maps(large, real_objects)[0] == 0


def test_objects_just_below_an_edge_that_are_all_found_with_loose_boxes():
    box = [0.0, 0, 7.9, 7.9]
    levels = filled([one_image([scaled(box, 1.15)], [1.0])] * 100, [one_image([box])] * 100).report().levels()
    assert [levels[0][key] for key in ("objects", "tp", "fn", "map")] == [100, 100, 0, 1]


def test_fill_keeps_a_detector_with_a_false_alarm_for_each_hit_flat(real_objects):
    preds = [
        one_image([box, [side + 5000 for side in box]], [1.0, 1.0])
        for target in real_objects
        for box in target["boxes"]
    ]
    assert level_maps(preds, real_objects) == pytest.approx([0.5] * 5, abs=0.05)


def chain(links):
    """Each detection is displaced by the one before it, one after another."""
    truth = [[10.0 * i, 0, 10.0 * i + 100, 100] for i in range(links)]
    guesses = [truth[0]] + [[10.0 * i - 6, 0, 10.0 * i + 94, 100] for i in range(1, links)]
    return [one_image(guesses, [1 - i / links for i in range(links)])], [one_image(truth)]


def test_a_chain_of_displacements_equals_pycocotools(device):
    expected, result = references.coco_numbers(*chain(90)), numbers(filled(*chain(90), device, protocol="coco"))
    assert {key: result[key] for key in expected} == close(expected)


def test_a_long_chain_is_followed_to_its_end(device):
    assert (
        numbers(filled(*chain(3000), device, protocol="coco", iou_thresholds=[0.85], max_detections=3000))["map"] == 1
    )


def test_objects_in_a_column_are_swept_along_y(monkeypatch):
    monkeypatch.setattr(sweep, "MAX_CANDIDATES", sweep.PairLimit(100_000, 0, "lie near each other"))
    boxes = [[5.0, 20.0 * i, 15.0, 20.0 * i + 10] for i in range(2000)]
    assert numbers(filled([one_image(boxes, [0.5] * 2000)], [one_image(boxes)]))["map"] == 1


@pytest.mark.parametrize("scale", [1e-1, 1e6, 1e30])
def test_an_outlier_or_a_huge_scale_changes_no_match(scale):
    boxes = [[100 * scale, 100 * scale, 200 * scale, 200 * scale], [3, 3, 5, 5], [-9e8, -9e8, -8e8, -8e8]]
    for dtype in (torch.float32, torch.float64):
        assert numbers(filled([one_image(boxes, [0.5] * 3)], [one_image(boxes)], dtype=dtype))["map"] == 1


@pytest.mark.parametrize(("detections", "verb"), [(3000, "overlap"), (300_000, "lie near each other")])
def test_too_many_pairs_are_refused(detections, verb):
    box = [[0.0, 0, 50, 50]]
    with pytest.raises(LimitError, match=verb):
        filled([one_image(box * detections, [0.5] * detections)], [one_image(box * 3000)]).compute()


def test_a_crowded_image_stays_within_its_memory():
    """Also the worst case that is still accepted, and one far past the limit, each under a cap on memory."""
    assert run_python("-m", "benchmarks.limits").count("within") == 5


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_change_nothing_and_are_left_as_they_were(threads, monkeypatch):
    metric = filled(*random_case(3, images=40, sized=True), protocol="coco", class_metrics=True)
    whole = numbers(metric)
    monkeypatch.setattr(parts, "_SAMPLE_STEP", 1)
    monkeypatch.setattr(parts, "chunk_rows", lambda _: 3)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        np.testing.assert_equal(numbers(metric), whole)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


def test_a_false_positive_whose_size_overflows_still_counts():
    gt = {"boxes": [[0, 0, 10, 10]], "labels": [0], "area": [250]}
    pred = {"boxes": [[0, 0, 1.3e154, 1.3e154], [0, 0, 10, 10]], "labels": [0, 0], "scores": [0.9, 0.8]}
    assert numbers(filled([pred], [gt]))["map"] == 0.5
