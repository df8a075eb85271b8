"""From class scores to decisions, and from decisions to accuracy and confusion."""

import torch
from torch import Tensor

from aircraft_torch.datasets.hierarchy import without_nan
from aircraft_torch.errors import LimitError

UNCLASSIFIED = -1
MAX_MATRIX_CLASSES = 25_000  # a matrix of 5 GB, with room for the 21,841 classes of ImageNet-21k


def classify(scores: Tensor) -> Tensor:
    """The highest-scoring class in each row of `[N, C]`, the lowest among equals, or `UNCLASSIFIED`."""
    best, choice = without_nan(scores).max(1)
    return choice.masked_fill_(best.isneginf(), UNCLASSIFIED)


def classify_top_k(scores: Tensor, target: Tensor, k: int) -> Tensor:
    """The true class where it is among the best `k`, and otherwise what `classify` gives."""
    scores = without_nan(scores)
    true = target.clamp(0, scores.shape[1] - 1)[:, None]  # a target out of range is reported later, without a sync
    true_score = scores.gather(1, true)
    earlier = torch.arange(scores.shape[1], device=scores.device) < true
    ahead = torch.where(earlier, scores >= true_score, scores > true_score).sum(1)
    return torch.where((ahead < k) & ~true_score[:, 0].isneginf(), true[:, 0], classify(scores))


def class_accuracy(predicted: Tensor, target: Tensor, classes: int) -> Tensor:
    """`[C]` float64: the share of each class's images that were classified as it. NaN for a class without images."""
    correct = target.new_zeros(classes).index_add_(0, target, (predicted == target).long())
    return correct.double() / torch.bincount(target, minlength=classes)


def confusion_counts(predicted: Tensor, target: Tensor, classes: int) -> Tensor:
    """`[C, C + 1]` int64: rows are true classes, columns predicted ones, and the last column is the unclassified."""
    if classes > MAX_MATRIX_CLASSES:
        raise LimitError(
            f"a confusion matrix of {classes:,} classes would take {8 * classes**2 / 1e9:,.0f} GB, "
            f"and the limit is {MAX_MATRIX_CLASSES:,} classes: per_class() has no such limit"
        )
    cell = predicted.remainder(classes + 1).add_(target, alpha=classes + 1)
    return torch.bincount(cell, minlength=classes * (classes + 1)).view(classes, classes + 1)
