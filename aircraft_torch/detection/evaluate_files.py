"""Score detection files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from aircraft_torch.detection.analysis.slices import find_field, parse_fields
from aircraft_torch.detection.formats.align_classes import align_classes, check_unknown_classes
from aircraft_torch.detection.formats.assemble import SIZE_BY, detection_set, sized_objects, sized_predictions
from aircraft_torch.detection.formats.image_subset import read_image_list
from aircraft_torch.detection.formats.load import load_files
from aircraft_torch.detection.formats.projects.choice import TruthOptions
from aircraft_torch.detection.formats.shapes import check_iou_type, default_iou_type
from aircraft_torch.detection.formats.source import Source
from aircraft_torch.detection.formats.splits import check_same_images
from aircraft_torch.detection.input_size import InputSize, at_input_size, parse_input_size
from aircraft_torch.detection.instances import DetectionSet, SizeSource
from aircraft_torch.detection.levels import LevelsArgument
from aircraft_torch.detection.plausibility import check_before_choosing_classes
from aircraft_torch.detection.protocol import Protocol, create_protocol
from aircraft_torch.detection.report.crops import ReadImage
from aircraft_torch.detection.report.report import DetectionReport
from aircraft_torch.detection.subsets import find_classes, select_classes
from aircraft_torch.detection.validation import validate
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike


def evaluate_detection_files(
    truth: Source | PathLike | Any,
    predictions: Source | PathLike | Any,
    *,
    split: str | None = None,
    only: PathLike | Iterable[str | int | PathLike] | None = None,
    classes: Iterable[str | int] | None = None,
    iou_type: str | None = None,
    maps: PathLike | None = None,
    map_values: str | None = None,
    images: PathLike | None = None,
    sizes: PathLike | None = None,
    size_by: str = "auto",
    difficult: bool = True,
    fields: Sequence[str] = (),
    input_size: InputSize | None = None,
    trust: bool = False,
    protocol: str = "pixel",
    levels: LevelsArgument | None = None,
    iou_thresholds: float | Sequence[float] | None = None,
    max_detections: int | Sequence[int] | None = None,
) -> DetectionReport:
    """What `aircraft-torch map` does. docs/formats.md and docs/projects.md describe the files.

    Args:
        truth: the ground truth: a file, a folder of labels, a `data.yaml` or a dataset's root; or a COCO dataset
            as a dict or a pycocotools `COCO`; or a `Source` that also says how to read one of those.
        predictions: a file, a folder of files or of an Ultralytics run, a list of COCO results, what pycocotools'
            `loadRes` returns, or a `Source`.
        split: the split to score, such as `"val"`. By default it is the one that the predictions belong to.
        only: the images to score: their names or ids, a file with one on each line, or a folder of them.
            Predictions for other images are left out.
        classes: the classes to score, by their names or the ground truth's numbers.
        iou_type: what is compared: `"bbox"` for upright boxes, `"rotated"` for rotated ones, or `"segm"` for masks.
            By default it is `"rotated"` if the formats of both sides are, and otherwise `"bbox"`.
        maps: a folder with a map for each image that has objects.
        map_values: an object's value in its map: its `"position"` from 1, its `"id"`, or its `"class"`.
            Where there is a class 0, say `"class+1"`, or `"class+0"` if 0 is not the background.
        images: a folder of images, for their sizes and for the crops of a report. If it holds just the split
            that was predicted, the ground truth of other images is left out.
        sizes: a table of image, width and height. If it lists every predicted image, the others are left out.
        size_by: `"auto"` counts pixels from maps, else segmentations, else `area`, else boxes; COCO's
            protocols try `area` first. `"area"` leaves segmentations aside, and `"box"` uses nothing but boxes.
        difficult: whether objects that are marked difficult are ignored.
        fields: fields to slice the report by, which are then read and checked at once. Otherwise `report.by` reads
            the ground truth again.
        input_size: state all sizes as they are once each image is scaled to this longer side, or to fit this width
            and height.
        trust: score the files even if the result looks as though they were misread.
        protocol: this and the rest are as in `PixelLevelMAP`.
    """
    rules = create_protocol(protocol, levels, iou_thresholds, max_detections)
    listed = None if only is None else read_image_list(only)
    options = TruthOptions(_as_source(truth), images, sizes, maps, map_values, difficult, split, listed)
    sources = [_as_source(predictions)]
    return evaluate_sources(options, sources, rules, size_by, trust, iou_type, classes, fields, input_size)[0]


def _as_source(data: Any) -> Source:
    source = data if isinstance(data, Source) else Source(data)
    is_coco_object = hasattr(source.path, "dataset")
    return replace(source, images_by="id") if is_coco_object and source.images_by is None else source


def evaluate_sources(
    options: TruthOptions,
    sources: Sequence[Source],
    protocol: Protocol,
    size_by: str,
    trust: bool,
    iou_type: str | None = None,
    classes: Iterable[str | int] | None = None,
    fields: Sequence[str] = (),
    input_size: InputSize | None = None,
) -> list[DetectionReport]:
    """Score the predictions of several models on the same images."""
    if size_by not in SIZE_BY or (options.maps is not None and size_by != "auto"):
        raise InputError(f"size_by must be one of {', '.join(SIZE_BY)}, and auto if there are maps, not {size_by!r}")
    if iou_type is not None:
        check_iou_type(iou_type)
    input_size = None if input_size is None else parse_input_size(input_size)
    if any(source.inclusive for source in (options.source, *sources)):
        protocol = replace(protocol, corners_are_inclusive=False)  # the readers add 1 where the user has asked for it
    sets, pictures = _read_sets(options, sources, protocol, size_by, trust, iou_type, classes, fields, input_size)
    return [DetectionReport(data, protocol, names, pictures, trust, input_size=input_size) for data, names in sets]


def _read_sets(
    options: TruthOptions,
    sources: Sequence[Source],
    protocol: Protocol,
    size_by: str,
    trust: bool,
    iou_type: str | None,
    classes: Iterable[str | int] | None,
    fields: Sequence[str],
    input_size: tuple[int, int] | None,
) -> tuple[list[tuple[DetectionSet, Mapping[int, str]]], ReadImage | None]:
    """Each model's set with its class names, and the images. The rows as they were read are freed before matching."""
    needs_masks = iou_type == "segm" or (size_by == "auto" and SizeSource.MASK in protocol.size_rule.pred)
    gt, models = load_files(options, sources, trust, needs_masks)
    labels = None if classes is None else find_classes(classes, gt.listed_classes)
    iou_type = iou_type or default_iou_type(gt.records, [model.records for model in models])
    aligned_models = [align_classes(model, gt, trust) for model in models]
    objects = sized_objects(gt, protocol, size_by, iou_type)
    pictures = gt.read_image if any(image.path for image in gt.images) else None
    sets: list[tuple[DetectionSet, Mapping[int, str]]] = []
    for model, aligned in zip(models, aligned_models, strict=True):
        data = detection_set(sized_predictions(aligned.records, gt, protocol, size_by, iou_type), objects, gt)
        remarks = [*gt.remarks, *model.remarks, *aligned.remarks]
        data = replace(data, left_out={**data.left_out, **model.left_out}, remarks=remarks)
        validate(data, protocol)
        for field in parse_fields(fields):
            find_field(field, data.image_fields, data.object_fields, data.class_fields)
        if input_size is not None:
            data = at_input_size(data, input_size)
        if not trust:
            check_unknown_classes(aligned, gt, labels)
        if not trust and options.only is None and options.split is None:
            check_same_images(gt, model, data)
        if labels is not None:
            if not trust:
                check_before_choosing_classes(data, aligned.class_names)
            data = select_classes(data, labels, protocol)
        elif aligned.unknown and gt.has_class_list:
            known = aligned.class_names.keys() - aligned.unknown.keys()
            data = select_classes(data, known, protocol, "of_classes_that_the_dataset_lacks")
        sets.append((data, aligned.class_names))
    return sets, pictures
