"""An accuracy metric's state as counts, so that its memory does not grow with the samples."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aircraft_torch.classification.confusion import Confusion, cell_index, sum_by_cell
from aircraft_torch.classification.decisions import UNCLASSIFIED
from aircraft_torch.classification.recording import MIXED_IDS, DecisionMetric
from aircraft_torch.errors import InputError
from aircraft_torch.utils.metric import Column, State
from aircraft_torch.utils.tensors import chunk_rows, large_empty, numpy_can_read, take, where_true

MAX_TABLE_CLASSES = 2048  # a table of 34 MB
_CHUNK_SAMPLES = 1 << 15  # this many stay in a CPU's cache from one step to the next
_MIN_COUNTED_SAMPLES = 8192  # fewer would not pay for the fixed cost of counting
_MIN_SAMPLES_PER_SYNC = 1 << 20  # on a GPU, this many wait (in 17 MB) before they are counted in pairs

_COUNT_COLUMNS: dict[str, Column] = {
    "table": (torch.int64, ()),  # flattened confusion matrices, one after the other
    "pairs": (torch.int64, (2,)),  # in their place if the classes are many: a cell of that matrix, and its count
    "ranges": (torch.int64, (2, 2)),  # the lowest and the highest target and predicted class, which `compute` checks
}


def _before_counts(state: State) -> State:
    """Format 1 held only samples. Format 2 reads those as they are, and has no counts for them."""
    return state


class CountingMetric(DecisionMetric):
    """Counts the samples that have no ids. Those of small batches are recorded until there are enough of them.

    Counts are columns like any other, whose parts add up. So merging, `forward` and DDP need only join them, and no
    recorded tensor is changed in place.

    If a sample has a `row` of several decisions, each decision has its own confusion matrix. They are stacked, so
    that decision `k` of a sample of class `c` is counted in row `k * num_classes + c`.
    """

    _state_migrations = (_before_counts,)

    def __init__(
        self, num_classes: int, ignore_index: int | None, row: tuple[int, ...], settings: str, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, ignore_index, row, settings, _COUNT_COLUMNS, **kwargs)
        self._num_cells = math.prod(row) * num_classes * (num_classes + 1)
        self._has_table = self._num_cells <= MAX_TABLE_CLASSES * (MAX_TABLE_CLASSES + 1)
        self._waiting_samples = 0

    def _add(self, preds: Tensor, target: Tensor, ids: Tensor | None) -> None:
        size = target.shape[0]
        if ids is None and size >= _MIN_COUNTED_SAMPLES and self._is_worth_counting(size):
            target = target.long()
            self._count(self._decide(preds, target), target)
            return
        super()._add(preds, target, ids)
        self.__dict__["_waiting_samples"] += size
        if self._waiting_samples >= _MIN_COUNTED_SAMPLES:
            self._count_waiting_samples()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch and return the value of that batch alone."""
        value = super().forward(*args, **kwargs)
        self._count_waiting_samples()
        return value

    def reset(self) -> None:
        """Forget all data."""
        super().reset()
        self._waiting_samples = 0

    def _is_worth_counting(self, samples: int) -> bool:
        """Whether this many samples pay for a copy of the counts. Inside `forward`, the counts are out of reach."""
        if samples < _MIN_COUNTED_SAMPLES or self._one_batch:
            return False
        if self._has_table:
            return samples >= self._num_cells // 16
        is_on_gpu = not self.compute_on_cpu and self.device.type != "cpu"
        if is_on_gpu and samples < _MIN_SAMPLES_PER_SYNC:  # finding distinct pairs takes a GPU a host sync
            return False
        return samples >= sum(map(len, self.__dict__["pairs"]))

    def _count_waiting_samples(self) -> None:
        if not self.__dict__["ids"] and self._is_worth_counting(self._waiting_samples):
            device = "cpu" if self.compute_on_cpu else self.device
            self._count(self._column("predicted").to(device), self._column("target").to(device))
            self.__dict__.update(predicted=[], target=[], _waiting_samples=0)

    @torch.compiler.disable  # the sizes differ from call to call
    def _count(self, predicted: Tensor, target: Tensor) -> None:
        """Add samples to the counts. An invalid class shows in `ranges`, so that `compute` can report it."""
        if not target.shape[0]:
            return
        if self.compute_on_cpu:
            predicted = predicted.cpu()
            target = target.cpu()
        if self._has_table:
            self._count_in_table(predicted, target)
        else:
            self._count_in_pairs(predicted, target)

    def _count_in_table(self, predicted: Tensor, target: Tensor) -> None:
        table = self._summed_table().to(target.device)
        counted = 0
        if self.ignore_index is None and predicted.dim() == 1 and numpy_can_read(target):
            counted = _count_with_numpy(table, predicted, target, self.num_classes)
        rows = chunk_rows(target)
        for start in range(counted, target.shape[0], rows):
            table.index_add_(0, *self._cells(predicted[start : start + rows], target[start : start + rows]))
        self.__dict__["table"] = [table]

    def _count_in_pairs(self, predicted: Tensor, target: Tensor) -> None:
        cells, weights = self._cells(predicted, target)
        pairs = self._column("pairs").to(cells.device)
        merged = sum_by_cell(torch.cat([pairs[:, 0], cells]), torch.cat([pairs[:, 1], weights]))
        self.__dict__["pairs"] = [torch.stack(merged, dim=1)]

    def _cells(self, predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each decision's cell, and its weight, which is 0 if it is ignored. This also widens `ranges` to them."""
        if self.ignore_index is None:
            weights = target.new_ones(1).expand_as(target)
        else:
            weights = (target != self.ignore_index).long()
            target = target * weights
            predicted = predicted * weights
        new_ranges = torch.stack([*target.aminmax(), *predicted.aminmax()]).view(1, 2, 2)
        ranges = torch.cat([*(part.to(target.device) for part in self.__dict__["ranges"]), new_ranges])
        self.__dict__["ranges"] = [torch.stack([ranges.amin((0, 2)), ranges.amax((0, 2))], dim=1)[None]]
        if predicted.dim() == 2:
            first_rows = torch.arange(predicted.shape[1], device=target.device) * self.num_classes
            target = (target[:, None] + first_rows).flatten()
            weights = weights[:, None].expand_as(predicted).flatten()
            predicted = predicted.flatten()
        return cell_index(target, predicted, self.num_classes).clamp_(0, self._num_cells - 1), weights

    def _summed_table(self) -> Tensor:
        """A new flat table with the sum of those in the state."""
        tables = self._column("table").view(-1, self._num_cells)
        if tables.shape[0] == 1:
            return large_empty([self._num_cells], torch.int64, tables.device).copy_(tables[0])
        return tables.sum(0)

    def _counted(self, only_totals: bool = False) -> Confusion | None:
        """The samples that were counted, or None if there are none. The recorded ones are in `_samples`.

        With `only_totals`, it need not say what the mistakes were, which saves listing the cells of a large table.
        """
        if not self._column("table" if self._has_table else "pairs").shape[0] and not self._column("ranges").shape[0]:
            return None
        self._check_counted()
        if self._has_table and only_totals:
            tables = self._column("table").view(-1, self.num_classes, self.num_classes + 1)
            correct = tables[:, :, 1:].diagonal(dim1=1, dim2=2).sum(0)
            return Confusion.of_totals(correct, tables.sum(2).sum(0))
        if self._has_table:
            table = self._summed_table()
            cells = where_true(table)
            images = take(table, cells)
        else:
            cells, images = self._column("pairs").unbind(1)
        return Confusion.of_cells(cells, images, self.num_classes)

    def _check_counted(self) -> None:
        if self._column("ids").shape[0]:
            raise InputError(MIXED_IDS)
        targets, predictions = self._column("ranges").transpose(0, 1).flatten(1).tolist()
        for name, values, lowest in (("target", targets, 0), ("predicted class", predictions, UNCLASSIFIED)):
            for value in values:
                if not lowest <= value < self.num_classes:
                    raise InputError(self._out_of_range(name, value))


def _count_with_numpy(table: Tensor, predicted: Tensor, target: Tensor, num_classes: int) -> int:
    """Add samples to a table on the CPU, with fewer passes than torch needs. Returns how many were added.

    It stops before the first chunk that holds an invalid class or an unclassified sample.
    """
    classified = table.numpy()[1:]  # the first column is for the unclassified
    all_predictions = predicted.numpy()
    all_targets = target.numpy()
    for start in range(0, len(all_targets), _CHUNK_SAMPLES):
        targets = all_targets[start : start + _CHUNK_SAMPLES]
        predictions = all_predictions[start : start + _CHUNK_SAMPLES]
        # Read as unsigned, a negative number is larger than any class, so one maximum checks both ends.
        if max(targets.view(np.uint64).max(), predictions.view(np.uint64).max()) >= num_classes:
            return start
        cells = targets * (num_classes + 1)
        cells += predictions
        np.add.at(classified, cells, 1)
    return len(all_targets)
