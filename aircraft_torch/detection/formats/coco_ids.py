"""COCO's own class ids, which number its 80 classes from 1 to 90 with gaps.

Ultralytics writes them when it takes a dataset for COCO, and otherwise counts along the class list.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.records import Records
from aircraft_torch.detection.formats.truth import Truth
from aircraft_torch.errors import InputError
from aircraft_torch.utils.names import loose_name

_IDS = [id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
# Enough to know COCO's list by. The spellings of other classes vary, and the first gap lies between the last two.
_LANDMARKS = {0: "person", 1: "bicycle", 10: "fire hydrant", 11: "stop sign"}


def settle_coco_ids(records: Records, image: NDArray[np.int64], truth: Truth, stated: bool, trust: bool) -> Records:
    """Predictions whose classes count from 1 along the class list, given ones that do that or have COCO's ids.

    Args:
        records: the predictions.
        image: each prediction's position among the images of `truth`.
        truth: the ground truth.
        stated: the caller says that they have COCO's ids.
        trust: if the files do not show which it is, count along the list.
    """
    names = list((records.categories or truth.classes.listed).values())
    if not _is_coco_list(names):
        if stated:
            raise InputError(f"{records.path}: COCO's ids need COCO's 80 class names: pass --prediction-names")
        return records
    if not records.numbered:
        return records
    place_of_id = {id_: place for place, id_ in enumerate(_IDS[: len(names)], 1)}
    numbers = [int(number) for number in records.classes]
    for code, number in enumerate(numbers):
        if number not in place_of_id:
            if stated:
                raise InputError(f"{records.first_with(records.label, code)}: {number} is not the id of a COCO class")
            return records
    as_ids = replace(records, classes=[place_of_id[number] for number in numbers])
    if stated or as_ids.classes == numbers or max(numbers) > len(names):
        return as_ids

    # Both readings are possible. The right one puts predictions on images that hold their class.
    differs = (np.array(as_ids.classes) != numbers)[records.label]
    for_ids = _agreement(as_ids, image, differs, truth)
    for_places = _agreement(records, image, differs, truth)
    if for_ids > 2 * for_places:
        return as_ids
    if for_places > 2 * for_ids or trust:
        return records
    raise InputError(
        f"{records.path}: its classes may be COCO's own ids, which have gaps, or may count along the class list: "
        "pass --prediction-first-class coco for the ids, or --trust to count along the list"
    )


def _is_coco_list(names: list[str]) -> bool:
    """Whether these are COCO's 80 classes, or the first of them."""
    if not max(_LANDMARKS) < len(names) <= len(_IDS):
        return False
    return all(loose_name(names[place].replace("_", " ")) == name for place, name in _LANDMARKS.items())


def _agreement(records: Records, image: NDArray[np.int64], rows: NDArray[np.bool_], truth: Truth) -> int:
    """How many pairs of an image and a class occur both in some rows of the predictions and in the ground truth."""
    try:
        label, _ = truth.classes.match(records, 1, same_convention=False)
    except InputError:  # this reading gives a class that the ground truth does not list
        return 0
    predicted = set(zip(image[rows].tolist(), label[rows].tolist(), strict=True))
    return len(predicted.intersection(zip(truth.records.image.tolist(), truth.classes.label.tolist(), strict=True)))
