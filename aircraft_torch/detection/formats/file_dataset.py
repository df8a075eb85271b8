"""The part of a dataset of files that `evaluate_detector` relies on."""

from typing import Any

import torch
from torch.utils.data import Dataset

from aircraft_torch.detection.formats.ground_truth import GroundTruth


class FileDataset(Dataset[tuple[Any, dict[str, Any]]]):
    """The images of some ground-truth files, with empty targets. `SemanticMapDataset` adds the targets.

    Attributes:
        names: each sample's name.
        left_out: how many images and rows were dropped while reading, such as `"images_of_other_splits"`.
    """

    def __init__(self, ground_truth: GroundTruth) -> None:
        self.ground_truth = ground_truth
        self.names = [str(image) for image in ground_truth.images]
        self.left_out = ground_truth.left_out(drop_repeated=True)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_untransformed(self) -> bool:
        """Whether the samples are known to be exactly what the files say."""
        return False

    def __getitem__(self, index: int) -> tuple[Any, dict[str, Any]]:
        target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
        return self.ground_truth.read_image(index), target
