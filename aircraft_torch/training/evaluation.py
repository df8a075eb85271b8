"""Score a trained network on a split, with the preprocessing that it was trained with."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from aircraft_torch.classification.evaluate_model import run_classifier
from aircraft_torch.classification.report import ClassificationReport
from aircraft_torch.datasets.fgvc_aircraft import FGVCAircraft
from aircraft_torch.datasets.reduction import parse_pixels
from aircraft_torch.errors import InputError
from aircraft_torch.training.augmentation import Preprocessing
from aircraft_torch.training.checkpoint import ModelDescription
from aircraft_torch.utils.files import PathLike


class ImageClassifier(nn.Module):
    """A network behind its central crop and normalisation."""

    def __init__(self, network: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.network = network
        self.preprocessing = preprocessing

    def forward(self, images: Tensor) -> Tensor:
        """`[B, classes]` probabilities of `[B, H, W, 3]` uint8 images of the size `preprocessing.resize`."""
        return self.network(self.preprocessing.centre(images)).float().softmax(1)


def evaluate_network(
    network: nn.Module,
    about: ModelDescription,
    root: PathLike,
    split: str,
    pixels: Sequence[int] | None,
    device: torch.device,
    full_size_scores: Tensor | None = None,
) -> ClassificationReport:
    """The report of `evaluate_classifier`, at the hierarchy level and with the crop and sizes in `about`.

    With `pixels`, the split's `[N, classes]` `full_size_scores` may be given, so that they are not computed again.
    """
    dataset = FGVCAircraft(
        root, split, about.level, np.array, crop_to_box=about.crop_to_box, size=about.preprocessing.resize
    )
    if dataset.classes != about.classes:
        raise InputError(f"the checkpoint was trained on other {about.level} classes than those in {root}")
    areas = [] if pixels is None else parse_pixels(pixels)
    return run_classifier(
        ImageClassifier(network, about.preprocessing), dataset, areas, full_size_scores, device=device
    )
