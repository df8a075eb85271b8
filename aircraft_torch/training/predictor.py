"""Classify images with a training checkpoint."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aircraft_torch.datasets.framing import Framing
from aircraft_torch.datasets.hierarchy import LEVELS, Hierarchy
from aircraft_torch.errors import InputError
from aircraft_torch.training.augmentation import Preprocessing
from aircraft_torch.training.checkpoint import CHECKPOINT_KEY, read_checkpoint
from aircraft_torch.training.network import create_network, first_line
from aircraft_torch.utils.files import PathLike


class Predictor:
    """A trained network with its classes and its preprocessing, from the checkpoint alone.

    Attributes:
        hierarchy: the classes.
        synthetic: whether it was trained on the drawn demo set.
    """

    def __init__(self, checkpoint: PathLike, device: torch.device | str = "cpu") -> None:
        self.device = _usable_device(device)
        stored = read_checkpoint(checkpoint)
        about = stored[CHECKPOINT_KEY]
        self.hierarchy = Hierarchy(**about["hierarchy"])
        self.synthetic = about["synthetic"]
        self.preprocessing = Preprocessing(**about["preprocessing"])
        num_classes = len(self.hierarchy.classes("variant"))
        self.network = create_network(about["arch"], num_classes, img_size=about.get("img_size"))
        weights = {key.removeprefix("network."): value for key, value in stored["state_dict"].items()}
        self.network.load_state_dict(weights)
        self.network.to(self.device).eval()

    @torch.inference_mode()
    def probabilities(self, paths: Sequence[PathLike], remove_banner: bool = True) -> Tensor:
        """`[images, variants]`. As in training, the bottom 20 rows are dropped, unless `remove_banner` is off."""
        framing = Framing(remove_banner, size=self.preprocessing.resize)
        scores = [torch.empty(0, len(self.hierarchy.classes("variant")), device="cpu")]
        for start in range(0, len(paths), 32):
            pixels = np.stack([np.asarray(framing.read_upright(str(path))) for path in paths[start : start + 32]])
            images = self.preprocessing.centre(torch.from_numpy(pixels).to(self.device))
            scores.append(self.network(images).float().softmax(1).cpu())
        return torch.cat(scores)

    def predict(
        self, paths: Sequence[PathLike], top: int = 3, remove_banner: bool = True
    ) -> list[dict[str, dict[str, float]]]:
        """For each image and hierarchy level, the `top` most probable names with their probabilities, highest first.

        A family's or manufacturer's probability is the sum of its variants'.
        """
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        scores = self.probabilities(paths, remove_banner)
        results: list[dict[str, dict[str, float]]] = [{} for _ in paths]
        for level in LEVELS:
            names = self.hierarchy.classes(level)
            parents = self.hierarchy.parents("variant", level)
            summed = scores.new_zeros(len(paths), len(names)).index_add_(1, parents, scores)
            best_labels = summed.argsort(descending=True, stable=True)[:, :top]
            for result, row, labels in zip(results, summed.tolist(), best_labels.tolist(), strict=True):
                result[level] = {names[label]: row[label] for label in labels}
        return results


def _usable_device(name: torch.device | str) -> torch.device:
    """Copy a tensor to the device and back, since each backend has its own way to say that it is missing."""
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"the device {str(name)!r} cannot be used; try 'cpu': {first_line(error)}") from error
    return device
