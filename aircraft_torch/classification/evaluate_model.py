"""Score any classifier, or its matrix of scores, on FGVC-Aircraft."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset
from tqdm import tqdm

from aircraft_torch.classification.model_inputs import ModelInputs, collate_inputs
from aircraft_torch.classification.pixel_curve import PixelCurve
from aircraft_torch.classification.report import ClassificationReport
from aircraft_torch.classification.score_matrix import DatasetImages, as_scores, evaluate_scores, find_scored_level
from aircraft_torch.datasets.reduction import parse_pixels
from aircraft_torch.detection.detector import device_of, evaluating, moved
from aircraft_torch.errors import InputError


def evaluate_classifier(
    model: Callable[[Any], Any] | Tensor | np.ndarray,
    dataset: Dataset[Any],
    *,
    pixels: Iterable[int] | int | None = None,
    batch_size: int = 32,
    num_workers: int = 0,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> ClassificationReport:
    """Run a classifier over a dataset, in this process alone, and give the official score with its report.

    For a network that `aircraft-torch train` made, give the dataset the run's `size` and `transform=numpy.array`. The
    model then gets the batch loader's `[B, H, W, 3]` uint8 batches, which `Preprocessing.centre` takes.

    Args:
        model: takes a batch of the dataset's images, and returns `[B, C]` scores or a dict or object with such
            `logits`. The columns are `dataset.classes`, or the classes of a finer hierarchy level. A module runs in
            eval mode and is put back as it was. In place of a model, this may be the `[N, C]` scores that it gave.
        dataset: an `FGVCAircraft` or a `Subset` of one. The model gets its images as its transform leaves them, but
            PIL images become float `[3, H, W]` tensors from 0 to 1.
        pixels: box areas, such as `[256, 1024, 4096]`. The model also sees each image reduced until its aircraft's
            box covers that many pixels, before the dataset's `size` and transform. `report.by_pixels` has the result.
        batch_size: images in one call.
        num_workers: processes that load images.
        device: by default the model's, or the CPU. A module is moved there for the run.
        progress: show a bar on standard error.
    """
    areas = [] if pixels is None else parse_pixels(pixels)
    if isinstance(model, Tensor | np.ndarray) and not areas:
        return evaluate_scores(model, dataset)
    if not callable(model):
        raise InputError(f"the model must be callable, or without pixels its [N, C] scores, not {type(model).__name__}")
    if not isinstance(batch_size, int) or batch_size < 1:
        raise InputError(f"batch_size must be a positive integer, not {batch_size!r}")
    return run_classifier(model, dataset, areas, None, batch_size, num_workers, device, progress)


def run_classifier(
    model: Callable[[Any], Any],
    dataset: Dataset[Any],
    areas: Sequence[int],
    full_size_scores: Tensor | None = None,
    batch_size: int = 32,
    num_workers: int = 0,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> ClassificationReport:
    """`evaluate_classifier` for checked arguments.

    If the `[N, C]` `full_size_scores` are known already, the model is called only for the `areas`, which cannot then
    be empty.
    """
    images = DatasetImages.of(dataset)
    annotations = images.aircraft.annotations
    level = images.aircraft.annotation_level
    device = device_of(model) if device is None else torch.device(device)
    dtype = _weights_dtype(model)
    inputs = ModelInputs(Subset(dataset, images.positions), areas)
    # With a generator of its own, the loader leaves the random numbers of a training run around it as they are.
    generator = torch.Generator()
    loader = DataLoader(inputs, batch_size, num_workers=num_workers, collate_fn=collate_inputs, generator=generator)

    batches: list[Tensor] = []
    already_smaller = torch.zeros(len(areas), dtype=torch.int64, device="cpu")
    scored_level = level
    with evaluating(model, device), torch.no_grad():
        for versions, is_smaller in tqdm(loader, "Classifying", unit="batch", disable=not progress):
            shown = versions if full_size_scores is None else versions[:-1]
            scores = torch.stack([_call(model, _placed(batch, device, dtype), len(is_smaller)) for batch in shown])
            if not batches:  # a model with other classes fails now, and not after the whole dataset
                scored_level = find_scored_level(annotations, level, scores.shape[-1])
            batches.append(scores)
            already_smaller += is_smaller.sum(0)
    scores = torch.cat(batches, dim=1).cpu()
    if full_size_scores is not None:
        scores = torch.cat([scores, full_size_scores[None].to(scores)])

    split = images.aircraft.split
    crop_to_box = images.aircraft.framing.crop_to_box
    report = ClassificationReport(
        annotations, split, level, scores[-1].clone(), scored_level, images=images.names, crop_to_box=crop_to_box
    )
    if areas:
        target = report.at(scored_level).target
        report.by_pixels = PixelCurve(areas, already_smaller.tolist(), scores, target, report.hierarchy, scored_level)
    return report


def _weights_dtype(model: Callable[[Any], Any]) -> torch.dtype | None:
    """The floating-point type of a module's parameters, if they all have the same."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    dtypes = {parameter.dtype for parameter in parameters if parameter.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else None


def _placed(batch: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """A batch on the device. Floating-point images also take `dtype`, as a model in half precision needs."""
    if not isinstance(batch, Tensor):
        return moved(batch, device)
    return batch.to(device, dtype if batch.is_floating_point() else None)


def _call(model: Callable[[Any], Any], batch: Any, size: int) -> Tensor:
    """`[size, C]` scores."""
    output = model(batch)
    logits = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    return as_scores(logits, size, "the model's output")
