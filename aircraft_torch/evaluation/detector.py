"""Run a detector over a dataset and score it."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as v2
from tqdm import tqdm

from aircraft_torch.datasets.semantic_maps import SemanticMapDataset
from aircraft_torch.errors import InputError
from aircraft_torch.evaluation.plausibility import misnumbering
from aircraft_torch.formats.class_lists import read_class_names
from aircraft_torch.formats.names import Lookup
from aircraft_torch.metrics.detection import PixelLevelMAP
from aircraft_torch.reports.detection import DetectionReport

Detector = Callable[[list[Tensor]], Sequence[Mapping[str, Tensor]]]


def evaluate_detector(
    model: Detector,
    dataset: Dataset[Any],
    *,
    model_classes: Sequence[str] | Mapping[int, str] | None = None,
    batch_size: int = 4,
    num_workers: int = 0,
    device: torch.device | str | None = None,
    progress: bool = True,
    **metric_options: Any,
) -> DetectionReport:
    """Score a model by `PixelLevelMAP`, in this process alone.

    Args:
        model: takes a list of float `[3, H, W]` images and returns a dict for each, with xyxy `boxes` in that
            image's pixels, `scores`, `labels` and perhaps `masks`, as torchvision's detectors do. A module
            runs in eval mode and is put back as it was.
        dataset: gives (image, target), like `SemanticMapDataset`. PIL and uint8 images are scaled to 0…1.
        model_classes: the name of each label that the model emits, if it numbers classes otherwise than the
            dataset. Classes are then matched by name, and those that the dataset lacks are dropped.
        batch_size: images in one call.
        num_workers: processes that load images.
        device: by default the model's, or the CPU.
        progress: show a bar on standard error.
        metric_options: for `PixelLevelMAP`.
    """
    if device is None:
        tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else iter(())
        device = next(tensors, torch.empty(0)).device
    names = metric_options.pop("class_names", None) or getattr(dataset, "class_names", None)
    names = None if names is None else read_class_names(names)
    relabel = None if model_classes is None else _relabelling(read_class_names(model_classes), names).to(device)
    metric = PixelLevelMAP(class_names=names, sync_on_compute=False, **metric_options).to(device)

    loader = DataLoader(dataset, batch_size, num_workers=num_workers, collate_fn=list)
    with torch.inference_mode(), _evaluating(model):
        for samples in tqdm(loader, "Detecting", unit="batch", disable=not progress):
            outputs = model(
                [v2.to_dtype(v2.to_image(image).to(device), scale=True).as_subclass(Tensor) for image, _ in samples]
            )
            if not isinstance(outputs, Sequence) or not all(isinstance(output, Mapping) for output in outputs):
                raise InputError(
                    f"the model must return a list with a dict for each image, not {type(outputs).__name__}"
                )
            preds = [_moved(output, device) for output in outputs]
            if relabel is not None:
                preds = [_relabelled(pred, relabel) for pred in preds]
            metric.update(preds, [_moved(target, device) for _, target in samples])

    report = metric.report()
    if doubt := misnumbering(report):  # a warning, since the run may have been long
        warnings.warn(f"{doubt}: pass model_classes", stacklevel=2)
    if isinstance(dataset, SemanticMapDataset):
        report.image_names = dataset.names
        report.pictures = (
            dataset.picture if dataset.transforms is None else None
        )  # boxes of a transformed image fit no file
    return report


@contextmanager
def _evaluating(model: Detector) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, nn.Module) else []
    if isinstance(model, nn.Module):
        model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _moved(record: Mapping[str, Any], device: torch.device | str) -> dict[str, Any]:
    return {key: value.to(device) if isinstance(value, Tensor) else value for key, value in record.items()}


def _relabelling(model_names: dict[int, str], dataset_names: dict[int, str] | None) -> Tensor:
    """For each of the model's labels, the dataset's, or -1."""
    if dataset_names is None:
        raise InputError("model_classes needs the dataset's class names: pass class_names")
    labels, lookup = list(dataset_names), Lookup(dataset_names.values())
    table = torch.full((max(model_names, default=0) + 1,), -1)
    for label, name in model_names.items():
        if (position := lookup.find(name)) is not None:
            table[label] = labels[position]
    if (table < 0).all():
        raise InputError(
            f"the model has none of the dataset's classes, such as {', '.join(list(dataset_names.values())[:3])}"
        )
    return table


def _relabelled(pred: dict[str, Any], table: Tensor) -> dict[str, Any]:
    if ((pred["labels"] < 0) | (pred["labels"] >= len(table))).any():
        raise InputError(f"the model emitted a label outside model_classes, which end at {len(table) - 1}")
    pred = {**pred, "labels": table[pred["labels"]]}
    return {
        key: pred[key][pred["labels"] >= 0] for key in ("boxes", "scores", "labels", "masks", "area") if key in pred
    }
