"""The official score of FGVC-Aircraft, at one hierarchy level or at all three."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from aircraft_torch.classification.accuracy_report import AccuracyReport
from aircraft_torch.classification.confusion import Confusion
from aircraft_torch.classification.counting import CountingMetric
from aircraft_torch.classification.decisions import UNCLASSIFIED, classify, classify_top_k
from aircraft_torch.datasets.hierarchy import LEVELS, Hierarchy, highest_of_children
from aircraft_torch.errors import InputError
from aircraft_torch.utils.tensors import send, take, where_true


class MeanClassAccuracy(CountingMetric):
    """The mean over classes of the share of each class's images that are classified correctly.

    This is the official score of FGVC-Aircraft. Classes without images are left out, the lowest
    class wins among equal scores, and an unclassified image counts as wrong.

    Args:
        num_classes: the number of classes.
        top_k: an image is correct if its class is among this many best.
        ignore_index: a target that marks samples to leave out.
        kwargs: the options of `torchmetrics.Metric`.

    >>> metric = MeanClassAccuracy(num_classes=3)
    >>> metric.update(torch.tensor([0, 2, 1, 1]), torch.tensor([0, 0, 1, 1]))
    >>> metric.compute().item()
    0.75
    >>> metric.per_class().tolist()
    [0.5, 1.0, nan]
    """

    def __init__(self, num_classes: int, top_k: int = 1, ignore_index: int | None = None, **kwargs: Any) -> None:
        if not isinstance(num_classes, int) or num_classes < 1:
            raise InputError(f"num_classes must be a positive integer, not {num_classes!r}")
        if not isinstance(top_k, int) or not 1 <= top_k <= num_classes:
            raise InputError(f"top_k must be an integer from 1 to num_classes, not {top_k!r}")
        if not isinstance(ignore_index, int | None):
            raise InputError(f"ignore_index must be an integer or None, not {ignore_index!r}")
        settings = f"num_classes={num_classes}, top_k={top_k}, ignore_index={ignore_index}"
        super().__init__(num_classes, ignore_index, (), settings, **kwargs)
        self.top_k = top_k

    def _settings_in_format(self, number: int) -> str:
        # Format 1 kept the ignored samples too, so it did not depend on `ignore_index`.
        return self._settings.partition(", ignore_index")[0] if number == 1 else self._settings

    def _decide(self, preds: Tensor, target: Tensor) -> Tensor:
        if preds.dim() == 2:
            return classify(preds) if self.top_k == 1 else classify_top_k(preds, target, self.top_k)
        if self.top_k > 1:
            raise InputError(f"top_k={self.top_k} needs scores of shape [N, C], not class indices")
        return preds.long()

    def _confusion(self, only_totals: bool = False) -> Confusion:
        """All samples, both the recorded and the counted ones. `only_totals` is that of `_counted`."""
        predicted, target = self._samples()
        recorded = Confusion.of_samples(target, predicted, self.num_classes)
        counted = self._counted(only_totals)
        return recorded if counted is None else recorded.joined(counted)

    def _accuracy(self) -> Tensor:
        """`[C]` accuracies."""
        return self._confusion(only_totals=True).accuracy()

    def compute(self) -> Tensor:
        """The score, as a float64 scalar. NaN if there were no samples."""
        return self._result(self._accuracy().nanmean())

    def per_class(self) -> Tensor:
        """`[C]` accuracies, NaN for a class without images. Like `compute`, call it on every DDP rank."""
        return self._result(self._gathered(self._accuracy))

    def confusion_matrix(self, normalize: bool = False) -> Tensor:
        """`[C, C]` counts, with true classes as rows. Like `compute`, call it on every DDP rank.

        With `normalize`, each row is divided by its class's number of images, the unclassified included,
        so that the diagonal is `per_class()`. More than 25,000 classes raise a `LimitError`.
        """
        return self._result(self._gathered(self._confusion).matrix(normalize))

    def report(self, class_names: Sequence[str] | None = None) -> AccuracyReport:
        """The score with its interval, tables, plot and page. Like `compute`, call it on every DDP rank."""
        names = [str(name) for name in (range(self.num_classes) if class_names is None else class_names)]
        if len(names) != self.num_classes or len(set(names)) != len(names):
            raise InputError(f"class_names must be {self.num_classes} different names, not {len(set(names))}")
        return AccuracyReport({"class": self._gathered(self._confusion)}, "class", names, top_k=self.top_k)


class HierarchyAccuracy(CountingMetric):
    """`MeanClassAccuracy` at the variant, family and manufacturer levels, from variant scores and targets.

    A family or manufacturer takes the highest score among its variants.

    Args:
        hierarchy: usually `FGVCAircraft(...).hierarchy`.
        kwargs: the options of `torchmetrics.Metric`.

    >>> names = {"variant": ["A319", "A320", "A380"], "family": ["A320", "A380"], "manufacturer": ["Airbus"]}
    >>> metric = HierarchyAccuracy(Hierarchy(names, family_of=[0, 0, 1], manufacturer_of=[0, 0]))
    >>> metric.update(torch.tensor([[0.2, 0.7, 0.1], [0.1, 0.1, 0.8]]), torch.tensor([0, 2]))
    >>> {level: value.item() for level, value in metric.compute().items()}
    {'variant': 0.5, 'family': 1.0, 'manufacturer': 1.0}
    """

    def __init__(self, hierarchy: Hierarchy, **kwargs: Any) -> None:
        if not isinstance(hierarchy, Hierarchy):
            raise InputError(f"expected a Hierarchy, such as dataset.hierarchy, not {type(hierarchy).__name__}")
        self._parents = [hierarchy.parents("variant", level).tolist() for level in LEVELS]
        settings = f"hierarchy {zlib.crc32(repr(self._parents).encode()):08x}"
        super().__init__(len(self._parents[0]), None, (len(LEVELS),), settings, **kwargs)
        self.hierarchy = hierarchy
        self._sizes = [len(hierarchy.classes(level)) for level in LEVELS]

    def _decide(self, preds: Tensor, target: Tensor) -> Tensor:
        parents = send(self._parents, preds.device)[1:]
        if preds.dim() == 2:
            family_scores = highest_of_children(preds, parents[0], self._sizes[1])
            manufacturer_scores = highest_of_children(preds, parents[1], self._sizes[2])
            return torch.stack([classify(preds), classify(family_scores), classify(manufacturer_scores)], dim=1)
        preds = preds.long()
        in_range = preds.clamp(0, self.num_classes - 1)
        coarse = [take(parent_of, in_range).masked_fill_(preds < 0, UNCLASSIFIED) for parent_of in parents]
        return torch.stack([preds, *coarse], dim=1)

    def _confusions(self) -> dict[str, Confusion]:
        predicted, target = self._samples()
        counted = self._counted()
        parents = send(self._parents, target.device)
        confusions = {}
        for number, level in enumerate(LEVELS):
            confusion = Confusion.of_samples(target, predicted[:, number], self.num_classes)
            if counted is not None:
                confusion = confusion.joined(_unstacked(counted, number))
            # So far the true classes are variants at every hierarchy level.
            coarse_target = take(parents[number], confusion.target)
            confusions[level] = confusion._replace(target=coarse_target, num_classes=self._sizes[number])
        return confusions

    def compute(self) -> dict[str, Tensor]:
        """The score at each hierarchy level, as float64 scalars."""
        return {level: self._result(counts.accuracy().nanmean()) for level, counts in self._confusions().items()}

    def report(self, level: str = "variant") -> AccuracyReport:
        """The scores with their intervals, tables, plot and page. Like `compute`, call it on every DDP rank."""
        classes = self.hierarchy.classes(level)
        return AccuracyReport(self._gathered(self._confusions), level, classes, self.hierarchy)


def _unstacked(stacked: Confusion, number: int) -> Confusion:
    """One of the confusion matrices that a `CountingMetric` has stacked."""
    size = stacked.num_classes
    rows = where_true(stacked.target // size == number)
    return Confusion(take(stacked.target, rows) % size, take(stacked.predicted, rows), take(stacked.images, rows), size)
