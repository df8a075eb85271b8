"""timm networks with a head for our classes."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import nn

from aircraft_torch.errors import InputError, needs_extra

with needs_extra("train"):
    import timm
    from safetensors import SafetensorError


def create_network(arch: str, classes: int, pretrained: bool = False, weights: str | None = None) -> nn.Module:
    """A channels-last network. Its weights are random, the hub's, or a local file's; the head is new either way."""
    if weights is not None and not Path(weights).is_file():
        raise InputError(f"the weights file {weights} does not exist")
    source = None if weights is None else {"file": weights}
    try:
        network: Any = timm.create_model(
            arch, pretrained or weights is not None, pretrained_cfg_overlay=source, num_classes=classes
        )
    except (RuntimeError, OSError, UnpicklingError, EOFError, SafetensorError) as error:
        raise InputError(
            f"timm could not make {arch!r} (offline, give its weights as a file): {str(error).partition(chr(10))[0]}"
        ) from error
    return network.to(memory_format=torch.channels_last)
