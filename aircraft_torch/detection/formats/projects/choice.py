"""Read the split of a project that the predictions are for."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from aircraft_torch.detection.formats.align import Predictions, align_images
from aircraft_torch.detection.formats.evidence import box_agreement, chance_agreement
from aircraft_torch.detection.formats.ground_truth import GroundTruth
from aircraft_torch.detection.formats.image_subset import find_listed
from aircraft_torch.detection.formats.projects.project import Project, Split, split_kind
from aircraft_torch.detection.formats.records import Records
from aircraft_torch.detection.formats.source import Source
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import PathLike
from aircraft_torch.utils.names import ImageLookup

_KINDS = ("val", "test", "train")  # in the order in which they are tried

Models = Sequence[tuple[Records, Source]]


@dataclass(frozen=True)
class TruthOptions:
    """The ground truth and the images to score. The fields are those of `evaluate_detection_files`."""

    source: Source
    images: PathLike | None = None
    sizes: PathLike | None = None
    maps: PathLike | None = None
    map_values: str | None = None
    difficult: bool = True
    split: str | None = None
    only: list[str | int] | None = None

    def read(self, source: Source | None = None, split: Split | None = None) -> GroundTruth:
        """The source as a plain file or folder, or else one split of it."""
        source = source or self.source
        return GroundTruth(source, self.images, self.sizes, self.maps, self.map_values, self.difficult, split)

    def read_split(self, project: Project, name: str, split: Split | None = None) -> GroundTruth:
        """One split of a project. What the options state wins over what the project says."""
        split = split or project.splits[name]()
        if split.fault is not None:
            raise InputError(split.fault)
        source = replace(self.source, path=split.labels)
        if source.format is None and source.columns is None:
            source = replace(source, format=split.format, columns=split.columns)
        found = [f"the labels from {_short(split.labels)}"]
        if source.names is None and project.class_names is not None and split.image_files is not None:
            source = replace(source, names=project.class_names)
            found.append(f"the class names from {project.class_names}")
        gt = self.read(source, split)
        gt.remarks.append(f"Read {' and '.join(found)}.")
        if stray := split.stray_labels:
            gt.remarks.append(
                f"Label files that have no image, and are not read: {len(stray):,}, such as {_short(Path(stray[0]))}."
            )
        return gt

    def read_whole_folder(self) -> GroundTruth | None:
        """All labels in a project's folder as one set, if that is possible and no split was asked for."""
        if self.split is None and Path(self.source.path).is_dir():
            with suppress(InputError):
                gt = self.read()
                return None if gt.lacks_sizes(gt.records) else gt
        return None


class _Fit(NamedTuple):
    """A split that holds all the predicted images."""

    name: str
    gt: GroundTruth
    models: list[Predictions]

    def agreement(self) -> float:
        """The best `box_agreement` of the models."""
        return max(box_agreement(model.records, self.gt, model.covered) for model in self.models)


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def splits_in_order(project: Project) -> list[str]:
    """The default split, and then the others from the likeliest."""
    default = project.default

    def rank(name: str) -> tuple[bool, int]:
        kind = split_kind(name)
        return name != default, _KINDS.index(kind) if kind in _KINDS else len(_KINDS)

    return sorted(project.splits, key=rank)


def choose_split(options: TruthOptions, project: Project, first: GroundTruth, models: Models) -> GroundTruth:
    """The split that the predictions belong to, or else the default. `first` is that of `splits_in_order`."""
    first_name = splits_in_order(project)[0]
    candidates, errors = _read_candidates(options, project, first, models)
    for name, gt in candidates.items():
        if _holds_files((image.path for image in gt.images), options.only):
            return _with_remark(gt, name, "which holds the images of --only")
    has_predictions = any(len(records.image) for records, _ in models)
    fits = [fit for name, gt in candidates.items() for fit in _fit(name, gt, options, models)]
    if fits and (has_predictions or fits[0].name != project.default):
        return _choose_among(_without_supersets(fits), errors, project)
    if not fits and errors:
        raise errors[0]
    if not fits and (whole := options.read_whole_folder()) and _fit("", whole, options, models):
        return whole
    if project.default is None:
        raise _ask_for_split("none", project, project.splits)
    return _with_remark(first, first_name, "which is the default")


