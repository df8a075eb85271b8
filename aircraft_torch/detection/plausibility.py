"""Signs that well-formed input means something else than it was taken for.

The same checks run on tensors, on files and on a model's output. Each judges by many rows, so that a few
odd annotations, or a detector that is merely poor, do not stop an evaluation.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import permutations

import torch
from torch import Tensor

from aircraft_torch.detection.engine.overlaps import find_overlaps
from aircraft_torch.detection.geometry.boxes import BOX_FORMATS, Boxes, from_corners, to_corners
from aircraft_torch.detection.instances import Detections, Objects, Scenes, SizeSource
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.detection.validation import too_large
from aircraft_torch.errors import InputError, LimitError
from aircraft_torch.utils.tensors import where_true

_OR_TRUST = "(to score it as it is, pass trust=True or --trust)"
_SIZE_BY_BOX = "leave it out to size by box (for files, pass --size-by area or --size-by box)"
_SAMPLE = 5000  # rows
_MIN_OBJECTS = 5


def check_plausible(
    scenes: Scenes, protocol: Protocol, unfound_share: Tensor, class_names: Mapping[int, str] | None
) -> None:
    """Raise an `InputError` that names the likely mistake. `unfound_share` is the one of `summarise`."""
    problem = _misplaced_pixels(scenes) or _placeholder_sizes(scenes, protocol.by_pixels) or _overrunning_boxes(scenes)
    if problem is None and unfound_share >= 0.1:
        problem = _normalised_boxes(scenes)
        with suppress(LimitError):  # too many pairs to look for a cause is no reason to stop
            problem = problem or _misread_predictions(scenes, class_names or {})
    if problem is not None:
        raise InputError(f"{problem} {_OR_TRUST}")


def area_warnings(scenes: Scenes, protocol: Protocol) -> list[str]:
    """COCO's protocols use the ground truth's `area` however wrong it is, as pycocotools does. Say if it is."""
    objects = scenes.objects
    if protocol.by_pixels:
        return []
    stated = objects.source == int(SizeSource.AREA)
    oversized = stated & too_large(objects.pixels, objects.boxes)
    wrong = oversized if oversized.any() else _placeholders(objects, stated)
    if wrong is None:
        return []
    return [
        f"the ground truth's area cannot be right for {int(wrong.sum()):,} of {len(wrong):,} objects "
        f"({_first_size(objects, wrong, scenes)}), and it decides their size level: correct it, or {_SIZE_BY_BOX}"
    ]


def _first_size(rows: Detections | Objects, chosen: Tensor, scenes: Scenes) -> str:
    row = int(where_true(chosen)[0])
    width, height = (side.item() for side in rows.boxes.between(row, row + 1).sides())
    pixels = 0.0 if rows.pixels is None else rows.pixels[row].item()
    return f"in image {scenes.names[int(rows.image[row])]}, {pixels:,.8g} pixels for a {width:g}×{height:g} box"


def _misplaced_pixels(scenes: Scenes) -> str | None:
    """Masks or maps at another scale than the boxes, or maps whose values belong to other objects."""
    # Some models draw masks that have little to do with their boxes, so predictions get more leeway.
    for rows, noun, tolerated in ((scenes.objects, "objects", 0.2), (scenes.detections, "predictions", 0.5)):
        if rows.misplaced is None or rows.source is None:
            continue
        measured = (rows.source == int(SizeSource.MASK)) | (rows.source == int(SizeSource.MAP))
        misplaced = rows.misplaced & measured
        if misplaced.sum() > tolerated * measured.sum():
            return (
                f"the pixels of {int(misplaced.sum()):,} of {int(measured.sum()):,} {noun} lie outside their box "
                f"({_first_size(rows, misplaced, scenes)}): masks and maps must have the size of the image that the "
                "boxes refer to, and a map must hold the values that object_ids or --map-values say"
            )
    return None


def _placeholders(rows: Detections | Objects, stated: Tensor) -> Tensor | None:
    """The rows with one pixel at most in a box of 16 or more, if most of the `stated` rows with such a box are so."""
    if rows.pixels is None:
        return None
    judged = stated & (rows.boxes.area() >= 16)
    empty = judged & (rows.pixels <= 1)
    return empty if 2 * empty.sum() > judged.sum() else None


def _placeholder_sizes(scenes: Scenes, by_pixels: bool) -> str | None:
    """An `area` of zeros or of shares of the image, or masks that are empty."""
    for rows, noun in ((scenes.objects, "objects"), (scenes.detections, "predictions")):
        if rows.source is None:
            continue
        stated = rows.source != int(SizeSource.BOX)
        if not by_pixels:
            stated &= rows.source != int(SizeSource.AREA)
        if (empty := _placeholders(rows, stated)) is not None:
            return (
                f"the area or mask of most {noun} has no more than one pixel, like a placeholder or a share of the "
                f"image ({_first_size(rows, empty, scenes)}): give it in pixels, or {_SIZE_BY_BOX}"
            )
    return None


def _normalised_boxes(scenes: Scenes) -> str | None:
    corners = scenes.detections.boxes.corners
    # A model's raw boxes overshoot the image a little.
    if len(corners) and corners.max() > 0 and (corners <= 1.01).double().mean() > 0.75 and corners.max() < 2:
        return "the predicted boxes lie within 0…1: give them in pixels (in a text file, name the columns with n)"
    return None


def _overrunning_boxes(scenes: Scenes) -> str | None:
    """Only where the images' sizes are known."""
    sizes = scenes.image_sizes
    if sizes is None or len(scenes.detections.label) < 20:
        return None

    def share_overrunning(rows: Detections | Objects) -> float:
        ends = rows.boxes.corners[:_SAMPLE, 2:].cpu()
        overruns = (ends > 1.15 * sizes[rows.image[:_SAMPLE].cpu()]).any(1)
        return int(overruns.sum()) / max(len(overruns), 1)

    if share_overrunning(scenes.detections) <= 0.2 + 4 * share_overrunning(scenes.objects):
        return None
    return (
        "many predicted boxes end far outside their image: are they x1 y1 x2 y2 where x y w h is expected, "
        "or for images of another size?"
    )


