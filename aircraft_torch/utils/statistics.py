"""Confidence intervals."""

from statistics import NormalDist

import torch
from torch import Tensor

from aircraft_torch.errors import InputError

# With fewer images than this, counted by `effective_count`, no interval is given.
MIN_IMAGES = 10


def check_confidence(confidence: float) -> None:
    """Refuse a confidence level that is not a probability."""
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, not {confidence!r}")


def _normal_quantile(confidence: float) -> float:
    check_confidence(confidence)
    return NormalDist().inv_cdf((1 + confidence) / 2)


def student_quantile(confidence: float, degrees_of_freedom: Tensor) -> Tensor:
    """How many standard errors a two-sided interval reaches, by the Cornish-Fisher series for Student's t."""
    z = _normal_quantile(confidence)
    first = (z**3 + z) / 4
    second = (5 * z**5 + 16 * z**3 + 3 * z) / 96
    return z + first / degrees_of_freedom + second / degrees_of_freedom**2


def effective_count(weights: Tensor) -> Tensor:
    """How many equal weights `[..., N]` weights amount to (Kish). One dominant weight makes it about 1."""
    weights = weights.double()
    return (weights.sum(-1).square() / weights.square().sum(-1)).nan_to_num().round(decimals=6)


def wilson_interval(share: Tensor, count: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """Wilson's score interval for a share of `count` trials. Unlike the normal one, it has a width at 0 and at 1."""
    return wilson_bounds(share, count.double(), _normal_quantile(confidence))


def wilson_bounds(share: Tensor, count: Tensor, quantile: Tensor | float) -> tuple[Tensor, Tensor]:
    """The same interval, given how many standard errors it reaches."""
    pull = quantile**2 / count
    centre = share + pull / 2
    half_width = (pull * (share * (1 - share) + pull / 4)).sqrt()
    low = torch.minimum((centre - half_width) / (1 + pull), share)
    high = torch.maximum((centre + half_width) / (1 + pull), share)
    return low.clamp(min=0), high.clamp(max=1)


def class_mean_interval(shares: Tensor, counts: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """An interval for the mean of `[C]` shares of `counts` trials each. Classes without trials are left out.

    It is Wilson's, for as many trials as would give a single share the variance that this mean has.
    """
    shares = shares[counts > 0]
    counts = counts[counts > 0].double()
    mean = shares.mean()
    classes = shares.shape[0]
    variance = torch.where(counts > 1, shares * (1 - shares) / (counts - 1), mean * (1 - mean)).sum() / classes**2
    trials = torch.where(variance > 0, mean * (1 - mean) / variance, classes**2 / counts.reciprocal().sum())
    return wilson_interval(mean, trials, confidence)
