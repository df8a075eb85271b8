"""A dataset as a set of named splits."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from aircraft_torch.errors import InputError
from aircraft_torch.utils.folders import FileList

_SPLIT_WORD = re.compile(r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?![a-z])")


class Split(NamedTuple):
    """The files of one split."""

    labels: Path  # a file or a folder
    images: Path | None = None  # a folder that holds the split's images, and perhaps others
    label_files: FileList | None = None  # if only some files in `labels` belong to the split
    image_files: Mapping[str, str] | None = None  # all its images, by the name of their label file in `labels`
    format: str | None = None
    columns: str | None = None
    stray_labels: Sequence[str] = ()  # label files in its folders that belong to no image
    fault: str | None = None  # why it cannot be scored, though its images are known

    @property
    def image_names(self) -> list[str] | None:
        """The names of its images, if they are known before the labels are read."""
        if self.image_files is not None:
            return list(self.image_files)
        return None if self.label_files is None else self.label_files.stems()


Splits = dict[str, Callable[[], Split]]  # a split's files are listed only when they are needed


class Project(NamedTuple):
    """The splits of a dataset. One that is not divided has a single split, whose name is empty."""

    path: Path
    splits: Splits
    class_names: Path | None = None  # a class list or a data.yaml
    default_kinds: tuple[str, ...] = ("val",)  # what its own tools score, in order of preference

    @property
    def default(self) -> str | None:
        """The split to score if nothing speaks for another."""
        for kind in self.default_kinds:
            names = [name for name in self.splits if split_kind(name) == kind]
            if len(names) == 1:
                return names[0]
        return next(iter(self.splits)) if len(self.splits) == 1 else None


def split_kind(name: str) -> str | None:
    """Which of train, val, test and trainval a name stands for.

    >>> [split_kind(name) for name in ("valid", "val2017", "VisDrone2019-DET-test-dev", "interval")]
    ['val', 'val', 'test', None]
    """
    words = _SPLIT_WORD.findall(name.lower())
    return words[-1] if words else None


def find_split(wanted: str, names: Collection[str], path: Path) -> str:
    """The split that `--split` means. `val` finds `valid` or `val2017` too."""
    if wanted in names:
        return wanted
    if not any(names):
        raise InputError(f"{path} has no named splits: leave out --split, or choose images with --only")
    found = [name for name in names if name.lower().endswith(wanted.lower()) and split_kind(name) == split_kind(wanted)]
    if not found and _SPLIT_WORD.fullmatch(wanted.lower()):
        found = [name for name in names if split_kind(name) == split_kind(wanted)]
    if len(found) != 1:
        amount = "more than one split" if found else "no split"
        raise InputError(f"{path} has {amount} called {wanted!r}: pass --split with one of {', '.join(found or names)}")
    return found[0]
