"""Recognise a dataset by its folders: Ultralytics', Roboflow's, COCO's, Pascal VOC's, DOTA's and VisDrone's."""

import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from aircraft_torch.detection.formats.class_lists import YAML_SUFFIXES
from aircraft_torch.detection.formats.projects.data_yaml import data_yaml_in, read_data_yaml
from aircraft_torch.detection.formats.projects.project import Project, Split, Splits, split_kind
from aircraft_torch.detection.formats.projects.yolo_labels import folder_split
from aircraft_torch.detection.formats.registry import CLASS_LIST
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import read_text
from aircraft_torch.utils.folders import FileList, list_folder

_DARKNET_NAMES = ("obj.names", "*/_darknet.labels")  # as CVAT and Roboflow export them


def find_project(path: Path) -> Project | None:
    """The dataset that a `data.yaml` or a root folder holds. None for a plain file or folder of labels."""
    if not path.is_dir():
        return read_data_yaml(path) if path.suffix.lower() in YAML_SUFFIXES and path.is_file() else None
    data_yaml = data_yaml_in(path)
    if data_yaml is not None:
        with suppress(InputError):  # its paths lead nowhere, so the folders have to show the splits
            return read_data_yaml(data_yaml)
    splits: Splits = {}
    if _subfolders(path):  # in a flat folder of labels, each of these searches would list all files for nothing
        if splits := _voc_devkit(path):
            return Project(path, splits, default_kinds=("test", "val"))
        if darknet := _darknet_root(path):
            return darknet
        splits = _coco_root(path) or _split_folders(path) or _split_subfolders(path)
    if not splits and (whole := _annotated_folder(path)):
        splits = {"": whole}
    class_names = data_yaml or _first_existing(path / CLASS_LIST, path / "labels" / CLASS_LIST)
    return Project(path, splits, class_names) if splits else None


def voc_lists(files: Iterable[Path]) -> dict[Path, list[str]]:
    """The images of each split in `ImageSets/Main`. The lists for single classes have a second column."""
    lists = {file: read_text(file).strip().splitlines() for file in files}
    return {
        file: [row.strip() for row in rows if row.strip()]
        for file, rows in lists.items()
        if rows and rows[0].split()[1:] not in (["-1"], ["0"], ["1"])
    }


def _first_existing(*paths: Path) -> Path | None:
    return next((path for path in paths if path.exists()), None)


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    return [folder / name for name in list_folder(folder).subfolders if not name.startswith(".")]


def _holds(folder: Path, pattern: str) -> bool:
    return folder.is_dir() and any(folder.rglob(pattern))


def _voc_devkit(root: Path) -> Splits:
    """If a devkit holds several years, a split has a name such as `VOC2007/test`."""
    folders = [root, *sorted(root.glob("VOC*")), *sorted(root.glob("VOCdevkit/VOC*"))]
    years = [folder for folder in folders if (folder / "Annotations").is_dir() and (folder / "ImageSets").is_dir()]
    splits: Splits = {}
    for year in years:
        for file, images in voc_lists(sorted(year.glob("ImageSets/Main/[!.]*.txt"))).items():
            name = file.stem
            if (year / "Annotations" / f"{images[0]}.xml").is_file():  # VOC2012 lists its test images without labels
                splits[f"{year.name}/{name}" if len(years) > 1 else name] = partial(_voc_split, year, images)
    return splits


def _voc_split(year: Path, images: list[str]) -> Split:
    files = FileList(year / "Annotations", [posixpath.normpath(f"{image}.xml") for image in sorted(set(images))])
    for file in files.paths():
        if not os.path.isfile(file):  # noqa: PTH113 (it is quicker)
            raise InputError(f"{file} does not exist, though ImageSets/Main lists its image")
    return Split(year / "Annotations", _first_existing(year / "JPEGImages"), files)


def _darknet_root(root: Path) -> Project | None:
    """A folder for each split, in which every label file lies beside its image."""
    class_lists = [file for pattern in _DARKNET_NAMES for file in sorted(root.glob(pattern))]
    folders = [folder for folder in _subfolders(root) if split_kind(folder.name) and any(folder.glob("*.txt"))]
    splits: Splits = {folder.name: partial(_darknet_split, folder) for folder in folders}
    return Project(root, splits, class_lists[0]) if class_lists and splits else None


def _darknet_split(folder: Path) -> Split:
    return folder_split(folder)._replace(format="yolo")


def _coco_root(root: Path) -> Splits:
    """Captions and keypoints lie beside the instances. Other datasets in this layout have files such as `val.json`."""
    files = sorted(root.glob("annotations/instances_*.json"))
    if not files:
        kind_of = {file: split_kind(file.stem) for file in sorted(root.glob("annotations/*.json"))}
        files_of_kind = Counter(kind_of.values())  # files such as val_0001.json are about one image each
        files = [file for file, kind in kind_of.items() if kind and files_of_kind[kind] == 1]
    splits: Splits = {}
    for file in files:
        name = file.stem.removeprefix("instances_")
        splits[name] = partial(Split, file, _first_existing(root / name, root / "images" / name, root / "images"))
    return splits


def _split_folders(root: Path) -> Splits:
    """A folder for each split, such as `valid` or `VisDrone2019-DET-val`."""
    splits: Splits = {}
    for folder in _subfolders(root):
        if not split_kind(folder.name):
            continue
        if split := _annotated_folder(folder):
            splits[folder.name] = split
        elif any(folder.glob("*.xml")):
            splits[folder.name] = partial(Split, folder, folder, format="voc")
    return splits


def _split_subfolders(root: Path) -> Splits:
    """`images/val` beside `labels/val`."""
    splits: Splits = {}
    for images in _subfolders(root / "images"):
        labels = _first_existing(*(root / name / images.name for name in ("labelTxt", "labels", "annotations")))
        if labels is not None and split_kind(images.name):
            splits[images.name] = partial(_labels_and_images, labels, images)
    return splits


def _annotated_folder(folder: Path) -> Callable[[], Split] | None:
    """A folder that holds both the labels and the images of one split."""
    if export := _first_existing(folder / "_annotations.coco.json", folder / "_annotations.csv"):
        return partial(Split, export, folder)
    images = _first_existing(folder / "images", folder / "JPEGImages")
    if any(path.name.startswith("labelTxt") for path in _subfolders(folder)):
        return partial(_dota_split, folder, images)
    for labels in (folder / "annotations", folder / "Annotations", folder / "labels"):
        if images is not None and (_holds(labels, "*.txt*") or _holds(labels, "*.xml")):
            return partial(_labels_and_images, labels, images)
    return None


def _labels_and_images(labels: Path, images: Path) -> Split:
    is_yolo = "labels" in labels.parts[-2:] and "images" in images.parts[-2:] and _holds(labels, "*.txt*")
    return folder_split(images) if is_yolo else Split(labels, images)


def _dota_split(folder: Path, images: Path | None) -> Split:
    """The download has a folder for each version of the labels, such as `labelTxt-v1.0/labelTxt`."""
    versions = [path for path in _subfolders(folder) if path.name.startswith("labelTxt")]
    if len(versions) > 1 and folder / "labelTxt" not in versions:
        raise InputError(f"{versions[0]} and {versions[1]} are versions of the labels: pass one of them as --truth")
    return Split(_first_existing(versions[0] / "labelTxt") or versions[0], images)
