"""Number the classes, and put detections in the order in which they claim objects."""

from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.detection.instances import Detections
from aircraft_torch.utils.sorting import falling, order_by, rising
from aircraft_torch.utils.tensors import compact, run_starts, running_total, take, where_true


class Ranking(NamedTuple):
    """Detections by class, then falling score, then arrival. A *rank* is a position in this order."""

    row: Tensor  # [N] the detection's row at each rank
    label: Tensor  # [N] its class number, in a narrow type
    class_start: Tensor  # [C + 1] the first rank of each class
    depth: Tensor | None  # [N] how many of its image and class come before it; None if there is no cap


def number_classes(*labels: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
    """The labels in use, rising; each column as positions in that list; and how often the first column uses each."""
    bound = max((int(column.max()) + 1 for column in labels if column.shape[0]), default=1)
    if bound > 1 << 20:
        used, numbers = torch.cat(labels).unique(return_inverse=True)
        columns = list(numbers.split([column.shape[0] for column in labels]))
        return used, columns, torch.bincount(columns[0], minlength=used.shape[0])
    uses = torch.stack([torch.bincount(column, minlength=bound) for column in labels])
    present = uses.any(0)
    used = where_true(present)
    if used.shape[0] == bound:
        return used, list(labels), uses[0]
    number = present.cumsum(0).sub_(1)
    return used, [take(number, column) for column in labels], take(uses[0], used)


def rank_detections(detections: Detections, images: int, classes: int, cap: int | None) -> tuple[Detections, Ranking]:
    """Drop all but the best `cap` detections of each image and class, and rank the rest."""
    label = compact(detections.label, classes + 1)
    row = order_by(rising(label, classes), falling(detections.score))
    label, depth = take(label, row), None
    if cap is not None:
        depth = _depths(detections.image, images, row, label)
        if depth.shape[0] and int(depth.max()) >= cap:
            ranks = where_true(depth < cap)
            row, label, depth = take(row, ranks), take(label, ranks), take(depth, ranks)
            kept = torch.zeros_like(detections.label, dtype=torch.bool).index_fill_(0, row, True)
            detections, row = detections.select(where_true(kept)), take(running_total(kept), row)
    class_start = torch.searchsorted(label, torch.arange(classes + 1, dtype=label.dtype, device=label.device))
    return detections, Ranking(row, label, class_start, depth)


def _depths(image: Tensor, images: int, row: Tensor, label: Tensor) -> Tensor:
    """`image` is by row, and so already in the order of `by_image`. `label` and the result are by rank."""
    by_image = order_by(rising(take(image, row), images))  # now by image, class and falling score
    place = torch.arange(image.shape[0], dtype=torch.int32, device=image.device)
    starts = place * run_starts(image, take(label, by_image))
    place.sub_(starts.cummax(0).values)
    return starts.scatter_(0, by_image, place)
