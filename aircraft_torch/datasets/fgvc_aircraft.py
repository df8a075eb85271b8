"""FGVC-Aircraft.

S. Maji, J. Kannala, E. Rahtu, M. Blaschko, A. Vedaldi, "Fine-Grained Visual Classification of
Aircraft", 2013, arXiv:1306.5151. The photographs are for non-commercial research only.
"""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors
from torchvision.datasets import VisionDataset
from torchvision.datasets.folder import default_loader

from aircraft_torch.datasets.annotations import HOW_TO_DOWNLOAD, Annotations, Box, check_split
from aircraft_torch.datasets.cache import ImageCache
from aircraft_torch.datasets.download import download_dataset
from aircraft_torch.datasets.framing import Corners, Framing, parse_size
from aircraft_torch.datasets.hierarchy import LEVELS, Hierarchy, check_level
from aircraft_torch.errors import DatasetError, InputError, MissingDataError
from aircraft_torch.utils.files import PathLike
from aircraft_torch.utils.images import image_errors

TARGET_KEYS = ("boxes", "labels", *LEVELS, "image_id")


class FGVCAircraft(VisionDataset):
    """10,000 photographs of aircraft, each with a box and a variant, family and manufacturer.

    The positional arguments, class order and sample order are those of torchvision's class.

    Args:
        root: the archive's parent folder, the archive's folder, its `data` folder, or Kaggle's or CoOp's layout.
        split: `"train"`, `"val"`, `"trainval"` or `"test"`.
        annotation_level: the hierarchy level of the label: `"variant"`, `"family"` or `"manufacturer"`.
        transform: applied to the image.
        target_transform: applied to the target.
        download: fetch what is missing under `root`. `download_dataset` has more options.
        loader: turns a path into a PIL image or a tensor.
        target_keys: None for an int label. `"all"`, or some of `boxes`, `labels`, `variant`, `family`,
            `manufacturer` and `image_id`, for a dict that works with `transforms.v2`.
        transforms: applied to image and target together.
        remove_banner: drop the bottom 20 rows, a copyright banner, as the benchmark prescribes.
        crop_to_box: show only the aircraft's box.
        size: resize as `v2.Resize` does, boxes too, and decode at a reduced scale where that is possible.
        cache: with `size`, a folder in which each image is decoded once for all workers, DDP ranks and runs.

    Attributes:
        classes: the class names at `annotation_level`.
        class_to_idx: class name -> label.
    """

    def __init__(
        self,
        root: PathLike,
        split: str = "trainval",
        annotation_level: str = "variant",
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        download: bool = False,
        loader: Callable[[str], Any] = default_loader,
        *,
        target_keys: str | Sequence[str] | None = None,
        transforms: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        remove_banner: bool = True,
        crop_to_box: bool = False,
        size: int | Sequence[int] | None = None,
        cache: PathLike | None = None,
    ) -> None:
        super().__init__(root, transforms, transform, target_transform)
        self.transforms = transforms  # not merged with `transform`, which may be assigned later
        self.split = check_split(split)
        self.annotation_level = check_level(annotation_level)
        self.target_keys = _parse_keys(target_keys)
        self.loader = loader
        self.framing = Framing(remove_banner, crop_to_box, parse_size(size))
        if cache is not None and (size is None or loader is not default_loader):
            raise InputError("cache needs a size and the default loader")

        if download:
            download_dataset(root)
        self.annotations = Annotations(root)
        self.classes = self.annotations.classes(annotation_level)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}

        # These are arrays, since reading a list changes reference counts, and so copies it into each forked worker.
        labels = self.annotations.labels(annotation_level, split)
        keys = self.target_keys or ()
        self._names = np.array(list(labels), str)
        self._folder = os.fspath(self.annotations.folder.absolute() / "images")
        self._labels = {annotation_level: np.array(list(labels.values()), np.int64)}
        for level in {*keys}.intersection(LEVELS) - {annotation_level}:
            self._labels[level] = self._per_image(self.annotations.labels(level, split), level)
        # A cache holds the boxes whenever there are any, so that one cache serves every kind of target.
        caches_boxes = cache is not None and (self.annotations.folder / "images_box.txt").exists()
        needs_boxes = "boxes" in keys or crop_to_box or caches_boxes
        self._boxes = self._per_image(self.annotations.boxes(), "box") if needs_boxes else None
        if missing := self.annotations.missing_images(labels):
            raise MissingDataError(
                f"{self.annotations.image_path(missing[0])} is missing "
                f"({len(missing):,} of the split's {len(self):,} images are missing): {HOW_TO_DOWNLOAD}"
            )

        self._cache = None
        if cache is not None and len(self):
            indices = range(len(self))
            self._cache = ImageCache(cache, [*map(self._path, indices)], [*map(self._box, indices)], self.framing)

    def _per_image(self, values: dict[str, Any], what: str) -> NDArray[np.int64]:
        try:
            return np.array([values[name] for name in self._names.tolist()], np.int64)
        except KeyError as error:
            raise DatasetError(f"{self.annotations.folder}: image {error.args[0]} has no {what} annotation") from None

    @cached_property
    def names(self) -> list[str]:
        """Each sample's seven-digit name."""
        return list(self._names.tolist())

    @cached_property
    def targets(self) -> list[int]:
        """Each sample's label at `annotation_level`."""
        return list(self._labels[self.annotation_level].tolist())

    @property
    def hierarchy(self) -> Hierarchy:
        """The classes of all three hierarchy levels, and which belongs to which."""
        return self.annotations.hierarchy

    def cached_images(self) -> NDArray[np.uint8]:
        """The whole split as a read-only, memory-mapped `[N, H, W, 3]` array."""
        if self._cache is None or not isinstance(self.framing.size, tuple):
            raise InputError("this needs a dataset with cache=DIR and size=(height, width)")
        return self._cache.stacked()

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, box, canvas = self._load(index)
        target: Any = int(self._labels[self.annotation_level][index])
        if self.target_keys is not None:
            target = {key: self._target(key, index, box, canvas) for key in self.target_keys}
        if self.transforms is not None:
            image, target = self.transforms(image, target)
        if self.transform is not None:
            image = self.transform(image)
        if self.target_transform is not None:
            target = self.target_transform(target)
        return image, target

    def _path(self, index: int) -> str:
        return f"{self._folder}{os.sep}{self._names[index]}.jpg"

    def _box(self, index: int) -> Box | None:
        return None if self._boxes is None else tuple(self._boxes[index].tolist())

    def _load(self, index: int) -> tuple[Any, Corners, tuple[int, int]]:
        """The image, its box, and its height and width."""
        if self._cache is not None:
            image, box = self._cache[index]
            return image, box, (image.height, image.width)
        path = self._path(index)
        if self.loader is default_loader:
            image, frame = self.framing.read(path, self._box(index))
        else:
            with image_errors(path, DatasetError):
                image = self.loader(path)
                if self.framing == Framing(remove_banner=False) and self._boxes is None:
                    return image, (0, 0, 0, 0), (0, 0)  # as in torchvision, the loader may then return anything
                image, frame = self.framing.apply(image, self._box(index))
        return image, frame.box, (frame.height, frame.width)

    def _target(self, key: str, index: int, box: Corners, canvas: tuple[int, int]) -> Any:
        if key == "boxes":
            return tv_tensors.BoundingBoxes([box], format="XYXY", canvas_size=canvas, dtype=torch.float32)
        if key == "labels":
            return torch.tensor([int(self._labels[self.annotation_level][index])])
        return int(self._names[index] if key == "image_id" else self._labels[key][index])

    def extra_repr(self) -> str:
        """The lines that `repr` adds."""
        return f"Split: {self.split}\nLevel: {self.annotation_level}\n{self.framing}"


def _parse_keys(keys: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if keys is None:
        return None
    if keys == "all":
        return TARGET_KEYS
    chosen = (keys,) if isinstance(keys, str) else tuple(keys)
    if not chosen or not {*chosen} <= {*TARGET_KEYS}:
        raise InputError(f"target_keys must be None, 'all', or some of {', '.join(TARGET_KEYS)}; not {keys!r}")
    return chosen