def _misread_predictions(scenes: Scenes, class_names: Mapping[int, str]) -> str | None:
    """Would the most confident predictions be good ones in another box format, or under other class numbers?

    An untrained model passes: its most confident boxes are not on objects, or its wrong classes follow no rule.
    """
    predictions, objects = _confident_sample(scenes)
    enough = _MIN_OBJECTS + (len(predictions.label) - _MIN_OBJECTS) / 4  # all of a few, or a quarter of many

    def located(corners: Tensor) -> list[tuple[int, int]]:
        return _true_and_predicted_labels(predictions._replace(boxes=Boxes(corners)), objects, len(scenes.names))

    pairs = located(predictions.boxes.corners)
    for assumed, actual in permutations(BOX_FORMATS, 2):
        reread = to_corners(from_corners(predictions.boxes.corners, assumed), actual)
        if len(located(reread)) >= max(enough, 4 * (len(pairs) + _MIN_OBJECTS)):
            return f"the predicted boxes were read as {assumed}, but they fit the objects only as {actual}"

    moved = _renumbered_classes(pairs) if len(pairs) >= max(enough, _MIN_OBJECTS) else []
    if not moved:
        return None
    names = [[class_names.get(label, str(label)) for label in pair] for pair in moved[:3]]
    examples = ", ".join(f"{true!r} as {predicted!r}" for true, predicted in names)
    return (
        f"good boxes always have another class than their object ({examples}), so the classes seem to be numbered "
        "differently: renumber the labels, pass model_classes to evaluate_detector, or for files pass "
        "--prediction-names or --prediction-first-class"
    )


def _confident_sample(scenes: Scenes) -> tuple[Detections, Objects]:
    """The objects of some images, and as many of those images' predictions, the most confident ones."""
    step = 1 + len(scenes.objects.label) // _SAMPLE
    objects = scenes.objects.select(where_true((scenes.objects.image % step == 0) & ~scenes.objects.crowd))
    rows = where_true(scenes.detections.image % step == 0)
    best = scenes.detections.score[rows].topk(min(len(rows), len(objects.label))).indices
    return scenes.detections.select(rows[best].sort().values), objects


def _true_and_predicted_labels(predictions: Detections, objects: Objects, images: int) -> list[tuple[int, int]]:
    """For each object with a good box of any class: its label, and that box's. Its own class is preferred."""
    classless = [rows._replace(label=torch.zeros_like(rows.label)) for rows in (predictions, objects)]
    pairs = find_overlaps(classless[0], classless[1], images, 1, 0.5)  # type: ignore[arg-type]
    pairs = pairs.select(predictions.score[pairs.detection].argsort(stable=True))
    true = objects.label[pairs.object].tolist()
    predicted = predictions.label[pairs.detection].tolist()
    labels = list(zip(pairs.object.tolist(), zip(true, predicted, strict=True), strict=True))
    own_class = {row: pair for row, pair in labels if pair[0] == pair[1]}
    return list((dict(labels) | own_class).values())


def _renumbered_classes(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The (true, predicted) labels that differ by a rule: a constant offset, or a one-to-one renumbering."""
    counts = Counter(pairs)
    most = max(_MIN_OBJECTS, 2 / 3 * len(pairs))
    offsets = Counter(predicted - true for true, predicted in pairs)
    offset, with_offset = offsets.most_common(1)[0]
    if offset and with_offset >= most and 10 * offsets[0] < with_offset:
        return [(true, predicted) for (true, predicted), _ in counts.most_common() if predicted - true == offset]

    of_true = Counter(true for true, _ in pairs)
    of_predicted = Counter(predicted for _, predicted in pairs)
    partners = [pair for pair, n in counts.most_common() if 2 * n > max(of_true[pair[0]], of_predicted[pair[1]])]
    moved = [(true, other) for true, other in partners if counts[true, other] > 1 + 4 * counts[true, true]]
    # A class's first object cannot show a rule, since any label would be its partner.
    confirmations = sum(counts[pair] - 1 for pair in moved)
    explains_most = sum(counts[pair] for pair in partners) >= most
    return moved if explains_most and len(moved) > 1 and confirmations >= max(_MIN_OBJECTS, len(pairs) / 10) else []
