"""The headline answer, on detectors whose limits are known. benchmarks/conclusions.py runs many more trials."""

import re

import numpy as np
import pytest
import torch

from aircraft_torch import Source, evaluate_detection_files
from benchmarks.scripted import Objects, coco_objects, evaluate, gradual, log_normal_objects, luck
from tests.cases import filled, one_image


def objects_of(seed, images=200, classes=1):
    return log_normal_objects(np.random.default_rng(seed), images, classes)


@pytest.mark.parametrize("seed", range(10))
def test_a_detector_that_is_blind_under_50_pixels(seed):
    objects = objects_of(seed)
    report = evaluate(objects, objects.pixels >= 50)
    row = report.smallest_size()[0]
    assert (row["pixels"], row["verdict"]) == (objects.pixels[objects.pixels >= 50].min(), "reached")
    assert row["low_pixels"] is None
    assert 50 <= row["pixels"] <= row["sure_pixels"] < 100
    named = [int(size) for size in re.findall(r"(\d+)(?: pixels|\]| to)", report.answer())]
    assert min(named) == row["pixels"]
    assert f"down to an area of {row['pixels']} pixels (7×7)" in report.answer().replace("8×8", "7×7")


def test_a_cut_off_among_real_sizes(real_data):
    objects = coco_objects(real_data / "detection/coco-val2014-100-fake/gt.json")
    rng = np.random.default_rng(0)
    for limit in np.sort(objects.pixels)[[16, 40, 400]]:
        report = evaluate(objects, (objects.pixels >= limit) & (luck(rng, objects) < 0.9))
        assert limit <= report.smallest_size()[0]["pixels"] <= 1.25 * limit


@pytest.mark.parametrize(("recall", "correlation"), [(0.6, 0), (0.6, 0.8), (0.4, 0)])
def test_a_detector_that_is_blind_to_size_gets_no_limit(recall, correlation):
    rng = np.random.default_rng(0)
    answers = []
    for _ in range(40):
        objects = log_normal_objects(rng, 60)
        answers.append(evaluate(objects, luck(rng, objects, correlation) < recall).answer())
    assert sum("down to" in answer or "up to" in answer for answer in answers) <= 3
    usual = "No size limit was found" if recall > 0.5 else "does not clearly reach 50% at any size"
    assert sum(usual in answer for answer in answers) >= 32


def test_padilla_has_no_limit_at_a_recall_of_80_percent(real_data):
    folder = real_data / "detection/padilla-voc100"
    predictions = Source(folder / "dt_abs_xywh", columns="class score x y w h", names=folder / "voc.names")
    report = evaluate_detection_files(folder / "gt_voc", predictions)
    assert report.smallest_size(0.8)[0]["verdict"] == "holds at every size"
    assert report.answer(0.8).startswith("No size limit was found")


def test_a_few_found_objects_of_one_size_are_no_range(real_data):
    """This detector finds about a fifth of the objects, but all nine that cover exactly 40 pixels."""
    folder = real_data / "detection/nerve-paranodes"
    assert "does not clearly reach 50%" in evaluate_detection_files(folder / "gt.json", folder / "dt.json").answer()


def test_a_detector_that_also_misses_the_largest_objects_gets_both_limits():
    objects = objects_of(0)
    seen = (objects.pixels >= 50) & (objects.pixels <= np.quantile(objects.pixels, 0.96))
    report = evaluate(objects, seen)
    row = report.smallest_size()[0]
    assert (row["pixels"], row["upper_pixels"]) == (objects.pixels[seen].min(), objects.pixels[seen].max())
    assert row["upper_sure_pixels"] <= row["upper_pixels"] < row["upper_high_pixels"]
    assert re.search(
        f"down to an area of {row['pixels']} .* up to an area of {row['upper_pixels']:,} ", report.answer()
    )


def one_in_each_image(pixels):
    return Objects(len(pixels), np.arange(len(pixels)), np.asarray(pixels, float), np.zeros(len(pixels), int))


@pytest.mark.parametrize("gap_end", [2000, 3600])
def test_a_range_that_is_missed_is_named_and_hides_neither_side(gap_end):
    objects = one_in_each_image(range(4, 4001, 4))
    report = evaluate(objects, (objects.pixels >= 100) & ((objects.pixels < 1600) | (objects.pixels > gap_end)))
    row = report.smallest_size()[0]
    assert (row["pixels"], row["upper_pixels"]) == (100, None)
    assert row["sure_pixels"] < 125
    assert f", except from 1,600 pixels (40×40) to {gap_end:,} pixels" in report.answer()


