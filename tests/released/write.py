"""Writes the files in this folder. It is run on release 0.1.0 (commit 8fdf6d3), and never on newer code:

    PYTHONPATH=CLONE_OF_THE_RELEASE python tests/released/write.py

`tests/test_released_formats.py` imports the inputs from here, so they must not change without new files.
"""

import json
import os
import random
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

import aircraft_torch
from aircraft_torch.cli.main import main
from aircraft_torch.datasets.demo import HIERARCHY, write_annotations  # the same path in every release

FOLDER = Path(__file__).resolve().parent
SIDE = 120
SIZE_SOURCES = ("boxes", "area", "masks", "semantic_map")
METRIC_CASES = [
    "mean_class_accuracy",
    "top_k_accuracy",
    "hierarchy_accuracy",
    *(f"{protocol} {source}" for protocol in ("pixel", "coco") for source in (*SIZE_SOURCES, "mixed")),
]


@timm.models.register_model
def narrow_resnet(pretrained=False, num_classes=1000, **_):
    """The checkpoint of timm's smallest network would take 3 MB."""
    return timm.create_model("test_resnet", num_classes=num_classes, stem_width=4, channels=(4, 4, 8, 8))


def write_dataset(folder):
    """One image of each variant in each split. They are PNG inside, so that no JPEG library can change a pixel."""
    (folder / "images").mkdir(parents=True)
    rows, columns, channels = np.indices((60, 48, 3))
    splits = {}
    for number, split in enumerate(("train", "val", "test"), 1):
        splits[split] = [(f"{number}{variant:06d}", variant) for variant in range(12)]
        for name, variant in splits[split]:
            stripes = rows * (variant + 1) + columns * number + channels * variant * 20
            Image.fromarray(stripes.astype(np.uint8)).save(folder / "images" / f"{name}.jpg", "PNG")
    boxes = {name: (0, 0, 48, 40) for samples in splits.values() for name, _ in samples}
    write_annotations(folder, HIERARCHY, splits, boxes)


def create_metric(case):
    if case == "mean_class_accuracy":
        return aircraft_torch.MeanClassAccuracy(12, ignore_index=3)
    if case == "top_k_accuracy":
        return aircraft_torch.MeanClassAccuracy(12, top_k=3)
    if case == "hierarchy_accuracy":
        return aircraft_torch.HierarchyAccuracy(HIERARCHY)
    return aircraft_torch.PixelLevelMAP(case.split()[0])


def batch(case, number):
    """The arguments of one `update`. Each batch repeats the last id of the one before it."""
    if case.endswith("accuracy"):
        ids = range(20 * number, 20 * number + 21)
        scores = [[random.Random(12 * sample + label).random() for label in range(12)] for sample in ids]
        target = torch.tensor(ids) % 12
        return torch.tensor(scores) + 0.3 * torch.eye(12)[target], target, torch.tensor(ids)
    source = case.split()[1]
    samples = []
    for image_id in range(3 * number, 3 * number + 4):
        mixed = SIZE_SOURCES[1 + image_id % 3] if number % 2 == 0 else "area"  # a padded batch has one source
        samples.append(detection_sample(image_id, mixed if source == "mixed" else source))
    preds, target = zip(*samples, strict=True)
    return (padded(preds), padded(target)) if number % 2 else (list(preds), list(target))


