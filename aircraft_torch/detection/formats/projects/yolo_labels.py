"""YOLO's rule for finding the labels of an image. Files are given as by `FileList.paths`."""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from aircraft_torch.detection.formats.projects.project import Split
from aircraft_torch.detection.formats.registry import without_class_lists
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import GZIP, is_gzip
from aircraft_torch.utils.folders import FileList, files_in, prefix_of
from aircraft_torch.utils.names import IMAGE_SUFFIXES

# Ultralytics takes the last three too. Pillow may not read them, but their labels must not be skipped for that.
YOLO_IMAGE_SUFFIXES = (*IMAGE_SUFFIXES, ".dng", ".heic", ".heif")
_LABEL_SUFFIXES = (".txt", f".txt{GZIP}")


def in_labels(path: Path) -> Path:
    """A path with its last `images` replaced by `labels`."""
    parts = list(path.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def text_files_in(folder: Path) -> FileList:
    """The label files in a folder, compressed or not. There are none if it does not exist."""
    return without_class_lists(files_in(folder, _LABEL_SUFFIXES)) if folder.is_dir() else FileList(folder, [])


def images_in(folder: Path) -> list[str]:
    """The images in a folder. If there are none, the label files stand for them."""
    images = files_in(folder, YOLO_IMAGE_SUFFIXES).paths() if folder.is_dir() else []
    return images or [_without_gzip(file) for file in text_files_in(in_labels(folder)).paths()]


def _without_gzip(file: str) -> str:
    return file[: -len(GZIP)] if is_gzip(file) else file


def _existing(label: str) -> list[str]:
    """A label file, or its compressed form. A background image has neither."""
    return [file for file in (label, label + GZIP) if os.path.isfile(file)]  # noqa: PTH113 (it is quicker)


def missing_labels(images: list[str]) -> str | None:
    """The fault of some images of which none has a label file."""
    if not images or any(_existing(_label_path(image)) for image in images):
        return None
    label = Path(_label_path(images[0]))
    return (
        f"{label.parent} holds no labels for the split's images, such as {Path(images[0]).name} "
        f"(if none of them has an object, add an empty {label.name})"
    )


def yolo_split(images: list[str], folders: Iterable[Path]) -> Split:
    """Some images with their label files. All labels of the `folders` of images are expected to be among those."""
    image_of: dict[str, str] = {}
    for image in images:
        label = _label_path(image)
        other = image_of.setdefault(label, image)
        if other != image:
            raise InputError(f"{other} and {image} would share the label file {label}: rename one")
    root = _common_folder(image_of)
    in_folders = [file for folder in folders for file in text_files_in(in_labels(folder)).paths()]
    # Asking for each file is slow, and the listing shows that most labels exist and have no compressed form.
    uncompressed = set() if any(map(is_gzip, in_folders)) else set(in_folders)
    label_files = []
    for label in image_of:
        label_files += [label] if label in uncompressed else _existing(label)
    prefix = prefix_of(root)
    return Split(
        root,
        label_files=FileList(root, [file.removeprefix(prefix) for file in label_files]),
        image_files={label.removeprefix(prefix).removesuffix(".txt"): image for label, image in image_of.items()},
        stray_labels=[file for file in in_folders if file not in image_of and _without_gzip(file) not in image_of],
        fault=missing_labels(images),
    )


def _common_folder(files: Iterable[str]) -> Path:
    """The innermost folder that holds some files. Unlike `os.path.commonpath`, it keeps a leading `//`."""
    folders = [Path(folder) for folder in {os.path.dirname(file) for file in files}]  # noqa: PTH120 (it is quicker)
    depth = len(Path(os.path.commonpath(folders)).parts)
    return Path(*folders[0].parts[:depth])


def folder_split(folder: Path) -> Split:
    """The split of all images in a folder."""
    images = images_in(folder)
    if not images:
        raise InputError(f"there are no images in {folder}")
    return yolo_split(images, [folder])


def _label_path(image: str) -> str:
    if image.endswith(".txt"):
        return image
    folder, slash, name = image.rpartition("/")
    return f"{_labels_prefix(folder + slash)}{name.rpartition('.')[0]}.txt"


@lru_cache(maxsize=64)  # the images of a split share a few folders
def _labels_prefix(folder: str) -> str:
    return prefix_of(in_labels(Path(folder)))
