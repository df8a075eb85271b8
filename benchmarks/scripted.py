"""Test sets, and detectors whose recall at every size is known, for simulations of the reports' statistics."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from aircraft_torch import DetectionReport, PixelLevelMAP


class Objects(NamedTuple):
    """The ground truth of a test set, in image order."""

    images: int
    image: np.ndarray
    pixels: np.ndarray
    label: np.ndarray


def log_normal_objects(rng: np.random.Generator, images: int, classes: int = 1) -> Objects:
    """About 5 objects an image. Those of one image tend to be alike in size and class, and some classes are rare."""
    counts = (5 * rng.lognormal(-0.32, 0.8, images)).round().astype(int)
    image = np.arange(images).repeat(counts)
    pixels = np.exp(7 + rng.normal(0, 1.2, images)[image] + rng.normal(0, 1.2, len(image))).round().clip(2)
    frequency = 1 / np.arange(1, classes + 1)
    subjects = rng.choice(classes, (images, 3), p=frequency / frequency.sum())
    return Objects(images, image, pixels, subjects[image, rng.choice(3, len(image), p=[0.6, 0.3, 0.1])])


def coco_objects(path: Path) -> Objects:
    """The real objects of a COCO file, without its crowd regions."""
    rows = [row for row in json.loads(path.read_text())["annotations"] if not row["iscrowd"]]
    rows.sort(key=lambda row: row["image_id"])
    ids, image = np.unique([row["image_id"] for row in rows], return_inverse=True)
    pixels = np.array([row["area"] for row in rows]).round().clip(2)
    return Objects(len(ids), image, pixels, np.array([row["category_id"] for row in rows]))


def draw_images(rng: np.random.Generator, population: Objects, images: int) -> Objects:
    """A test set of images that are drawn from a population with replacement."""
    rows = [np.flatnonzero(population.image == index) for index in rng.integers(population.images, size=images)]
    image = np.arange(images).repeat([len(some) for some in rows])
    chosen = np.concatenate(rows)
    return Objects(images, image, population.pixels[chosen], population.label[chosen])


def luck(rng: np.random.Generator, objects: Objects, correlation: float = 0.0) -> np.ndarray:
    """For each object a number that is uniform in 0…1. It is found if this is below the recall at its size.

    With a `correlation`, the objects of one image tend to be found or missed together.
    """
    shared = rng.normal(0, correlation**0.5, objects.images)[objects.image]
    own = rng.normal(0, (1 - correlation) ** 0.5, len(shared))
    return torch.special.ndtr(torch.from_numpy(shared + own)).numpy()


def gradual(limit: float, width: float) -> Callable[[np.ndarray], np.ndarray]:
    """Recall that rises from 0 to 0.9 and passes 0.5 at `limit`. `width` is in units of log area."""
    return lambda pixels: 0.9 / (1 + 0.8 * (limit / pixels) ** (1 / width))


def evaluate(
    objects: Objects, found: np.ndarray, rng: np.random.Generator | None = None, **options: object
) -> DetectionReport:
    """The report of a detector that finds some of the objects, each with a score of 1 and an exact box.

    With `rng`, scores vary, boxes are a little off, and one object in three brings a false positive of its size.
    """
    count = len(objects.image)
    side = objects.pixels**0.5
    slot = np.arange(count) - objects.image.searchsorted(objects.image)
    left = slot * 3 * side.max(initial=0)
    boxes = np.stack([left, 0 * left, left + side, side], axis=1)
    predicted = boxes
    scores = np.ones(count)
    is_false = np.zeros(count, bool)
    false_scores = scores
    if rng is not None:
        predicted = boxes + rng.uniform(-0.1, 0.1, (count, 1)) * side[:, None]
        scores = rng.normal(1, 1, count)
        is_false = rng.random(count) < 1 / 3
        false_scores = rng.normal(0, 1, count)

    def padded(values: np.ndarray, fill: int = 0) -> torch.Tensor:
        table = np.full((objects.images, slot.max(initial=0) + 1, *values.shape[1:]), fill, values.dtype)
        table[objects.image, slot] = values
        return torch.from_numpy(table)

    elsewhere = boxes + 2 * side[:, None] * [0, 1, 0, 1]
    preds = {
        "boxes": torch.cat([padded(predicted), padded(elsewhere)], dim=1),
        "scores": torch.cat([padded(scores), padded(false_scores)], dim=1),
        "labels": torch.cat([padded(np.where(shown, objects.label, -1), -1) for shown in (found, is_false)], dim=1),
    }
    metric = PixelLevelMAP(**options)
    metric.update(preds, {"boxes": padded(boxes), "labels": padded(objects.label, -1), "area": padded(objects.pixels)})
    return metric.report()
