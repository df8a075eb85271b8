"""Classify photographs with a training checkpoint."""

import pickle
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from aircraft_torch.datasets.framing import Framing
from aircraft_torch.errors import InputError
from aircraft_torch.formats.files import PathLike
from aircraft_torch.functional.hierarchy import LEVELS, Hierarchy
from aircraft_torch.training.augmentation import Preprocessing
from aircraft_torch.training.network import create_network

CHECKPOINT_KEY = "aircraft_torch"
CHECKPOINT_FORMAT = 1


class Predictor:
    """A trained network with its classes and its preprocessing, from the checkpoint alone.

    Attributes:
        hierarchy: the classes.
        synthetic: whether it was trained on the drawn demo set.
    """

    def __init__(self, checkpoint: PathLike, device: torch.device | str = "cpu") -> None:
        try:
            stored = torch.load(checkpoint, map_location="cpu", weights_only=True)
            about = stored[CHECKPOINT_KEY]
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError):
            raise InputError(f"{checkpoint} is not a whole checkpoint of aircraft-torch train") from None
        if about["format"] > CHECKPOINT_FORMAT:
            raise InputError(f"{checkpoint} was written by a newer aircraft_torch: upgrade to read it")
        self.hierarchy, self.synthetic, self.device = (
            Hierarchy(**about["hierarchy"]),
            about["synthetic"],
            torch.device(device),
        )
        self.preprocessing = Preprocessing(**about["preprocessing"])
        self.network = create_network(about["arch"], len(self.hierarchy.classes("variant")))
        self.network.load_state_dict(
            {key.removeprefix("network."): value for key, value in stored["state_dict"].items()}
        )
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
        """For each photograph and level, the `top` likeliest names with their probabilities, likeliest first.

        A family's or manufacturer's probability is the sum of its variants'.
        """
        if top < 1:
            raise InputError(f"top must be at least 1, not {top}")
        scores = self.probabilities(paths, remove_banner)
        results: list[dict[str, dict[str, float]]] = [{} for _ in paths]
        for level in LEVELS:
            names = self.hierarchy.classes(level)
            summed = scores.new_zeros(len(paths), len(names)).index_add_(
                1, self.hierarchy.parents("variant", level), scores
            )
            values, order = (table[:, :top].tolist() for table in summed.sort(descending=True, stable=True))
            for result, some, chances in zip(results, order, values, strict=True):
                result[level] = {names[i]: chance for i, chance in zip(some, chances, strict=True)}
        return results
