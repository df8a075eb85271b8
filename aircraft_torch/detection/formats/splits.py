"""Notice ground truth that covers more images than the detector was run on, such as the labels of all splits.

A weak detector also leaves many images without a prediction, so their number alone proves nothing.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from aircraft_torch.detection.formats.predictions import Predictions
from aircraft_torch.detection.formats.truth import Truth
from aircraft_torch.detection.instances import DetectionSet
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import read_text
from aircraft_torch.utils.names import ImageLookup

_SPLIT_FOLDER = re.compile(r"(?:^|[/\\])((?:train|val|test)(?:ing|id|idation|val)?[0-9]*)[/\\]", re.IGNORECASE)
_MIN_IMAGES = 10  # fewer images without predictions are no evidence by themselves
_MIN_SHARE = 0.4  # of the images on which a prediction is likely
_LIKELY = 0.85
_MIN_RECALL = 0.5
_SAMPLED_OBJECTS = 2000
_NEAR_IOU = 0.3


def check_same_images(truth: Truth, predicted: Predictions, data: DetectionSet) -> None:
    """Stop if the predictions seem to be for only a part of the ground truth's images."""
    has_objects = np.bincount(truth.records.image, minlength=len(truth.images)) > 0
    uncovered = has_objects & ~predicted.covered
    if not uncovered.any() or not predicted.covered.any():
        return
    evidence = (
        _named_split(truth, predicted.covered, uncovered)
        or _missing_files(predicted, uncovered)
        or _unlikely_silence(data, predicted.covered, uncovered)
    )
    if evidence:
        raise InputError(
            f"{uncovered.sum():,} of the {has_objects.sum():,} images with objects have no prediction, and {evidence}. "
            "Which images was the detector run on? Pass --images with a folder of just those, or --sizes with a "
            "table of them (or pass --trust to count the objects of all others as false negatives)"
        )


def _named_split(truth: Truth, covered: NDArray[np.bool_], uncovered: NDArray[np.bool_]) -> str | None:
    """The smallest split that holds every predicted image, if some image with objects is outside it."""
    for name, positions in sorted(_splits(truth), key=lambda split: len(split[1])):
        outside = np.ones(len(covered), bool)
        outside[positions] = False
        if not covered[outside].any() and uncovered[outside].any():
            return f"all predictions are for the images of {name}"
    return None


def _splits(truth: Truth) -> Iterator[tuple[str, list[int]]]:
    """The images of each folder such as `val`, and of each list in VOC's `ImageSets/Main`."""
    folders: dict[str, list[int]] = defaultdict(list)
    for position, image in enumerate(truth.images):
        if folder := _SPLIT_FOLDER.search(str(image)):
            folders[f"the folder {folder[1]}"].append(position)
    yield from folders.items()

    if truth.records.kind == "voc":
        lookup = ImageLookup(map(str, truth.images))
        for file in sorted(truth.records.path.absolute().parent.glob("ImageSets/Main/[!.]*.txt")):
            rows = read_text(file).splitlines()
            if rows and len(rows[0].split()) == 1:  # the lists for single classes have a second column
                positions = (lookup.find(row.strip()) for row in rows)
                yield str(file), [position for position in positions if position is not None]


def _missing_files(predicted: Predictions, uncovered: NDArray[np.bool_]) -> str | None:
    """A detector that writes an empty file where it finds nothing was not run on the images that have no file."""
    records = predicted.records
    has_empty_files = records.file_per_image and len(np.unique(records.image)) < len(records.images)
    if has_empty_files and uncovered.sum() >= _MIN_IMAGES:
        return "not even an empty file, as other images have"
    return None


def _unlikely_silence(data: DetectionSet, covered: NDArray[np.bool_], uncovered: NDArray[np.bool_]) -> str | None:
    """Whether many images have no prediction though they hold objects like those that the detector finds."""
    if uncovered.sum() < max(_MIN_IMAGES, _MIN_SHARE / 2 * (uncovered.sum() + covered.sum())):
        return None
    chance_of_silence = np.ones(len(covered))
    np.multiply.at(chance_of_silence, data.gt.image.numpy(), 1 - _expected_recall(data, covered))
    likely = chance_of_silence <= 1 - _LIKELY
    silent = int((likely & uncovered).sum())
    if silent >= max(_MIN_IMAGES, _MIN_SHARE * likely.sum()):
        return f"{silent:,} of them hold objects of classes and sizes that the detector finds elsewhere"
    return None


def _expected_recall(data: DetectionSet, covered: NDArray[np.bool_]) -> NDArray[np.float64]:
    """A cautious estimate of each object's chance to get a prediction, if the detector was run on its image."""
    objects = data.gt
    area = objects.geometry.area().numpy()
    classes, label = np.unique(objects.label.numpy(), return_inverse=True)
    sample = np.flatnonzero(covered[objects.image.numpy()])
    sample = sample[:: len(sample) // _SAMPLED_OBJECTS + 1]
    found, has_other_prediction = _predictions_near(data, sample)
    if not found.any():
        return np.zeros(len(area))

    # The detector may be blind to other sizes and classes, so objects of those are not expected to be found.
    smallest, largest = np.quantile(area[sample[found]], [0.25, 1])
    typical = (area >= smallest) & (area <= largest) & np.isin(label, label[sample[found]])
    # An image whose only prediction is on this object is in the sample because of it, which would inflate the recall.
    fair = typical[sample] & has_other_prediction
    trials = np.bincount(label[sample[fair]], minlength=len(classes))
    successes = np.bincount(label[sample[fair & found]], minlength=len(classes))
    overall_recall = successes.sum() / (trials.sum() + 2)
    recall = (successes + overall_recall) / (trials + 1)
    # Where recall is low, the few true positives cluster in the easiest images and say nothing about the others.
    recall[recall < _MIN_RECALL] = 0
    return np.where(typical, recall[label], 0)


def _predictions_near(data: DetectionSet, rows: NDArray[np.int64]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For some objects: whether a prediction of any class lies on it, and whether one lies elsewhere in its image."""
    starts = np.searchsorted(data.pred.image.numpy(), np.arange(data.images + 1))
    on_object = np.zeros(len(rows), bool)
    elsewhere = np.zeros(len(rows), bool)
    for index, row in enumerate(rows.tolist()):
        image = int(data.gt.image[row])
        pred_boxes = data.pred.geometry.select(slice(starts[image], starts[image + 1]))
        near = pred_boxes.paired_iou(data.gt.geometry.select(slice(row, row + 1)), torch.tensor(False)) >= _NEAR_IOU
        on_object[index] = bool(near.any())
        elsewhere[index] = not near.all()
    return on_object, elsewhere
