"""The part of a dataset of files that `evaluate_detector` relies on."""

from typing import Any

import torch
from PIL import Image
from torch.utils.data import Dataset

from aircraft_torch.detection.formats.truth import Truth


class FileDataset(Dataset[tuple[Any, dict[str, Any]]]):
    """The images of some ground-truth files, with empty targets. `SemanticMapDataset` adds the targets.

    Attributes:
        names: each sample's name.
        left_out: how many things of each kind were dropped while reading, such as `"images_of_other_splits"`.
    """

    def __init__(self, ground_truth: Truth) -> None:
        self.ground_truth = ground_truth
        self.names = [str(image) for image in ground_truth.images]
        self.left_out = ground_truth.left_out(drop_repeated=True)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_untransformed(self) -> bool:
        """Whether the samples are known to be exactly what the files say."""
        return False

    def picture(self, index: int) -> Image.Image:
        """A sample's image, before any transform."""
        return self.ground_truth.catalogue.read_image(index)

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        return self.picture(index), {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
