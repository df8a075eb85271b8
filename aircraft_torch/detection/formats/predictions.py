"""Match a file of predictions to the truth's images and classes, without guessing."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.detection.formats.coco_ids import settle_coco_ids
from aircraft_torch.detection.formats.readers import read_records
from aircraft_torch.detection.formats.records import ImageInfo, Records
from aircraft_torch.detection.formats.source import Source
from aircraft_torch.detection.formats.truth import Truth
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike
from aircraft_torch.utils.names import ImageLookup, image_key

Places = list[int | None]


class Predictions(NamedTuple):
    """Records, with each row's image and class in the ground truth's terms."""

    records: Records
    image: NDArray[np.int64]
    label: NDArray[np.int64]
    class_names: dict[int, str]  # the ground truth's, and any that only the predictions have
    covered: NDArray[np.bool_]  # for each image, whether the predictions name it, if only by an empty file


def read_predictions(source: Source | PathLike, truth: Truth, trust: bool = False) -> Predictions:
    """Read predictions for the images and classes of some ground truth.

    If all are for the images of its folder of images or table of sizes, `truth` is narrowed to those images.
    """
    source = source if isinstance(source, Source) else Source(source)
    states_coco_ids = source.first_class == "coco"
    if states_coco_ids:
        source = replace(source, first_class=1)
    records = read_records(source, "prediction", truth.classes.names.values())
    if "score" not in records.extra:
        raise InputError(f"{records.path} holds boxes without scores: are truth and predictions swapped?")
    places, by_id = _match_images(records, truth, source.images_by)
    places = _narrow_to_split(truth, places)
    truth.check_sizes()
    for info, place in zip(records.images, places, strict=True):
        info.size = None if place is None else truth.images[place].size  # masks must be at the truth's scale
    image = np.array([place or 0 for place in places], np.int64)[records.image]
    covered = np.zeros(len(truth.images), bool)
    covered[[place for place in places if place is not None]] = True

    if source.first_class == 1:
        records = settle_coco_ids(records, image, truth, stated=states_coco_ids, trust=trust)
    same_convention = by_id or records.kind == truth.records.kind
    label, class_names = truth.classes.match(records, source.first_class, same_convention)
    return Predictions(records, image, label, class_names, covered)


def _narrow_to_split(truth: Truth, places: Places) -> Places:
    """A folder or table that lacks an image of the predictions is just incomplete, and does not name a split."""
    predicted = {place for place in places if place is not None}
    for listed in truth.catalogue.listed:
        if truth.is_split(listed) and predicted <= listed:
            new_position = truth.keep_images(listed)
            return [None if place is None else int(new_position[place]) for place in places]
    return places


def _match_images(records: Records, truth: Truth, images_by: str | None) -> tuple[Places, bool]:
    """Each image's position in the ground truth, and whether the two sides share COCO's ids."""
    if images_by not in (None, "id", "name"):
        raise InputError(f"images are matched by 'id' or by 'name', not by {images_by!r}")
    ids = {image.id: position for position, image in enumerate(truth.images) if image.id is not None}
    by_id = [ids.get(image.id) if image.id is not None else None for image in records.images]
    by_name = _find_names(records, truth)
    if images_by is None:
        images_by = _choose(records, truth, by_id, by_name)
    places = by_id if images_by == "id" else by_name

    # An empty file for an image that the ground truth lacks predicts nothing, so only the images in use must be known.
    first_claim: dict[int, str] = {}
    for code in np.flatnonzero(np.bincount(records.image)).tolist():
        image = records.images[code]
        place = places[code]
        if place is None:
            cause = _why_unknown(image, truth, images_by, others_known=places.count(None) < len(places))
            raise InputError(f"{records.first_with(records.image, code)}: {cause}")
        if image.name is None:
            continue
        other = first_claim.setdefault(place, image.name)
        if other != image.name and image_key(other)[1:] != image_key(image.name)[1:]:
            where = records.first_with(records.image, code)
            raise InputError(f"{where}: {image} and its namesake {other} cannot both be {truth.images[place]}")
    return places, images_by == "id"


def _find_names(records: Records, truth: Truth) -> Places:
    """Match by name. Names that several splits share are looked for in the split whose images were given."""
    places = _find_among(records, truth, list(range(len(truth.images))))
    for listed in truth.catalogue.listed:
        if None in places and len(listed) < len(truth.images):
            in_split = _find_among(records, truth, sorted(listed))
            if None not in in_split:
                return in_split
    return places


def _find_among(records: Records, truth: Truth, positions: list[int]) -> Places:
    lookup = ImageLookup(str(truth.images[position]) for position in positions)
    names = [str(image) for image in records.images]
    # Ultralytics' JSON drops the folders, so there a bare name does not mean the image in the top folder.
    drops_folders = records.kind == "results" and not any("/" in name or "\\" in name for name in names)
    found = [lookup.find(name) for name in names]
    return [
        None if index is None or (drops_folders and lookup.has_namesakes(name)) else positions[index]
        for name, index in zip(names, found, strict=True)
    ]


def _why_unknown(image: ImageInfo, truth: Truth, images_by: str, others_known: bool) -> str:
    lookup = ImageLookup(map(str, truth.images))
    if images_by == "name" and str(image) in lookup:
        return f"more than one image is called {str(image)!r}: name its folder too, or pass --images with one split"
    cause = f"unknown image id {image.id!r}" if images_by == "id" else lookup.complaint("image", str(image))
    if not others_known:
        return f"{cause} (no predicted image is in the ground truth: are the predictions for another split?)"
    if truth.records.kind == "voc":
        return f"{cause} (an image without objects needs an XML file too)"
    if truth.records.kind in ("yolo", "text") and not truth.catalogue.listed:
        return f"{cause} (--images or --sizes make images without labels known)"
    return f"{cause} (are some of the predictions for another split?)"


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
