"""Run a detector over a dataset and score it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, repeat
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.transforms.v2 import functional as v2
from tqdm import tqdm

from aircraft_torch.detection.coco_detection import CocoTargets
from aircraft_torch.detection.detector import Detector, DetectorCall, device_of, evaluating, moved
from aircraft_torch.detection.formats.class_lists import read_class_names
from aircraft_torch.detection.formats.file_dataset import FileDataset
from aircraft_torch.detection.instances import DetectionSet
from aircraft_torch.detection.metric.metric import PixelLevelMAP
from aircraft_torch.detection.plausibility import check_before_choosing_classes
from aircraft_torch.detection.recorders import Recorder, ShrinkRecorder
from aircraft_torch.detection.report.crops import ReadImage
from aircraft_torch.detection.report.report import DetectionReport
from aircraft_torch.detection.shrinking.images import parse_scales, read_shrunk
from aircraft_torch.detection.shrinking.pooling import check_largest_scale, pool_scales
from aircraft_torch.detection.subsets import find_classes, select_classes, set_aside
from aircraft_torch.errors import InputError
from aircraft_torch.utils.images import to_rgb


def evaluate_detector(
    model: Detector,
    dataset: Dataset[Any],
    *,
    scales: Iterable[float] | None = None,
    model_classes: Sequence[str] | Mapping[int, str] | None = None,
    classes: Iterable[str | int] | None = None,
    single_class: str | None = None,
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
        dataset: gives (image, target), like `SemanticMapDataset` and torchvision's `CocoDetection`, wrapped or not.
            PIL and uint8 images are scaled to 0…1.
        scales: the shrink test, such as `[1, 0.5, 0.25]`. The model sees each image at each of these scales, in the
            middle of a canvas of the original size. The report pools them all, and resamples by source image.
        model_classes: the name of each label that the model emits, if it numbers classes otherwise than the
            dataset. Classes are then matched by name, and those that the dataset lacks are not scored.
        classes: the classes to score, by name or label. For some of the images, pass a `Subset` as the dataset.
        single_class: count all objects as one class of this name. With `model_classes`, only the predictions of that
            name count, and otherwise all do.
        batch_size: images in one call.
        num_workers: processes that load images.
        device: by default the model's, or the CPU. A module is moved there for the run.
        progress: show a bar on standard error.
        metric_options: for `PixelLevelMAP`. `iou_type` and `box_format` follow the dataset's `iou_type`, if it has one.
    """
    scales = None if scales is None else parse_scales(scales)
    if single_class is not None and not isinstance(single_class, str):
        raise InputError(f"single_class must be the name of the class, such as 'airplane', not {single_class!r}")
    device = device_of(model) if device is None else torch.device(device)
    whole_dataset = dataset
    while isinstance(whole_dataset, Subset):
        whole_dataset = whole_dataset.dataset
    names = metric_options.pop("class_names", None) or getattr(whole_dataset, "class_names", None)
    names = None if names is None or single_class is not None else read_class_names(names)
    coco = CocoTargets.of(dataset)
    implied = _options_of(whole_dataset) if coco is None else {"class_frequencies": coco.class_frequencies}
    metric_options = implied | metric_options
    has_class_list = names is not None
    if single_class is not None:
        names = {0: single_class}
    elif names is None and coco is not None:  # the model may well know more classes than this set lists
        names = coco.class_names
    predict = DetectorCall(model, device, None if model_classes is None else read_class_names(model_classes), names)
    all_names = (names or {}) | predict.extra_names
    allowed_names = all_names if has_class_list else None
    metric = PixelLevelMAP(class_names=allowed_names, sync_on_compute=False, **metric_options).to(device)
    chosen = None if classes is None or names is None else find_classes(classes, names)

    # Where the images are not transformed, the ground truth comes straight from the files, as it does for `map`.
    files = dataset.ground_truth if isinstance(dataset, FileDataset) and dataset.is_untransformed else None
    samples = dataset if files is None else FileDataset(files)
    loader = DataLoader(samples, batch_size, num_workers=num_workers, collate_fn=list)
    recorder = Recorder(predict, metric, files) if scales is None else ShrinkRecorder(predict, metric, files, scales)
    with evaluating(model, device), torch.inference_mode():
        for batch in tqdm(loader, "Detecting", unit="batch", disable=not progress):
            images = [_as_float_tensor(image, device) for image, _ in batch]
            targets = [target for _, target in batch]
            if coco is not None:
                targets = [*map(coco.complete, count(recorder.images), targets, images, repeat(metric.box_format))]
            recorder.update(images, [moved(target, device) for target in targets])

    protocol = metric.protocol
    if isinstance(whole_dataset, FileDataset) and whole_dataset.ground_truth.source.inclusive:
        protocol = replace(protocol, corners_are_inclusive=False)  # the reader has added the last pixel already
    data = recorder.detection_set()
    if files is None and isinstance(dataset, FileDataset):
        data = replace(data, image_names=dataset.names, left_out=dataset.left_out)
    if single_class is not None:
        data = _as_one_class(data, predict.is_extra(data.pred.label))
    full_size = data
    # The boxes of a transformed image fit no file.
    pictures: ReadImage | None = None if files is None else files.read_image
    if scales is not None:
        data = pool_scales(full_size, scales)
        pictures = pictures and partial(read_shrunk, pictures, full_size.images, scales)
    reason = "of_classes_that_the_dataset_lacks" if classes is None else "of_other_classes"
    data = set_aside(data, predict.is_extra(data.pred.label), protocol, reason)
    needs_checks = not metric.trust
    if needs_checks and scales is not None:
        check_largest_scale(full_size, data, scales, protocol, names)
        needs_checks = False
    if classes is not None:
        labels = chosen or find_classes(classes, {label: str(label) for label in data.gt.label.unique().tolist()})
        if needs_checks:
            check_before_choosing_classes(data, names or {})
        data = select_classes(data, labels, protocol)
    return DetectionReport(data, protocol, all_names, pictures, trust=not needs_checks)


def _options_of(dataset: Dataset[Any]) -> dict[str, Any]:
    """The options of the metric that a dataset of files implies."""
    if not isinstance(dataset, FileDataset):
        return {}
    options: dict[str, Any] = {"class_frequencies": dataset.ground_truth.records.class_frequencies}
    iou_type = getattr(dataset, "iou_type", "bbox")
    return options | ({"box_format": "xyxyxyxy"} if iou_type == "rotated" else {"iou_type": iou_type})


def _as_one_class(data: DetectionSet, is_extra: Tensor) -> DetectionSet:
    """The set with 0 for every label but the extra predictions', and without what it says about single classes."""
    pred = replace(data.pred, label=data.pred.label.masked_fill(~is_extra, 0))
    gt = replace(data.gt, label=torch.zeros_like(data.gt.label))
    gaps = data.gaps._replace(neg_category_ids=None, not_exhaustive_category_ids=None)
    return replace(data, pred=pred, gt=gt, gaps=gaps, class_frequencies={}, class_fields={})


def _as_float_tensor(image: Any, device: torch.device | str) -> Tensor:
    if isinstance(image, Image.Image) and image.mode.startswith("I"):  # more than 8 bits
        image = to_rgb(image)
    tensor: Tensor = v2.to_dtype(v2.to_image(image).as_subclass(Tensor).to(device), scale=True)
    return tensor
