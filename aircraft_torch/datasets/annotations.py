"""The annotation files of FGVC-Aircraft."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path

from aircraft_torch.datasets.hierarchy import LEVELS, Hierarchy, check_level
from aircraft_torch.datasets.splits import SPLITS
from aircraft_torch.errors import InputError, MissingDataError
from aircraft_torch.utils.files import MAX_SMALL_FILE_BYTES, PathLike, read_text, write_text
from aircraft_torch.utils.names import Lookup

ARCHIVE_FOLDER = "fgvc-aircraft-2013b"
CLASS_FILES = {"variant": "variants.txt", "family": "families.txt", "manufacturer": "manufacturers.txt"}
BANNER_ROWS = 20
SYNTHETIC_MARK = "SYNTHETIC.txt"
HOW_TO_DOWNLOAD = "pass download=True, or run: aircraft-torch download ROOT"

Box = tuple[int, int, int, int]

_DATA_FOLDERS = (
    f"{ARCHIVE_FOLDER}/data",  # the archive's parent, as in torchvision
    "data",
    ".",
    f"{ARCHIVE_FOLDER}/{ARCHIVE_FOLDER}/data",  # Kaggle
    "fgvc_aircraft",  # CoOp
)


def find_data_folder(root: PathLike) -> Path | None:
    """The folder under `root` that holds the annotation files, preferring one that also has the images."""
    folders = [Path(root).expanduser() / folder for folder in _DATA_FOLDERS]
    found = [folder for folder in folders if any((folder / name).is_file() for name in CLASS_FILES.values())]
    return max(found, key=lambda folder: (folder / "images").is_dir(), default=None)


def official_hashes() -> dict[str, str]:
    """The SHA-256 of each of the 19 annotation files."""
    lines = Path(__file__).with_name("annotations.sha256").read_text().splitlines()
    return {name: digest for digest, name in map(str.split, lines)}


def check_split(split: str) -> str:
    """Return `split` if it is one of `SPLITS`."""
    if split not in SPLITS:
        raise InputError(f"the split must be one of {', '.join(SPLITS)}, not {split!r}")
    return split


def _refuse(message: str) -> None:
    raise InputError(message)


class Annotations:
    """Reads the annotation files under a dataset's root. It needs no images.

    An invalid line raises an `InputError`. With `on_error`, that gets the message instead, and the line is skipped.
    """

    def __init__(self, root: PathLike, on_error: Callable[[str], None] = _refuse) -> None:
        self._on_error = on_error
        folder = find_data_folder(root)
        if folder is None:
            raise MissingDataError(f"Dataset not found in {root}: {HOW_TO_DOWNLOAD}")
        self.folder = folder

    @property
    def synthetic(self) -> bool:
        """Whether this is the drawn demo set."""
        return (self.folder / SYNTHETIC_MARK).exists()

    def has_official_classes(self, level: str) -> bool:
        """Whether a hierarchy level lists FGVC-Aircraft's classes, and not those of another set in its layout."""
        text = "".join(f"{name}\n" for name in self.classes(level))  # a copy's line endings may differ
        return hashlib.sha256(text.encode()).hexdigest() == official_hashes()[CLASS_FILES[level]]

    def image_path(self, name: str) -> Path:
        """The path of an image's file."""
        return self.folder / "images" / f"{name}.jpg"

    def missing_images(self, names: Iterable[str]) -> list[str]:
        """The names whose image files are missing. The folder is listed only once."""
        folder = self.folder / "images"
        with os.scandir(folder) if folder.is_dir() else nullcontext(()) as entries:
            present = {entry.name for entry in entries if entry.is_file()}
        return [name for name in names if f"{name}.jpg" not in present]

    def _lines(self, name: str) -> Iterator[tuple[str, str]]:
        """(where, text) for each line that is not blank."""
        path = self.folder / name
        if not path.is_file():
            raise MissingDataError(f"{path} is missing: run aircraft-torch download ROOT to restore it")
        for number, line in enumerate(read_text(path, MAX_SMALL_FILE_BYTES).split("\n"), 1):
            if line.strip():
                yield f"{path}, line {number}", line.strip()

    def _entries(self, name: str) -> dict[str, tuple[str, str]]:
        """Image name -> (where, the rest of its line), in file order."""
        entries: dict[str, tuple[str, str]] = {}
        for where, line in self._lines(name):
            image, *rest = line.split(maxsplit=1)
            if not (image.isascii() and image.isalnum()):
                self._on_error(f"{where}: {image[:80]!r} is not an image name")
            elif image in entries:
                self._on_error(f"{where}: image {image} is listed twice")
            else:
                entries[image] = where, "".join(rest)
        return entries

    def classes(self, level: str) -> list[str]:
        """The class names of a hierarchy level, in the official order."""
        names: dict[str, None] = {}
        for where, name in self._lines(CLASS_FILES[check_level(level)]):
            if name in names:
                self._on_error(f"{where}: {name!r} is listed twice")
            names[name] = None
        return list(names)

    def names(self, split: str) -> list[str]:
        """The images of a split, from its unlabelled list. The archive has none for trainval."""
        if split == "trainval":
            return self.names("train") + self.names("val")
        return list(self._entries(f"images_{check_split(split)}.txt"))

    def labels(self, level: str, split: str) -> dict[str, int]:
        """Each image of a split with its class, in the official order."""
        classes = Lookup(self.classes(level))
        labels = {}
        for image, (where, name) in self._entries(f"images_{level}_{check_split(split)}.txt").items():
            label = classes.find(name)
            if label is None:
                self._on_error(f"{where}: {classes.why_not_found(level, name)}")
            else:
                labels[image] = label
        return labels

    def all_labels(self, level: str) -> dict[str, int]:
        """The classes of the images of every split whose list is there."""
        splits = [split for split in SPLITS if (self.folder / f"images_{level}_{split}.txt").exists()]
        return {image: label for split in splits or SPLITS for image, label in self.labels(level, split).items()}

    def boxes(self) -> dict[str, Box]:
        """Each image's box as x1, y1, x2, y2 from 0 and half-open. The file's are from 1 and inclusive."""
        boxes = {}
        for image, (where, text) in self._entries("images_box.txt").items():
            sides = [int(word) if word.isdecimal() and len(word) < 8 else -1 for word in text.split()]
            if len(sides) == 4 and 0 <= sides[0] <= sides[2] and 0 <= sides[1] <= sides[3]:
                boxes[image] = max(sides[0] - 1, 0), max(sides[1] - 1, 0), sides[2], sides[3]
            else:
                self._on_error(f"{where}: {text[:80]!r} is not a box of xmin, ymin, xmax, ymax in whole pixels")
        return boxes

    @cached_property
    def hierarchy(self) -> Hierarchy:
        """The hierarchy that the images' three labels imply."""
        classes = {level: self.classes(level) for level in LEVELS}
        labels = [self.all_labels(level) for level in LEVELS]
        steps = []
        for fine, coarse, children, parents in zip(LEVELS, LEVELS[1:], labels, labels[1:], strict=False):
            options: list[set[int]] = [set() for _ in classes[fine]]
            for image in children.keys() & parents.keys():
                options[children[image]].add(parents[image])
            for name, option in zip(classes[fine], options, strict=True):
                if len(option) != 1:
                    found = " and ".join(repr(classes[coarse][i]) for i in sorted(option)) or "none"
                    self._on_error(f"{self.folder}: the {fine} {name!r} needs one {coarse}, but has {found}")
            steps.append([min(option, default=0) for option in options])
        return Hierarchy(classes, *steps)


def write_annotations(
    folder: Path, hierarchy: Hierarchy, splits: Mapping[str, Sequence[tuple[str, int]]], boxes: Mapping[str, Box]
) -> None:
    """Write the 19 annotation files for the (image, variant) pairs of `train`, `val` and `test`."""

    def write(name: str, lines: Iterable[str]) -> None:
        write_text(folder / name, "".join(f"{line}\n" for line in lines))

    write("images_box.txt", (f"{image} {x1 + 1} {y1 + 1} {x2} {y2}" for image, (x1, y1, x2, y2) in boxes.items()))
    for split, samples in splits.items():
        write(f"images_{split}.txt", (image for image, _ in samples))
    splits = {**splits, "trainval": [*splits["train"], *splits["val"]]}
    for level, file in CLASS_FILES.items():
        names = hierarchy.classes(level)
        parents = hierarchy.parents("variant", level).tolist()
        write(file, names)
        for split, samples in splits.items():
            write(f"images_{level}_{split}.txt", (f"{image} {names[parents[variant]]}" for image, variant in samples))
