"""The official FGVC-Aircraft evaluator."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from aircraft_torch.classification.report import ClassificationReport
from aircraft_torch.classification.triplet_files import read_triplets
from aircraft_torch.datasets.annotations import Annotations
from aircraft_torch.datasets.hierarchy import LEVELS, check_level, without_nan
from aircraft_torch.errors import InputError
from aircraft_torch.utils.columns import factorise
from aircraft_torch.utils.files import PathLike
from aircraft_torch.utils.names import Lookup, loose_image_name

_OTHER_SPLIT = -1
Where = Callable[[int], str]  # names a row in an error message


def evaluate_triplets(
    root: PathLike, split: str, level: str, images: Sequence[str | int], labels: Sequence[str], scores: ArrayLike
) -> ClassificationReport:
    """Score (image, label, score) triplets as the benchmark's `evaluation.m` does.

    Args:
        root: the dataset's root. Only the annotation files are needed.
        split: an image of this split without a triplet is unclassified. Images of other splits are skipped and counted.
        level: the hierarchy level to score. With labels of a finer one, each class takes its children's best score.
        images: names such as `"0034309"`, also as numbers or file names.
        labels: class names.
        scores: higher means more likely. NaN and -inf are no score, and of a repeated pair the highest counts.
    """
    images, labels, scores = (_as_list(column) for column in (images, labels, scores))
    try:
        values = np.array(scores, np.float64)
    except (TypeError, ValueError):
        raise InputError("scores must be numbers") from None
    if values.ndim != 1 or not len(images) == len(labels) == len(values):
        raise InputError(f"images, labels and scores differ in shape: {len(images)}, {len(labels)}, {values.shape}")
    return _evaluate(Annotations(root), split, level, images, labels, values, lambda row: f"triplet {row + 1}")


def evaluate_triplet_file(
    path: PathLike, root: PathLike, split: str = "test", level: str = "variant"
) -> ClassificationReport:
    """`evaluate_triplets` for a CSV, TSV or space-separated file. An error names its line."""
    annotations = Annotations(root)
    images, labels, scores, lines = read_triplets(path)
    return _evaluate(annotations, split, level, images, labels, scores, lambda row: f"{path}, line {lines[row]}")


def _as_list(column: Any) -> Any:
    return column.tolist() if hasattr(column, "tolist") else list(column)


def _evaluate(
    annotations: Annotations,
    split: str,
    level: str,
    images: Sequence[Any],
    labels: Sequence[Any],
    scores: NDArray[np.float64],
    where: Where,
) -> ClassificationReport:
    label_level, label = _find_labels(annotations, check_level(level), labels, where)
    names = list(annotations.labels(label_level, split))
    image = _find_images(annotations, label_level, names, images, where)
    in_split = image != _OTHER_SPLIT
    classes = len(annotations.classes(label_level))
    if len(image) and not in_split.any():
        raise InputError(f"none of the images is in the {split} split: name the split that they are from")
    table = torch.full((len(names) * classes,), -torch.inf, dtype=torch.float64, device="cpu")
    cell = torch.from_numpy(image[in_split] * classes + label[in_split])
    table.scatter_reduce_(0, cell, without_nan(torch.from_numpy(scores[in_split])), "amax")
    other_images = {images[row] for row in np.flatnonzero(~in_split).tolist()}
    skipped = len({loose_image_name(str(name)) for name in other_images})
    return ClassificationReport(annotations, split, level, table.view(len(names), classes), label_level, skipped)


def _find_labels(
    annotations: Annotations, level: str, labels: Sequence[Any], where: Where
) -> tuple[str, NDArray[np.int64]]:
    """The hierarchy level of the labels, and their class indices.

    A name that is both a variant and a family is a variant of that family, so either reading gives one result.
    """
    distinct, codes = factorise(labels)
    attempts = []
    for option in reversed(LEVELS[: LEVELS.index(level) + 1]):
        lookup = Lookup(annotations.classes(option))
        found = [lookup.find(str(name)) for name in distinct]
        if None not in found:
            return option, np.array(found, np.int64)[codes]
        attempts.append((found.count(None), found.index(None), lookup, option))
    _, code, lookup, option = min(attempts, key=lambda attempt: attempt[0])
    cause = lookup.why_not_found(option, str(distinct[code]))
    for coarser in LEVELS[LEVELS.index(level) + 1 :]:
        lookup = Lookup(annotations.classes(coarser))
        if all(str(name) in lookup for name in distinct):
            cause += f" (all labels are {coarser} names: score at the {coarser} level)"
    raise InputError(f"{where(int(np.argmax(codes == code)))}: {cause}")


def _find_images(
    annotations: Annotations, level: str, names: list[str], images: Sequence[Any], where: Where
) -> NDArray[np.int64]:
    distinct, codes = factorise(images)
    lookup = Lookup(names, loose_image_name)
    found = [lookup.find(str(name)) for name in distinct]
    if None in found:
        all_images = Lookup(annotations.all_labels(level), loose_image_name)
        for code, name in enumerate(map(str, distinct)):
            if found[code] is None and (name in lookup or name not in all_images):
                raise InputError(f"{where(int(np.argmax(codes == code)))}: unknown image {name[:80]!r}")
    return np.array([_OTHER_SPLIT if place is None else place for place in found], np.int64)[codes]
