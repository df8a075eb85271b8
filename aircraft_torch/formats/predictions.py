"""Match a file of predictions to the truth's images and classes, without guessing."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.errors import InputError
from aircraft_torch.formats.files import PathLike
from aircraft_torch.formats.names import Lookup
from aircraft_torch.formats.readers import read_records
from aircraft_torch.formats.records import Records
from aircraft_torch.formats.source import Source
from aircraft_torch.formats.truth import Truth, labels_in

ASK_FOR_NUMBERING = (
    "pass --prediction-names with their class list, or --prediction-first-class 0 or 1 if they count along the "
    "truth's list from there, or 'same' if they are the truth's own numbers"
)


class Predictions(NamedTuple):
    """Records, with each row's image and class in the truth's terms."""

    records: Records
    image: NDArray[np.int64]
    label: NDArray[np.int64]
    class_names: dict[int, str]  # the truth's, and any that only the predictions have
    by_convention: bool  # the class numbers were taken for the truth's because the format says so


def read_predictions(source: Source | PathLike, truth: Truth) -> Predictions:
    """Read predictions for the images and classes of some truth."""
    source = source if isinstance(source, Source) else Source(source)
    records = read_records(source, "prediction", truth.class_names.values())
    if "score" not in records.extra:
        raise InputError(f"{records.path} holds boxes without scores: are truth and predictions swapped?")
    places, by_id = _match_images(records, truth)
    image = np.array(places, np.int64)[records.image]
    for info, place in zip(records.images, places, strict=True):
        info.size = truth.images[place].size if place >= 0 else None  # masks must be at the truth's scale

    numbered = all(isinstance(key, int) for key in records.classes)
    if not numbered or (records.categories is not None and source.first_class != "same"):
        return Predictions(records, image, *_match_names(records, truth), by_convention=False)
    same_tool = by_id or (records.kind == truth.records.kind and not truth.named)
    if records.classes and source.first_class is None and not same_tool:
        raise InputError(
            f"{records.path}: how its class numbers relate to the truth's cannot be known: {ASK_FOR_NUMBERING}"
        )
    return Predictions(
        records, image, *_match_numbers(records, truth, source), by_convention=source.first_class is None
    )


def _match_images(records: Records, truth: Truth) -> tuple[list[int], bool]:
    """Each image's position in the truth, and whether the two sides share COCO's ids."""
    ids = {image.id: position for position, image in enumerate(truth.images) if image.id is not None}
    by_id = [ids.get(image.id, -1) if image.id is not None else -1 for image in records.images]
    if -1 not in by_id and all(image.name is None for image in records.images):
        return by_id, True
    by_name = [-1 if (place := truth.lookup.find(str(image))) is None else place for image in records.images]
    if -1 not in by_id and (by_id == by_name or max(by_name) < 0):
        return by_id, True
    # An empty file for an image that the truth lacks predicts nothing, so only images in use must be known.
    used = np.flatnonzero(np.bincount(records.image)).tolist()
    if all(by_name[code] >= 0 for code in used):
        return by_name, False
    closer = by_id if by_id.count(-1) < by_name.count(-1) else by_name
    code = next((code for code in used if closer[code] < 0), None)
    code = next(code for code in used if by_name[code] < 0) if code is None else code
    cause = (
        f"unknown image id {records.images[code].id!r}"
        if closer is by_id and by_id[code] < 0
        else truth.lookup.complaint("image", str(records.images[code]))
    )
    hint = " (--images or --sizes make images without labels known)" if truth.records.kind in ("yolo", "text") else ""
    raise InputError(f"{records.first_with(records.image, code)}: {cause}{hint}")


def _match_names(records: Records, truth: Truth) -> tuple[NDArray[np.int64], dict[int, str]]:
    if records.categories is not None:
        numbers = labels_in(
            replace(
                records,
                label=np.arange(len(records.classes)),
                where=lambda code: records.first_with(records.label, code),
            ),
            records.categories,
        )
        records = replace(records, classes=[records.categories[number] for number in numbers.tolist()])
    names = dict(truth.class_names)
    if not truth.declared:
        if truth.records.classes and not truth.named:
            raise InputError(
                f"{truth.records.path} numbers its classes and the predictions name theirs: pass --truth-names"
            )
        for name in map(str, records.classes):
            if name not in Lookup(names.values()):
                names[len(names)] = name
    return labels_in(records, names), names


def _match_numbers(records: Records, truth: Truth, source: Source) -> tuple[NDArray[np.int64], dict[int, str]]:
    numbers = [int(key) for key in records.classes]
    if numbers and truth.named and not truth.declared:
        raise InputError(f"{records.path} numbers its classes and the truth names them: pass --prediction-names")
    if not isinstance(source.first_class, int):
        names = truth.class_names if truth.declared else {**{n: str(n) for n in numbers}, **truth.class_names}
        return labels_in(records, names), names
    if truth.declared:
        order = np.array(list(truth.class_names), np.int64)
        counted = dict(enumerate(truth.class_names.values(), source.first_class))
        return order[labels_in(records, counted) - source.first_class], truth.class_names
    shift = (truth.source.first_class if isinstance(truth.source.first_class, int) else 0) - source.first_class
    return _match_numbers(
        replace(records, classes=[n + shift for n in numbers]), truth, replace(source, first_class="same")
    )
