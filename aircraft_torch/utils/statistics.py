"""Confidence intervals."""

from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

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
    return _wilson(share, count.double(), _normal_quantile(confidence))


def _wilson(share: Tensor, count: Tensor, quantile: Tensor | float) -> tuple[Tensor, Tensor]:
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
    shares, counts = shares[counts > 0], counts[counts > 0].double()
    mean, classes = shares.mean(), shares.shape[0]
    variance = torch.where(counts > 1, shares * (1 - shares) / (counts - 1), mean * (1 - mean)).sum() / classes**2
    trials = torch.where(variance > 0, mean * (1 - mean) / variance, classes**2 / counts.reciprocal().sum())
    return wilson_interval(mean, trials, confidence)


def half_samples(images: int, resamples: int, seed: int, device: torch.device) -> Iterator[Tensor]:
    """For each resample, `[images]` int32 weights that keep a random half. The draws are the same on every device."""
    if resamples < 2:
        raise InputError(f"an interval needs at least 2 resamples, not {resamples}")
    generator = torch.Generator().manual_seed(seed)
    for _ in range(resamples):
        kept = torch.randperm(images, generator=generator, device="cpu") < images // 2
        yield kept.to(device, torch.int32)


class Evidence(NamedTuple):
    """How much data is behind each of `[L]` scores, as an `effective_count`."""

    images: Tensor
    objects: Tensor

    def quantile(self, confidence: float, resamples: int) -> Tensor:
        """How many standard errors an interval reaches. NaN where the images are too few for one."""
        degrees_of_freedom = 1 / (1 / (self.images - 1) + 1 / (resamples - 1))
        return student_quantile(confidence, degrees_of_freedom).masked_fill(self.images < MIN_IMAGES, torch.nan)


def _jackknife_variance(halves: Tensor) -> Tensor:
    """The variance of a score, from its `[resamples, L]` values on random halves of the images.

    This is the delete-d jackknife with d = n / 2 (Shao and Wu, 1989). For a half, no scaling is needed. The
    bootstrap would give too little where classes are rare, since it repeats their few objects.
    """
    squares = (halves - halves.nanmean(0)).square()
    return squares.nansum(0) / (squares.isfinite().sum(0) - 1)


def score_interval(score: Tensor, halves: Tensor, evidence: Evidence, confidence: float) -> tuple[Tensor, Tensor]:
    """Intervals for `[L]` scores in 0…1. Each is Wilson's, for as many trials as have the jackknife's variance."""
    variance = _jackknife_variance(halves)
    spread = score * (1 - score)
    has_varied = (variance > 1e-20) & (spread > 1e-12)
    trials = torch.where(has_varied, spread / variance, evidence.images)
    return _wilson(score, trials, evidence.quantile(confidence, len(halves)))


def difference_interval(
    new: Tensor, old: Tensor, halves: Tensor, evidence: Evidence, confidence: float
) -> tuple[Tensor, Tensor]:
    """Student's intervals for `[L]` differences `new - old` between two models' scores on the same images."""
    variance = _jackknife_variance(halves)
    # Two models may agree on a level's few objects by luck. As Agresti and Min do for paired proportions, add one
    # object on which they disagree, unless they agree at every level. It is worth its share of the better score.
    if halves.nan_to_num().any():
        better = torch.maximum(new, old)
        variance = variance + (torch.where(better > 0, better, 1) / evidence.objects) ** 2
    reach = evidence.quantile(confidence, len(halves)) * variance.sqrt()
    return (new - old - reach).clamp(min=-1), (new - old + reach).clamp(max=1)