def _read_candidates(
    options: TruthOptions, project: Project, first: GroundTruth, models: Models
) -> tuple[dict[str, GroundTruth], list[InputError]]:
    """The splits that may hold the predicted images, and the errors of such splits that cannot be read."""
    first_name, *others = splits_in_order(project)
    candidates = {first_name: first}
    errors = []
    for name in others:
        try:
            split = project.splits[name]()
        except InputError:  # not even its images are known
            continue
        try:
            if _may_hold(split, options, models):
                candidates[name] = options.read_split(project, name, split)
        except InputError as error:
            if _holds_files((split.image_files or {}).values(), options.only):
                raise
            errors.append(InputError(f"the predictions may be for the split {name!r} (see --split), but {error}"))
    return candidates, errors


def _choose_among(fits: list[_Fit], errors: list[InputError], project: Project) -> GroundTruth:
    """Splits may share names or ids. Then the boxes must clearly favour one."""
    if len(fits) == 1 and not errors:
        return _with_remark(fits[0].gt, fits[0].name, "which holds the predicted images")
    agreements = {fit.name: fit.agreement() for fit in fits}
    best = max(fits, key=lambda fit: agreements[fit.name])
    highest = agreements.pop(best.name)
    if not all(_is_clearly_above(highest, other) for other in agreements.values()):
        raise _ask_for_split("several", project, [fit.name for fit in fits])
    if errors:  # a split without labels cannot be compared, so chance stands in for it
        chance = max(chance_agreement(model.records, best.gt, model.covered) for model in best.models)
        if not _is_clearly_above(highest, chance):
            raise errors[0]
    return _with_remark(best.gt, best.name, "whose objects the predicted boxes fit")


def _is_clearly_above(agreement: float, other: float) -> bool:
    return agreement > 1.5 * other + 0.05


def _ask_for_split(amount: str, project: Project, names: Iterable[str]) -> InputError:
    return InputError(
        f"the predictions fit {amount} of the splits of {project.path}: pass --split with one of {', '.join(names)}"
    )


def _holds_files(paths: Iterable[str | None], only: list[str | int] | None) -> bool:
    """Whether `--only` names files by their paths, and all of them are among some images."""
    if only is None or not os.path.isfile(str(only[0])):  # noqa: PTH113 (Path's raises for a long name)
        return False
    # Only the folders are resolved, since the images of several splits may be links to one file.
    own = {path.parent.resolve() / path.name for path in map(Path, filter(None, paths))}
    return all(path.parent.resolve() / path.name in own for path in map(Path, map(str, only)))


def _with_remark(gt: GroundTruth, name: str, reason: str) -> GroundTruth:
    if name:
        gt.remarks.insert(0, f"Chose the split {name!r}, {reason}.")
    return gt


def _may_hold(split: Split, options: TruthOptions, models: Models) -> bool:
    """A quick test by names, which spares reading the labels of most other splits."""
    if split.image_names is None:
        return True
    lookup = ImageLookup(split.image_names)
    predicted = (records.images[code] for records, _ in models for code in np.unique(records.image).tolist())
    return all(str(image) in lookup for image in options.only or predicted)


def _fit(name: str, gt: GroundTruth, options: TruthOptions, models: Models) -> list[_Fit]:
    """One entry if the split holds the predicted images, or those of `--only`. Otherwise none."""
    try:
        subset = None if options.only is None else find_listed(options.only, gt.images, models[0][1].images_by)
        aligned = [align_images(records, source, gt, subset) for records, source in models]
    except InputError:
        return []
    return [_Fit(name, gt, aligned)]


def _without_supersets(fits: list[_Fit]) -> list[_Fit]:
    """`val` is taken before `trainval`. Of splits with the very same images, the first is kept."""
    if len(fits) == 1:
        return fits
    kept = []
    seen: list[set[str]] = []
    for fit in sorted(fits, key=lambda fit: len(fit.gt.images)):
        images = {image.path or f"{fit.gt.records.path}/{image}" for image in fit.gt.images}
        if not any(smaller <= images for smaller in seen):
            kept.append(fit)
            seen.append(images)
    return kept
