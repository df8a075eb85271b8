import csv
import json
import math
import random
from fractions import Fraction

import pytest
import torch

from aircraft_torch import FGVCAircraft, InputError, evaluate_triplet_file, evaluate_triplets
from aircraft_torch.classification.triplet_files import read_triplets, write_triplets
from tests.cases import close


@pytest.mark.parametrize("name", ["variant_test", "family_val", "manufacturer_test", "manufacturer_val"])
def test_equals_the_official_evaluator(name, real_data, cli):
    level, split = name.split("_")
    expected = json.loads((real_data / "triplets" / f"{name}.expected.json").read_text())
    options = "--root", real_data, "--split", split, "--level", level, "--json"
    result = json.loads(cli("score", real_data / "triplets" / f"{name}.csv", *options))
    assert result["mean_class_accuracy"] == close(expected["mean_class_accuracy"])
    assert list(result["per_class"]) == list(expected["per_class"])
    for label, figures in result["per_class"].items():
        assert figures == close({key: expected["per_class"][label][key] for key in figures})


def ap_and_equal_error_rate(is_positive, positives, negatives):
    """From one class's scored images in falling order of score, as VLFeat's `vl_pr` and `vl_roc` define them."""
    tpr = [Fraction(0)]
    tnr = [Fraction(1)]
    ap = 0
    for seen, positive in enumerate(is_positive, 1):
        tp = sum(is_positive[:seen])
        tpr.append(Fraction(tp, positives))
        tnr.append(1 - Fraction(seen - tp, negatives))
        if positive:
            ap += tp / seen / positives
    last = max(point for point in range(len(tpr)) if tnr[point] > tpr[point])
    if last == len(is_positive):
        return ap, None
    return ap, float(1 - (tpr[last] if tpr[last] == tpr[last + 1] else tnr[last]))


