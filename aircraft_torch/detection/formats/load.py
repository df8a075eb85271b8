"""Read both sides of an evaluation, and choose the images to score."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from aircraft_torch.detection.formats.align import Predictions, align_images
from aircraft_torch.detection.formats.align_classes import align_classes
from aircraft_torch.detection.formats.ground_truth import GroundTruth
from aircraft_torch.detection.formats.image_subset import find_listed
from aircraft_torch.detection.formats.projects.choice import TruthOptions, choose_split, splits_in_order
from aircraft_torch.detection.formats.projects.layouts import find_project
from aircraft_torch.detection.formats.projects.project import Project, find_split
from aircraft_torch.detection.formats.projects.runs import find_predictions
from aircraft_torch.detection.formats.read import read_records
from aircraft_torch.detection.formats.records import Records
from aircraft_torch.detection.formats.source import Source
from aircraft_torch.detection.formats.splits import choose_images, keep_images, named_splits
from aircraft_torch.errors import InputError
from aircraft_torch.utils.folders import listing_folders_once


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Reading makes millions of objects and no cycles. Searching them for cycles would take up to half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
@listing_folders_once()
def load_files(
    options: TruthOptions, sources: Sequence[Source], trust: bool, needs_masks: bool
) -> tuple[GroundTruth, list[Predictions]]:
    """The ground truth of the images to score, and each model's predictions for them, still with its own classes."""
    missing: list[InputError] = []
    gt = None
    project = None
    with _noting_missing_options(missing):
        gt, project = _read_truth(options)
    sides = []
    remarks = []
    for source in sources:
        with _noting_missing_options(missing):
            found, remark = find_predictions(source)
            sides.append((_read_predictions(found, gt, needs_masks), found))
            remarks.append(remark)
    if gt is not None:
        with _noting_missing_options(missing):
            gt.require_sizes([records for records, _ in sides])
    if gt is None or missing:
        raise _all_at_once(missing, gt, sides, trust)

    if project is not None and options.split is None:
        gt = choose_split(options, project, gt, sides)
    models = _on_chosen_images(options, gt, sides, project is not None, trust)
    if gt.records.conventions.file_per_image and (unlabelled := gt.unlabelled_images):
        gt.remarks.append(
            f"Images that have no label file, and so no objects: {len(unlabelled):,} of {len(gt.images):,}, "
            f"such as {unlabelled[0]}."
        )
    return gt, [replace(model, remarks=remark) for model, remark in zip(models, remarks, strict=True)]


def _read_truth(options: TruthOptions) -> tuple[GroundTruth, Project | None]:
    """Of a project, this reads the split that was asked for, or else the likeliest one."""
    if options.source.is_in_memory:
        return options.read(), None
    try:
        project = find_project(Path(options.source.path))
        if project is not None and options.split is not None:
            name = find_split(options.split, project.splits, project.path)
            gt = options.read_split(project, name)
            gt.remarks.insert(0, f"The split is {name!r}.")
            return gt, project
        if project is not None:
            return options.read_split(project, splits_in_order(project)[0]), project
    except InputError:
        if (whole := options.read_whole_folder()) is None:
            raise
        return whole, None
    return options.read(), None


def _read_predictions(source: Source, gt: GroundTruth | None, needs_masks: bool) -> Records:
    records = read_records(source, "prediction", () if gt is None else gt.class_names.values(), needs_masks=needs_masks)
    if "score" not in records.columns:
        raise InputError(f"{records.path} holds no scores: are the ground truth and the predictions swapped?")
    return records


def _on_chosen_images(
    options: TruthOptions, gt: GroundTruth, sides: list[tuple[Records, Source]], is_project: bool, trust: bool
) -> list[Predictions]:
    in_split = None
    if options.split is not None and not is_project:
        splits = {split.name: split.holds for split in named_splits(gt)}
        in_split = splits[find_split(options.split, splits, gt.records.path)]
    if options.only is not None:
        subset = find_listed(options.only, gt.images, sides[0][1].images_by, in_split)
        models = [align_images(records, source, gt, subset) for records, source in sides]
        return keep_images(gt, models, subset, is_subset=True)
    models = [align_images(records, source, gt, in_split, drops_unknown=False) for records, source in sides]
    if in_split is None:
        return choose_images(gt, models, trust)
    if any(model.covered.any() and not model.covered[in_split].any() for model in models):
        raise InputError(f"no predicted image is in the split {options.split!r}: pass another --split")
    return keep_images(gt, models, in_split)


@contextmanager
def _noting_missing_options(missing: list[InputError]) -> Iterator[None]:
    """Keep an error that asks for an option, so that the others can be found before any is raised."""
    try:
        yield
    except InputError as error:
        if " --" not in str(error):
            raise
        if str(error) not in map(str, missing):
            missing.append(error)


def _all_at_once(
    missing: list[InputError], gt: GroundTruth | None, sides: list[tuple[Records, Source]], trust: bool
) -> InputError:
    """One error for all missing options, with those about classes that can be known without comparing boxes."""
    for records, source in sides:
        if gt is None:
            break
        model = Predictions(records, source, np.zeros(0, bool), "name")
        with suppress(InputError):
            model = replace(model, images_by=align_images(records, source, gt).images_by)
        with suppress(InputError), _noting_missing_options(missing):
            align_classes(model, gt, trust, use_boxes=False)
    if len(missing) == 1:
        return missing[0]
    causes = " ".join(f"({number}) {error}." for number, error in enumerate(missing, 1))
    return InputError(f"{len(missing)} things are needed to read the files. {causes}")
