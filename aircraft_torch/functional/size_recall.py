"""Recall against the objects' own pixel count."""

from typing import NamedTuple

import torch
from torch import Tensor

from aircraft_torch.functional.segments import running_total

MIN_OBJECTS = 20
_MIN_SPAN = 2**0.5


class SizeBins(NamedTuple):
    """Objects in bins of rising size."""

    smallest: Tensor
    median: Tensor
    largest: Tensor
    objects: Tensor
    found: Tensor

    @property
    def recall(self) -> Tensor:
        """The share that was found in each bin."""
        return self.found.double() / self.objects


def bin_by_size(pixels: Tensor, found: Tensor) -> SizeBins:
    """Each bin spans a factor of √2 in size, or as much more as it takes to hold enough objects.

    Enough is a fifteenth of them, but at least `MIN_OBJECTS` and at most 100: thinner bins would dip
    by chance. Objects of one size share a bin. Fewer than `MIN_OBJECTS` in all give no bins.
    """
    pixels, order = pixels.round().cpu().sort()
    cuts, enough = [pixels.shape[0]], min(max(pixels.shape[0] // 15, MIN_OBJECTS), 100)
    while cuts[-1] >= enough:
        low = torch.minimum(pixels[cuts[-1] - 1] / _MIN_SPAN, pixels[cuts[-1] - enough])
        start = int(torch.searchsorted(pixels, low))
        cuts.append(start if start >= enough else 0)
    edges = torch.tensor(cuts[::-1], device="cpu")
    starts, ends, hits = edges[:-1], edges[1:], running_total(found.cpu()[order])
    return SizeBins(pixels[starts], pixels[(starts + ends) // 2], pixels[ends - 1], edges.diff(), hits[edges].diff())


def first_lasting_bin(values: Tensor, target: float) -> int | None:
    """The first bin from which every value is at least `target`; None if not even the last one is."""
    lasting = int((values >= target).flip(0).long().cumprod(0).sum())
    return values.shape[0] - lasting if lasting else None
