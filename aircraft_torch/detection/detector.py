"""Call a user's detector: on the right device, in eval mode, and with its labels turned into the dataset's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aircraft_torch.detection.metric.conversion import as_tensor
from aircraft_torch.errors import InputError
from aircraft_torch.utils.names import Lookup, loose_name

Detector = Callable[[list[Tensor]], Sequence[Mapping[str, Tensor]]]

# The labels of the classes that the dataset lacks start here, so that not even a target's wrong label is one of them.
_FIRST_EXTRA_LABEL = 1 << 48


class DetectorCall:
    """Gives a model's predictions on a device. With `model_names`, its classes are matched to the dataset's by name.

    Attributes:
        extra_names: label -> name, for the model's classes that the dataset lacks.
    """

    def __init__(
        self,
        model: Detector,
        device: torch.device,
        model_names: dict[int, str] | None,
        dataset_names: dict[int, str] | None,
    ) -> None:
        self._model = model
        self._device = device
        self._table: Tensor | None = None
        self.extra_names: dict[int, str] = {}
        if model_names is not None:
            table, self.extra_names = _relabelling(model_names, dataset_names)
            self._table = table.to(device)

    def __call__(self, images: list[Tensor]) -> list[dict[str, Any]]:
        """A dict for each image."""
        outputs = self._model(images)
        if not isinstance(outputs, Sequence) or not all(isinstance(output, Mapping) for output in outputs):
            raise InputError(f"the model must return a list with a dict for each image, not {type(outputs).__name__}")
        preds = [moved(output, self._device) for output in outputs]
        if self._table is None:
            return preds
        return [_relabelled(pred, self._table) for pred in preds]

    def is_extra(self, labels: Tensor) -> Tensor:
        """Which of the predicted labels are of classes that the dataset lacks."""
        return labels >= min(self.extra_names) if self.extra_names else torch.zeros_like(labels, dtype=torch.bool)


def device_of(model: Detector) -> torch.device:
    """The device of a module's first tensor, or else the default one."""
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else iter(())
    return next(tensors, torch.empty(0)).device


@contextmanager
def evaluating(model: Detector, device: torch.device) -> Iterator[None]:
    """Put a module in eval mode on a device, and afterwards back as it was."""
    if not isinstance(model, nn.Module):
        yield
        return
    modes = [(module, module.training) for module in model.modules()]
    home = device_of(model)
    moves = home != torch.empty(0, device=device).device  # a model that is split over devices must stay so
    try:
        model.eval()
        if moves:
            model.to(device)
        yield
    finally:
        if moves:
            model.to(home)
        for module, training in modes:
            module.training = training


def moved(record: Any, device: torch.device | str) -> Any:
    """A dict with its tensors and arrays on a device."""
    if not isinstance(record, Mapping):
        return record
    tensors = {key: value.to(device) for key, value in record.items() if isinstance(value, Tensor)}
    arrays = {
        key: as_tensor(value, torch.device(device)) for key, value in record.items() if isinstance(value, np.ndarray)
    }
    return {**record, **tensors, **{key: value for key, value in arrays.items() if value is not None}}


def _relabelling(model_names: dict[int, str], dataset_names: dict[int, str] | None) -> tuple[Tensor, dict[int, str]]:
    """For each of the model's labels, the dataset's or else an extra one. Also returns the extra labels' names."""
    if dataset_names is None:
        raise InputError("model_classes needs the dataset's class names: pass class_names")
    labels = list(dataset_names)
    lookup = Lookup(dataset_names.values())
    first_extra = max(_FIRST_EXTRA_LABEL, max(labels, default=0) + 1)
    extra_names = {first_extra: "unknown class"}  # for the labels that `model_names` skips
    extra_labels: dict[str, int] = {}
    table = torch.full((max(model_names, default=0) + 1,), first_extra)
    for label, name in model_names.items():
        if (position := lookup.find(name)) is not None:
            table[label] = labels[position]
        else:
            extra_label = extra_labels.setdefault(loose_name(name), first_extra + len(extra_names))
            extra_names.setdefault(extra_label, name)
            table[label] = extra_label
    if (table >= first_extra).all():
        raise InputError(
            f"the model has none of the dataset's classes, such as {', '.join(list(dataset_names.values())[:3])}"
        )
    return table, extra_names


def _relabelled(pred: dict[str, Any], table: Tensor) -> dict[str, Any]:
    if ((pred["labels"] < 0) | (pred["labels"] >= len(table))).any():
        raise InputError(f"the model emitted a label outside model_classes, which end at {len(table) - 1}")
    return {**pred, "labels": table[pred["labels"].long()]}