@pytest.mark.parametrize("share_scored", [0.15, 0.6, 1])
@pytest.mark.parametrize(("level", "variants_per_class"), [("variant", 1), ("family", 2), ("manufacturer", 4)])
def test_equals_plain_loops_on_generated_triplets(level, variants_per_class, share_scored, demo):
    """With ties, missing pairs and repeated pairs. The labels are variants, so coarser levels take the best child."""
    dataset = FGVCAircraft(demo, "test", level)
    variants = dataset.hierarchy.classes("variant")
    rng = random.Random(0)
    pairs = [(image, variant) for image in range(24) for variant in range(12) if rng.random() < share_scored]
    triplets = []
    best = {}
    for image, variant in pairs + rng.sample(pairs, 10):
        score = rng.randint(-4, 4)
        triplets.append((dataset.names[image], variants[variant], score))
        key = (image, variant // variants_per_class)
        best[key] = max(score, best.get(key, score))
    result = evaluate_triplets(demo, "test", level, *zip(*triplets, strict=True)).to_dict()

    decisions = {}
    ranked = sorted(best, key=lambda key: (-best[key], key))
    for image, label in ranked:
        decisions.setdefault(image, label)
    accuracies = []
    for label, name in enumerate(dataset.classes):
        images = [image for image, target in enumerate(dataset.targets) if target == label]
        accuracies.append(sum(decisions.get(image) == label for image in images) / len(images))
        is_positive = [image in images for image, scored_label in ranked if scored_label == label]
        ap, eer = ap_and_equal_error_rate(is_positive, len(images), 24 - len(images))
        assert result["per_class"][name] == close({"accuracy": accuracies[-1], "ap": ap, "roc_eer": eer})
    assert result["mean_class_accuracy"] == close(sum(accuracies) / len(accuracies))
    assert result["unclassified"] == 24 - len(decisions)


def test_repeats_missing_scores_and_other_splits(demo):
    test = FGVCAircraft(demo, "test")
    other = FGVCAircraft(demo, "val").names[0]
    (a, b) = test.classes[:2]
    (first, second, third, *_) = test.names
    rows = [
        (first, a, 0.9),
        (first, b, 0.5),
        (first, a, 0.1),
        (second, a, math.nan),
        (int(third), b, -5),
        (other, a, 1),
        (other, b, 1),
    ]
    report = evaluate_triplets(demo, "test", "variant", *zip(*rows, strict=True))
    assert (report.predicted[:4].tolist(), report.unclassified, report.skipped) == ([0, -1, 1, -1], 22, 1)
    assert report.mean_class_accuracy == close(1 / 12)
    assert report.curves.precision[1, :4].tolist() == close([1, 0, 0.5, math.nan])
    assert report.curves.ap[1].item() == 0.25


@pytest.fixture(scope="module")
def rows(demo):
    dataset = FGVCAircraft(demo, "test")
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(24, 12, generator=generator) + 0.5 * torch.eye(12)[dataset.targets]
    return [
        [name, label, f"{score:.4f}"]
        for name, row in zip(dataset.names, scores.tolist(), strict=True)
        for label, score in zip(dataset.classes, row, strict=True)
    ]


def joined(rows, separator=",", header=True):
    if header:
        rows = [["image", "label", "score"], *rows]
    return "".join(separator.join(row) + "\n" for row in rows)


SAVED = {
    "no header": lambda rows: joined(rows, header=False),
    "tabs": lambda rows: joined(rows, "\t"),
    "spaces": lambda rows: joined(rows, " ", header=False),
    "aligned": lambda rows: joined(rows, "   "),
    "windows": lambda rows: "\ufeff" + joined(rows).replace("\n", "\r\n"),
    "decimal commas": lambda rows: "sep=;\n" + joined(rows, ";").replace(".", ","),
    "spaces and decimal commas": lambda rows: joined(rows, " ").replace(".", ","),
    "upper case": lambda rows: joined(rows).upper(),
    "blank rows": lambda rows: joined(rows).replace("\n", "\n,,\n\n"),
    "title": lambda rows: "Results of run 3, January 2027\n\n" + joined(rows),
    "title without header": lambda rows: "Results,,\n" + joined(rows, header=False),
    "lost zeros": lambda rows: joined([[str(int(image)), *rest] for image, *rest in rows]),
    "floats": lambda rows: joined([[str(float(image)), *rest] for image, *rest in rows]),
    "file names": lambda rows: joined([[f"images\\{image}.JPG", *rest] for image, *rest in rows]),
    "quoted": lambda rows: joined([[f'"{cell}"' for cell in row] for row in rows], ", "),
    "other columns": lambda rows: (
        ",Score,Image ID,Label,\n" + "".join(f"{i},{s},{image},{label},\n" for i, (image, label, s) in enumerate(rows))
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form, rows, demo, tmp_path):
    (tmp_path / "file").write_bytes(SAVED[form](rows).encode())
    clean = evaluate_triplets(demo, "test", "variant", *zip(*rows, strict=True))
    assert torch.equal(evaluate_triplet_file(tmp_path / "file", demo).scores, clean.scores)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{0},Swept twin/shot,1", "unknown variant 'Swept twin/shot'; the nearest is 'Swept twin/short'"),
        ("9999999,{1},1", "unknown image '9999999'"),
        ("{0},{1},high", "'high' is not a plain number"),
        ("{0}.jpg,{1},", "is not a plain number"),
        ("{0},{1},0,5", "expected 3 values"),
        ("{0},{1}", "expected 3 values"),
        ('{0},"{1},1', "quotation mark"),
        ('{0},{1},"1,234"', "decimals or thousands"),
    ],
)
@pytest.mark.parametrize("place", [0, 5])
def test_a_bad_row_names_its_line(row, message, place, rows, demo, tmp_path, cli):
    lines = joined(rows, header=False).splitlines()
    (tmp_path / "file").write_text("\n".join(["", *lines[:place], row.format(*rows[0]), *lines[place:]]))
    error = cli("score", tmp_path / "file", "--root", demo, fails=True)
    assert f"line {place + 2}: " in error
    assert message in error


@pytest.mark.parametrize("name", ["pred", "Predicted", "predicted_label"])
def test_a_column_of_true_labels_is_never_scored(name, rows, demo, tmp_path, cli):
    (tmp_path / "file").write_text(f"image,label,{name},score\n{rows[0][0]},{rows[0][1]},{rows[1][1]},1")
    assert f"'label' and '{name}'" in cli("score", tmp_path / "file", "--root", demo, fails=True)


def test_other_mistakes(rows, demo, tmp_path, cli):
    (tmp_path / "file").write_text(joined(rows))
    assert "none of the images is in the val split" in cli(
        "score", tmp_path / "file", "--root", demo, "--split", "val", fails=True
    )
    (tmp_path / "file").write_text(joined(rows), encoding="utf-16")
    assert "save it as UTF-8" in cli("score", tmp_path / "file", "--root", demo, fails=True)
    with pytest.raises(InputError, match="score at the manufacturer level"):
        evaluate_triplets(demo, "test", "variant", [rows[0][0]], ["Prop"], [1])


def test_written_scores_keep_their_order_and_names_stay_text(tmp_path):
    scores = torch.tensor([[0.1, 0.1, 1e-40]])
    scores[0, 1] = scores[0, 1].nextafter(torch.tensor(1.0))
    write_triplets(tmp_path / "file", ["0000001"], ["F/A-18", "a, b", "=1+1"], scores)
    assert torch.equal(torch.from_numpy(read_triplets(tmp_path / "file").scores).float(), scores[0])
    assert [row[1] for row in csv.reader((tmp_path / "file").read_text().splitlines())] == [
        "label",
        "F/A-18",
        "a, b",
        "'=1+1",
    ]
