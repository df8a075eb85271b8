"""The official score of FGVC-Aircraft, at one hierarchy level or at all three."""

import zlib
from typing import Any

import torch
from torch import Tensor

from aircraft_torch.classification import decisions
from aircraft_torch.classification.decisions import UNCLASSIFIED, class_accuracy, classify
from aircraft_torch.datasets.hierarchy import LEVELS, Hierarchy, highest_of_children
from aircraft_torch.errors import InputError
from aircraft_torch.utils.metric import RecordingMetric
from aircraft_torch.utils.tensors import run_starts, send, take, where_true


class _DecisionMetric(RecordingMetric):
    """Records each sample's true class, id and decisions, so that repeats across DDP ranks can be dropped."""

    def __init__(
        self, num_classes: int, ignore_index: int | None, row: tuple[int, ...], settings: str, **kwargs: Any
    ) -> None:
        columns = {"predicted": (torch.int64, row), "target": (torch.int64, ()), "ids": (torch.int64, ())}
        super().__init__(columns, settings, **kwargs)
        self.num_classes = num_classes
        self.ignore_index = ignore_index

    def _decide(self, preds: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self, preds: Tensor, target: Tensor, ids: Tensor | None = None) -> None:
        """Add a batch, without a host sync.

        Args:
            preds: `[N, C]` scores, where NaN and -inf are no score, or `[N]` classes, where -1 is unclassified.
            target: `[N]` true classes.
            ids: `[N]` integers that name the samples. A sample that comes twice counts once.
        """
        if not (isinstance(preds, Tensor) and isinstance(target, Tensor)):
            raise InputError(f"preds and target must be tensors: got {type(preds).__name__}, {type(target).__name__}")
        if not preds.device == target.device == self._device:
            raise InputError(
                f"preds is on {preds.device}, target on {target.device} and the metric on {self.device}: "
                "call metric.to(device)"
            )
        if target.dim() != 1 or target.is_floating_point():
            raise InputError(f"target must be integers of shape [N], not {target.dtype} {list(target.shape)}")
        size = target.shape[0]
        if preds.shape != (size, self.num_classes) and (preds.shape != (size,) or preds.is_floating_point()):
            raise InputError(
                f"preds must be scores of shape [{size}, {self.num_classes}] or integers of shape [{size}], "
                f"not {preds.dtype} {list(preds.shape)}"
            )
        target = target.clone() if target.dtype == torch.int64 else target.long()
        columns = {"target": target, "predicted": self._decide(preds, target)}
        if ids is not None:
            columns["ids"] = self._copy_ids(ids, size)
        self._record(columns)

    def _copy_ids(self, ids: Any, size: int) -> Tensor:
        try:
            ids = torch.as_tensor(ids)
        except (TypeError, ValueError, RuntimeError):
            raise InputError("ids must be integers: for FGVCAircraft, use the target key image_id") from None
        if ids.shape != (size,) or (ids.is_floating_point() and size):
            raise InputError(f"ids must be integers of shape [{size}], not {ids.dtype} {list(ids.shape)}")
        return ids.to(self.device, torch.int64, non_blocking=self.device.type == "cuda", copy=True)

    def _samples(self) -> tuple[Tensor, Tensor]:
        """The decisions and true classes of the samples that count."""
        predicted, target, ids = (self._column(name) for name in ("predicted", "target", "ids"))
        if ids.shape[0] not in (0, target.shape[0]):
            raise InputError("ids were given with some batches and not with others")

        def refuse(row: Tensor, problem: str) -> InputError:
            sample = int(ids[row]) if ids.shape[0] else f"{int(row)} (in order of arrival)"
            return InputError(f"sample {sample}: {problem}")

        keep = torch.ones_like(target, dtype=torch.bool) if self.ignore_index is None else target != self.ignore_index
        for name, values, lowest in (("target", target, 0), ("predicted class", predicted, UNCLASSIFIED)):
            out_of_range = (values < lowest) | (values >= self.num_classes)
            invalid = where_true(keep & (out_of_range if out_of_range.dim() == 1 else out_of_range.any(1)))
            if len(invalid):
                value = values[invalid[0]].tolist()
                raise refuse(invalid[0], f"the {name} {value} is out of range for {self.num_classes} classes")
        if ids.shape[0]:
            sorted_ids, order = ids.sort(stable=True)
            is_first = run_starts(sorted_ids)
            conflicts = take(order, where_true(run_starts(take(target, order)) & ~is_first))
            if len(conflicts):
                raise refuse(conflicts[0], "it came twice with different targets, but ids must be unique in an epoch")
            keep &= torch.empty_like(is_first).scatter_(0, order, is_first)
        rows = where_true(keep)
        return take(predicted, rows), take(target, rows)


class MeanClassAccuracy(_DecisionMetric):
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
        super().__init__(num_classes, ignore_index, (), f"num_classes={num_classes}, top_k={top_k}", **kwargs)
        self.top_k = top_k

    def _decide(self, preds: Tensor, target: Tensor) -> Tensor:
        if preds.dim() == 2:
            return classify(preds) if self.top_k == 1 else decisions.classify_top_k(preds, target, self.top_k)
        if self.top_k > 1:
            raise InputError(f"top_k={self.top_k} needs scores of shape [N, C], not class indices")
        return preds.to(torch.int64, copy=True)

    def compute(self) -> Tensor:
        """The score, as a float64 scalar. NaN if there were no samples."""
        return self._result(class_accuracy(*self._samples(), self.num_classes).nanmean())

    def per_class(self) -> Tensor:
        """`[C]` accuracies, NaN for a class without images. Like `compute`, call it on every DDP rank."""
        predicted, target = self._gathered(self._samples)
        return self._result(class_accuracy(predicted, target, self.num_classes))

    def confusion_matrix(self, normalize: bool = False) -> Tensor:
        """`[C, C]` counts, with true classes as rows. Like `compute`, call it on every DDP rank.

        With `normalize`, each row is divided by its class's number of images, the unclassified included,
        so that the diagonal is `per_class()`. More than 25,000 classes raise a `LimitError`.
        """
        predicted, target = self._gathered(self._samples)
        counts = decisions.confusion_counts(predicted, target, self.num_classes)
        return self._result(counts[:, :-1].double() / counts.sum(1, keepdim=True) if normalize else counts[:, :-1])


class HierarchyAccuracy(_DecisionMetric):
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

    def compute(self) -> dict[str, Tensor]:
        """The score at each hierarchy level, as float64 scalars."""
        predicted, target = self._samples()
        parents = send(self._parents, target.device)
        return {
            level: self._result(class_accuracy(predicted[:, i], take(parents[i], target), self._sizes[i]).nanmean())
            for i, level in enumerate(LEVELS)
        }