def detection_sample(image_id, source):
    """The predictions and the ground truth of one image, whose sizes come from `source`.

    The release sized a true positive without `masks` or `area` by its own box, and newer code by its object.
    Both give one result here, since such predictions are exact copies of boxes that are their objects' only size.
    """
    rng = random.Random(image_id)
    gt_boxes = []
    for cell in range(2 + image_id % 3):
        x1 = 60 * (cell % 2) + rng.randint(0, 4)
        y1 = 60 * (cell // 2) + rng.randint(0, 4)
        side = rng.choice([6, 12, 24, 52])
        gt_boxes.append([x1, y1, x1 + side, y1 + side + rng.randint(0, 2)])
    gt_labels = [rng.choice([0, 7]) for _ in gt_boxes]
    target = {
        "boxes": torch.tensor(gt_boxes).float(),
        "labels": torch.tensor(gt_labels),
        "iscrowd": torch.tensor([rng.random() < 0.1 for _ in gt_boxes]),
        "difficult": torch.tensor([rng.random() < 0.1 for _ in gt_boxes]),
        "image_id": torch.tensor(image_id),
    }

    found = [rng.randrange(len(gt_boxes)) for _ in range(len(gt_boxes) + 1)]
    shift = 0 if source == "boxes" else 1
    pred_boxes = [[side + rng.randint(0, shift) for side in gt_boxes[row]] for row in found]
    pred_boxes.append([50, 50, 50 + rng.randint(3, 40), 70])
    preds = {
        "boxes": torch.tensor(pred_boxes).float(),
        "labels": torch.tensor([*(gt_labels[row] for row in found), 7]),
        "scores": torch.tensor([rng.randint(1, 20) / 20 for _ in pred_boxes]),
    }

    if source == "area":
        target["area"] = triangles(gt_boxes).sum((1, 2)).float()
    if source == "masks":
        target["masks"] = triangles(gt_boxes)
        preds["masks"] = triangles(pred_boxes)
    if source == "semantic_map":
        values = torch.arange(1, len(gt_boxes) + 1, dtype=torch.uint8)
        target["semantic_map"] = (triangles(gt_boxes) * values[:, None, None]).amax(0)
    if source in ("area", "semantic_map"):
        preds["area"] = triangles(pred_boxes).sum((1, 2)).float()
    return preds, target


def triangles(boxes):
    """`[N, SIDE, SIDE]` masks that each cover about half of their box."""
    masks = torch.zeros(len(boxes), SIDE, SIDE, dtype=torch.bool)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes, strict=True):
        mask[y1:y2, x1:x2] = torch.ones(y2 - y1, x2 - x1).tril()
    return masks


def padded(images):
    tensors = {}
    for key in images[0]:
        values = [image[key] for image in images]
        if key in ("image_id", "semantic_map"):
            tensors[key] = torch.stack(values)
        else:
            tensors[key] = pad_sequence(values, batch_first=True, padding_value=-1 if key == "labels" else 0)
    return tensors


def results(case, metric):
    """What `compute` gives, and for detection the counts of each size level."""
    value = metric.compute()
    if isinstance(value, torch.Tensor):
        return {"accuracy": value.item()}
    numbers = {key: number.item() for key, number in value.items()}
    if not case.endswith("accuracy"):
        for row in metric.report().levels():
            numbers |= {f"{key}_{row['level']}": row[key] for key in ("objects", "tp", "fp", "fn")}
    return numbers


def write_metrics():
    states = {}
    expected = {}
    for case in METRIC_CASES:
        metric = create_metric(case)
        metric.persistent(True)
        for number in range(3):
            metric.update(*batch(case, number))
        states[case] = metric.state_dict()
        expected[case] = {"saved": results(case, metric)}
        metric.update(*batch(case, 3))
        expected[case]["continued"] = results(case, metric)
    torch.save(states, FOLDER / "metric_states.pt")
    (FOLDER / "metric_results.json").write_text(json.dumps(expected) + "\n")


def write_run():
    """Two epochs, and then the predictions after a third. All paths in the settings are relative."""
    write_dataset(Path("data"))
    settings = (
        "--model.arch=narrow_resnet --model.lr=0.05 --data.root=data --data.batch_size=6 --data.resize=36 "
        "--data.crop=32 --trainer.max_epochs=2 --trainer.accelerator=cpu --trainer.precision=32-true"
    )
    assert main(["train", "--out=run", *settings.split()]) == 0
    (FOLDER / "run").mkdir(exist_ok=True)
    for name in ("config.yaml", "last.ckpt", "predictions.csv"):
        shutil.copyfile(Path("run", name), FOLDER / "run" / name)
    assert main(["train", "--out=run", "--resume", "--trainer.max_epochs=3"]) == 0
    shutil.copyfile("run/predictions.csv", FOLDER / "predictions_after_resume.csv")


if __name__ == "__main__":
    assert Path(aircraft_torch.__file__).with_name("metrics").is_dir(), "run this script on release 0.1.0"
    write_metrics()
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_run()
