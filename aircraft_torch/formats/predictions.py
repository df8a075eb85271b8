"""Match a file of predictions to the truth's images and classes, without guessing."""

from pathlib import PureWindowsPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.errors import InputError
from aircraft_torch.formats.files import PathLike
from aircraft_torch.formats.readers import read_records
from aircraft_torch.formats.records import Records
from aircraft_torch.formats.source import Source
from aircraft_torch.formats.truth import Truth

_HINTS = {
    **dict.fromkeys(("yolo", "text"), " (--images or --sizes make images without labels known)"),
    "voc": " (an image without objects needs an XML file too)",
}

Places = list[int | None]


class Predictions(NamedTuple):
    """Records, with each row's image and class in the truth's terms."""

    records: Records
    image: NDArray[np.int64]
    label: NDArray[np.int64]
    class_names: dict[int, str]  # the truth's, and any that only the predictions have


def read_predictions(source: Source | PathLike, truth: Truth) -> Predictions:
    """Read predictions for the images and classes of some truth."""
    source = source if isinstance(source, Source) else Source(source)
    records = read_records(source, "prediction", truth.classes.names.values())
    if "score" not in records.extra:
        raise InputError(f"{records.path} holds boxes without scores: are truth and predictions swapped?")
    places, by_id = _match_images(records, truth, source.images_by)
    for info, place in zip(records.images, places, strict=True):
        info.size = None if place is None else truth.images[place].size  # masks must be at the truth's scale
    image = np.array([place or 0 for place in places], np.int64)[records.image]
    same_convention = by_id or records.kind == truth.records.kind
    return Predictions(records, image, *truth.classes.match(records, source.first_class, same_convention))


def _match_images(records: Records, truth: Truth, images_by: str | None) -> tuple[Places, bool]:
    """Each image's position in the truth, and whether the two sides share COCO's ids."""
    if images_by not in (None, "id", "name"):
        raise InputError(f"images are matched by 'id' or by 'name', not by {images_by!r}")
    ids = {image.id: position for position, image in enumerate(truth.images) if image.id is not None}
    by_id = [ids.get(image.id) if image.id is not None else None for image in records.images]
    by_name = [truth.catalogue.find(str(image)) for image in records.images]
    if images_by is None:
        images_by = _choose(records, truth, by_id, by_name)
    places, folders = by_id if images_by == "id" else by_name, dict[int, PureWindowsPath]()

    # An empty file for an image that the truth lacks predicts nothing, so only the images in use must be known.
    for code in np.flatnonzero(np.bincount(records.image)).tolist():
        image, place = records.images[code], places[code]
        if place is None:
            cause = f"unknown image id {image.id!r}" if images_by == "id" else truth.catalogue.complaint(str(image))
            raise InputError(f"{records.first_with(records.image, code)}: {cause}{_HINTS.get(truth.records.kind, '')}")
        if image.name and folders.setdefault(place, folder := PureWindowsPath(image.name).parent) != folder:
            where = records.first_with(records.image, code)
            raise InputError(
                f"{where}: {image} and its namesake in {folders[place]} cannot both be {truth.images[place]}"
            )
    return places, images_by == "id"


def _choose(records: Records, truth: Truth, by_id: Places, by_name: Places) -> str:
    """Ultralytics gives a file called 12.jpg the id 12, which in the truth may be another image's."""
    unknown_ids, unknown_names = by_id.count(None), by_name.count(None)
    if by_id != by_name and unknown_names < len(by_name) and any(image.name for image in records.images):
        return "name"
    if unknown_ids or unknown_names or by_id == by_name:
        return "id" if unknown_ids <= unknown_names and unknown_ids < len(by_id) else "name"
    image, one, other = next(row for row in zip(records.images, by_id, by_name, strict=True) if row[1] != row[2])
    raise InputError(
        f"{records.path}: image_id {image.id} is the id of {truth.images[one or 0]} and the name of "
        f"{truth.images[other or 0]}: pass --images-by id or --images-by name"
    )
