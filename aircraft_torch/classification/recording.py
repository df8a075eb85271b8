"""What the accuracy metrics share: checking a batch, recording its decisions, and dropping repeated samples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from aircraft_torch.classification.decisions import UNCLASSIFIED
from aircraft_torch.errors import InputError
from aircraft_torch.utils.metric import Column, RecordingMetric
from aircraft_torch.utils.tensors import run_starts, take, where_true

MIXED_IDS = "ids were given with some batches and not with others"


class DecisionMetric(RecordingMetric):
    """Records each sample's true class, id and decisions, so that repeats across DDP ranks can be dropped."""

    def __init__(
        self,
        num_classes: int,
        ignore_index: int | None,
        row: tuple[int, ...],
        settings: str,
        more_columns: Mapping[str, Column],
        **kwargs: Any,
    ) -> None:
        columns = {"predicted": (torch.int64, row), "target": (torch.int64, ()), "ids": (torch.int64, ())}
        super().__init__({**columns, **more_columns}, settings, **kwargs)
        self.num_classes = num_classes
        self.ignore_index = ignore_index

    def _decide(self, preds: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self, preds: Tensor, target: Tensor, ids: Tensor | None = None) -> None:
        """Add a batch, without a host sync.

        The exception is a metric with thousands of classes and no `ids`. To bound its memory on a GPU, it waits for
        the device in at most one call for each million samples.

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
        self._add(preds, target, None if ids is None else self._copy_ids(ids, size))

    def _add(self, preds: Tensor, target: Tensor, ids: Tensor | None) -> None:
        """Record a checked batch. The caller may overwrite its tensors later, so none of them is kept."""
        target = target.clone() if target.dtype == torch.int64 else target.long()
        predicted = self._decide(preds, target)
        columns = {"target": target, "predicted": predicted.clone() if predicted is preds else predicted}
        if ids is not None:
            columns["ids"] = ids
        self._record(columns)

    def _copy_ids(self, ids: Any, size: int) -> Tensor:
        try:
            ids = torch.as_tensor(ids)
        except (TypeError, ValueError, RuntimeError):
            raise InputError("ids must be integers: for FGVCAircraft, use the target key image_id") from None
        if ids.shape != (size,) or (ids.is_floating_point() and size):
            raise InputError(f"ids must be integers of shape [{size}], not {ids.dtype} {list(ids.shape)}")
        return ids.to(self.device, torch.int64, non_blocking=self.device.type == "cuda", copy=True)

    def _out_of_range(self, name: str, value: Any) -> str:
        return f"the {name} {value} is out of range for {self.num_classes} classes"

    def _samples(self) -> tuple[Tensor, Tensor]:
        """The decisions and true classes of the samples that count."""
        predicted, target, ids = (self._column(name) for name in ("predicted", "target", "ids"))
        if ids.shape[0] not in (0, target.shape[0]):
            raise InputError(MIXED_IDS)

        def refuse(row: Tensor, problem: str) -> InputError:
            return InputError(f"sample {int(ids[row])}: {problem}" if ids.shape[0] else problem)

        keep = torch.ones_like(target, dtype=torch.bool) if self.ignore_index is None else target != self.ignore_index
        for name, values, lowest in (("target", target, 0), ("predicted class", predicted, UNCLASSIFIED)):
            out_of_range = (values < lowest) | (values >= self.num_classes)
            invalid = where_true(keep & (out_of_range if out_of_range.dim() == 1 else out_of_range.any(1)))
            if len(invalid):
                value = values[invalid[0]].tolist()
                raise refuse(invalid[0], self._out_of_range(name, value))
        if ids.shape[0]:
            sorted_ids, order = ids.sort(stable=True)
            is_first = run_starts(sorted_ids)
            conflicts = take(order, where_true(run_starts(take(target, order)) & ~is_first))
            if len(conflicts):
                raise refuse(conflicts[0], "it came twice with different targets, but ids must be unique in an epoch")
            keep &= torch.empty_like(is_first).scatter_(0, order, is_first)
        rows = where_true(keep)
        return take(predicted, rows), take(target, rows)
