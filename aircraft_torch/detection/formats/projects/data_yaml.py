"""Ultralytics' and Roboflow's `data.yaml`."""

import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

from aircraft_torch.detection.formats.class_lists import YAML_SUFFIXES, read_yaml
from aircraft_torch.detection.formats.projects.project import Project, Split, Splits, split_kind
from aircraft_torch.detection.formats.projects.yolo_labels import (
    YOLO_IMAGE_SUFFIXES,
    images_in,
    in_labels,
    missing_labels,
    yolo_split,
)
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import read_text
from aircraft_torch.utils.folders import list_folder

_SPLIT_KEYS = ("train", "val", "valid", "validation", "test", "minival")
_ROBOFLOW_ENTRY = re.compile(r"\.\./((?:train|valid|test)/images)/?")


def read_data_yaml(file: Path) -> Project:
    """The project that a file describes. A split that is not on this disk is left out."""
    content = read_yaml(file)
    stated = {
        key: [_beside_if_roboflow(file, entry) for entry in _as_list(value)]
        for key, value in content.items()
        if key.lower() in _SPLIT_KEYS and _as_list(value)
    }
    if not stated:
        raise InputError(
            f"{file} names no split such as `val`: pass the folder of labels as --truth, and this file as --truth-names"
        )
    roots = _possible_roots(file, content.get("path"))
    if not any(_locate(entry, roots) for entries in stated.values() for entry in entries):
        roots.append(Path())  # YOLOv5 and YOLOv7 start from the working folder
    columns = _pose_columns(content.get("kpt_shape"))
    splits: Splits = {}
    for name, entries in stated.items():
        if any(_locate(entry, roots) for entry in entries):
            splits[name] = partial(_split_of_entries, file, entries, roots, columns)
    if not splits:
        entry = stated.get("val", next(iter(stated.values())))[0]
        raise InputError(f"{file}: {entry} is not in {roots[0]} or beside this file: correct its `path`")
    return Project(file, splits, file if {"names", "nc"} & content.keys() else None)


def data_yaml_in(folder: Path) -> Path | None:
    """The file in a folder that describes a dataset. A folder may also hold the settings of a model or a run."""
    names = [name for name in list_folder(folder).files if name.lower().endswith(YAML_SUFFIXES)]
    files = [folder / name for name in sorted(names) if name not in YAML_SUFFIXES and (folder / name).is_file()]
    usual = [file for file in files if file.stem in ("data", "dataset", folder.resolve().name)]
    found = [file for file in usual or files if _describes_dataset(file)]
    if len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} both describe a dataset: pass one of them as --truth")
    return found[0] if found else None


def _describes_dataset(file: Path) -> bool:
    try:
        keys = {key.lower() for key in read_yaml(file)}
    except InputError:
        return False
    return bool(keys & {"names", "nc"} and keys & set(_SPLIT_KEYS))


def _as_list(value: Any) -> list[str]:
    entries = value if isinstance(value, list) else [value]
    return [entry for entry in entries if isinstance(entry, str) and entry not in ("", "null", "~")]


def _beside_if_roboflow(file: Path, entry: str) -> str:
    """Roboflow writes `../valid/images` for the folder beside the file, whatever the folder above may hold."""
    match = _ROBOFLOW_ENTRY.fullmatch(entry)
    return str(_locate(match[1], [file.parent]) or entry) if match else entry


def _pose_columns(kpt_shape: Any) -> str | None:
    """The columns of a pose project's rows, in which the keypoints are skipped."""
    match = re.fullmatch(r"([0-9]{1,4}) ([23])", " ".join(_as_list(kpt_shape)))
    return "class cxn cyn wn hn" + " -" * int(match[1]) * int(match[2]) if match else None


def _possible_roots(file: Path, stated: Any) -> list[Path]:
    """The folders that `path` could mean, and then those that it would mean if the project has been moved."""
    home = file.parent
    if not _as_list(stated) or not isinstance(stated, str):
        return [home]
    path = _as_path(stated)
    downloads = [Path("datasets"), Path("..", "datasets")]  # where Ultralytics keeps datasets by default
    return [*(base / path for base in (home, Path(), *downloads)), home / path.name, home]


def _as_path(text: str) -> Path:
    return Path(os.path.expanduser(text.strip().replace("\\", "/")))  # noqa: PTH111 (Path's raises for unknown users)


def _locate(entry: str, roots: Sequence[Path]) -> Path | None:
    """The file or folder that an entry names. The labels' folder is enough, since `--sizes` can replace the images."""
    path = _as_path(entry)
    endings = [path]
    if entry.startswith("..") or path.is_absolute() or PureWindowsPath(entry).is_absolute():
        # The project may have been moved, or come from another machine.
        shortest = 2 if split_kind(path.parent.name) else 1  # valid/images must not become images
        endings += [Path(*path.parts[start:]) for start in range(1, len(path.parts) - shortest + 1)]
    elif path.parts[:2] == ("data", "images"):  # CVAT's lists start with a folder that its export does not have
        endings.append(path.relative_to("data"))
    for ending in endings:
        for root in roots:
            found = Path(os.path.normpath((root / ending).absolute()))
            if found.exists() or in_labels(found).is_dir():
                return found
    return None


def _split_of_entries(file: Path, entries: list[str], roots: Sequence[Path], columns: str | None) -> Split:
    images = []
    folders = []
    faults = []
    for entry in entries:
        path = _locate(entry, roots)
        if path is None:
            raise InputError(f"{file}: {entry} does not exist")
        if not path.is_file():
            own = images_in(path)
            folders.append(path)
            faults.append(missing_labels(own))
        elif path.name.lower().endswith(YOLO_IMAGE_SUFFIXES):
            own = [path.as_posix()]
        else:
            own = _listed_images(path, roots)
            faults += [_missing_images(path, own), missing_labels(own)]
        images += own
    if not images:
        raise InputError(f"{file}: there are no images in {', '.join(entries)}")
    split = yolo_split(images, folders)
    return split._replace(format="yolo", columns=columns, fault=next(filter(None, faults), split.fault))


def _listed_images(file: Path, roots: Sequence[Path]) -> list[str]:
    lines = [line.strip() for line in read_text(file).splitlines()]
    lines = [line for line in lines if line.lower().endswith(YOLO_IMAGE_SUFFIXES)]
    paths = (_locate(line, [file.parent, Path(), *roots]) or file.parent.absolute() / _as_path(line) for line in lines)
    return [path.as_posix() for path in paths]


def _missing_images(file: Path, images: list[str]) -> str | None:
    """The fault of a list of which only a part exists. If all images are missing, `--sizes` can replace them."""
    missing = [image for image in images if not os.path.isfile(image)]  # noqa: PTH113 (it is quicker)
    if len(missing) in (0, len(images)):
        return None
    return f"{file} lists images that do not exist: {len(missing):,} of {len(images):,}, such as {missing[0]}"