def test_a_few_false_negatives_are_no_limit_and_some_more_are_too_little_evidence():
    objects = one_in_each_image(range(10, 60))
    assert evaluate(objects, objects.pixels >= 13).answer() == (
        "No size limit was found: recall at a confidence threshold of 1 reaches 50% (it finds 47 of 50 objects). "
        "The smallest object that was found has an area of 13 pixels (4×4)."
    )
    report = evaluate(objects, objects.pixels >= 15)
    assert report.answer().endswith(
        "Below 15 pixels (4×4) it finds 0 of 5 objects, which is too little evidence to name a limit."
    )
    assert [report.smallest_size()[0][key] for key in ("pixels", "verdict")] == [None, "too few objects"]
    assert report.recall_by_size()[0]["to_pixels"] == 14


@pytest.mark.parametrize(
    ("name", "files"),
    [("masks-pennfudan", ("gt.json", "dt.json")), ("txl-pbc-yolov8/derived", ("gt_test.json", "dt_test.json"))],
)
def test_on_real_results_a_higher_target_never_gives_a_smaller_size(name, files, real_data):
    report = evaluate_detection_files(*(real_data / "detection" / name / file for file in files))
    sizes = [report.smallest_size(target)[0]["pixels"] for target in (0.5, 0.8, 0.9, 0.95)]
    assert sizes == sorted(sizes)
    if name == "masks-pennfudan":  # of the 16 smaller objects, it finds one
        assert sizes[0] == 1254


def test_a_bin_that_looks_like_a_contradiction_is_named():
    objects = one_in_each_image(np.repeat([16, 64, 256, 1024], 100))
    found = np.arange(400) % 100 < np.repeat([90, 38, 90, 90], 100)
    assert (
        evaluate(objects, found)
        .answer()
        .endswith("From 64 to 64 pixels it finds 38 of 100 objects, which in one bin of several may be chance.")
    )


def test_one_hard_image_is_no_size_limit():
    """Whole images fail here, and the 12 smallest objects happen to share one that does."""
    image = np.arange(60).repeat(12)
    objects = Objects(60, image, np.where(image == 0, 10.0, 100 + np.arange(720) * 7 % 500), 0 * image)
    assert evaluate(objects, image % 5 > 0).smallest_size()[0]["verdict"] == "too few objects"


@pytest.mark.parametrize("target", [0.3, 0.95, 1])
def test_other_targets_and_each_class(target):
    objects = objects_of(1, 400, classes=2)
    objects.label[0] = 2
    limits = np.array([100, 900, 0])
    rows = evaluate(objects, objects.pixels >= limits[objects.label], class_names=list("abc")).smallest_size(target)
    assert rows["class"] == ["all", "a", "b", "c"]
    assert rows["pixels"][1:] == [pytest.approx(100, rel=0.1), pytest.approx(900, rel=0.1), None]
    assert rows["verdict"][1:] == ["reached", "reached", "too few objects"]


def test_the_interval_holds_a_gradual_limit():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(60):
        objects = log_normal_objects(rng, 120)
        found = luck(rng, objects, 0.3) < gradual(300, 0.5)(objects.pixels)
        row = evaluate(objects, found).smallest_size(confidence=0.8)[0]
        covered.append((row["low_pixels"] or 0) <= 300 <= row["sure_pixels"])
    assert 0.72 <= np.mean(covered) <= 0.93


@pytest.mark.parametrize("seed", range(5))
def test_the_plot_and_its_bins_agree_with_the_sentence(seed):
    objects = objects_of(seed)
    report = evaluate(objects, luck(np.random.default_rng(seed), objects) < gradual(200, 0.5)(objects.pixels))
    limit = report.smallest_size()[0]["pixels"]
    bins = report.recall_by_size()
    assert (sum(bins["objects"]), sum(bins["found"])) == (len(objects.pixels), report.levels()[-1]["tp"])
    assert all(low > high for low, high in zip(bins["from_pixels"][1:], bins["to_pixels"], strict=False))

    _, ax = report.plot_recall()
    recall, edges, _ = ax.patches[0].get_data()
    step = edges.tolist().index(limit)
    assert recall[step - 1] <= 0.5 <= recall[step]
    assert ax.get_legend().texts[0].get_text().removeprefix("50% down to ") in report.answer()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", [0.99968, 0.7, 1 / 3, 1e-7])
def test_a_printed_threshold_gives_the_same_answer_when_it_is_passed_back(threshold, dtype):
    box, elsewhere = [0.0, 0, 20, 20], [50.0, 0, 70, 20]
    preds = [one_image([box, elsewhere], [threshold, threshold * (1 - 1e-6)])] * 30
    report = filled(preds, [one_image([box])] * 30, dtype=dtype).report()
    printed = re.search(r"threshold of (\S+)", report.answer())[1]
    assert report.answer(score=float(printed)) == report.answer()
    assert [report.at_score(float(printed))[-1][key] for key in ("tp", "fp")] == [30, 0]
    assert printed in str(report.best_f1()).split()
    assert "99.5%" in report.answer(recall=0.995)
