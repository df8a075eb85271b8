"""Confidence intervals."""

from collections.abc import Iterator
from statistics import NormalDist

import torch
from torch import Tensor

from aircraft_torch.errors import InputError

# Resampling shows about a third of the bias of interpolated AP. Found by simulation; benchmarks/coverage.py checks it.
_BIAS_PER_SHIFT = 3


def _normal_quantile(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, not {confidence!r}")
    return NormalDist().inv_cdf((1 + confidence) / 2)


def wilson_interval(share: Tensor, count: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """Wilson's score interval for a share of `count` trials. Unlike the normal one, it has a width at 0 and at 1."""
    pull = _normal_quantile(confidence) ** 2 / count.double()
    centre, half = share + pull / 2, (pull * (share * (1 - share) + pull / 4)).sqrt()
    return ((centre - half) / (1 + pull)).clamp(min=0), ((centre + half) / (1 + pull)).clamp(max=1)


def class_mean_interval(shares: Tensor, counts: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """An interval for the mean of `[C]` shares of `counts` trials each. Classes without trials are left out.

    It is Wilson's, for as many trials as would give a single share the variance that this mean has.
    """
    shares, counts = shares[counts > 0], counts[counts > 0].double()
    mean, classes = shares.mean(), shares.shape[0]
    variance = torch.where(counts > 1, shares * (1 - shares) / (counts - 1), mean * (1 - mean)).sum() / classes**2
    trials = torch.where(variance > 0, mean * (1 - mean) / variance, classes**2 / counts.reciprocal().sum())
    return wilson_interval(mean, trials, confidence)


def resampling_weights(images: int, resamples: int, seed: int, device: torch.device) -> Iterator[Tensor]:
    """For each resample, how often it draws each image (int32). The draws are the same on every device."""
    if resamples < 2:
        raise InputError(f"an interval needs at least 2 resamples, not {resamples}")
    generator = torch.Generator().manual_seed(seed)
    for _ in range(resamples):
        draws = torch.randint(max(images, 1), (images,), generator=generator, device="cpu")
        yield torch.bincount(draws, minlength=images).to(device, torch.int32)


def bootstrap_interval(estimate: Tensor, samples: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """An interval for `[K]` mAPs, or differences of them, from `[resamples, K]` resampled values, which may be NaN.

    AP flatters a class with few objects, and a resample, which has fewer distinct ones, flatters it
    more. The plain percentile interval adds the two biases. So the percentiles are centred on the
    estimate, and the end that the bias points away from is moved out by the estimate's own bias.
    """
    tail, shift = 1 - NormalDist().cdf(_normal_quantile(confidence)), samples.nanmean(0) - estimate
    low, high = samples.nanquantile(tail, dim=0) - shift, samples.nanquantile(1 - tail, dim=0) - shift
    return low - _BIAS_PER_SHIFT * shift.clamp(min=0), high - _BIAS_PER_SHIFT * shift.clamp(max=0)
