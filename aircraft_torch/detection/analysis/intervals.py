"""Confidence intervals for each size level's mAP, and for its difference between two models.

The variance comes from scoring random halves of the images. That is the delete-d jackknife with d = n / 2,
which needs no scaling. The bootstrap gives too little variance where classes are rare. The copies of a source
image are kept or left out together.
"""

from functools import cached_property

import torch
from torch import Tensor
from tqdm import tqdm

from aircraft_torch.detection.analysis.sources import Sources
from aircraft_torch.detection.engine.average_precision import Curves, Scores
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.engine.resampling import Resampler
from aircraft_torch.detection.geometry.chunks import map_on
from aircraft_torch.errors import InputError
from aircraft_torch.utils.statistics import MIN_IMAGES, effective_count, student_quantile, wilson_bounds
from aircraft_torch.utils.tensors import take_columns

_BATCHES_PER_UPDATE = 16  # of the progress bar


class Jackknife:
    """Resamples one model's matches. All results are `[L]` tensors on the CPU."""

    def __init__(self, matches: Matches, scores: Scores) -> None:
        self._matches = matches
        self._sources = Sources.of_matches(matches)
        self._class_sizes = scores.objects[:, 0]
        self._class_weights = 1 if scores.class_weights is None else scores.class_weights[:, 0]
        self._halves: dict[tuple[int, int], Tensor] = {}
        self.mean_ap = scores.mean_ap.cpu()

    def interval(self, resamples: int, confidence: float, seed: int) -> tuple[Tensor, Tensor]:
        """Wilson's interval, for as many trials as would give a share this variance."""
        variance = _variance(self._score_halves(resamples, seed))
        spread = self.mean_ap * (1 - self.mean_ap)
        has_varied = (variance > 1e-20) & (spread > 1e-12)
        trials = torch.where(has_varied, spread / variance, self.effective_images)
        return wilson_bounds(self.mean_ap, trials, self._quantile(confidence, resamples))

    def paired_interval(
        self, baseline: "Jackknife", resamples: int, confidence: float, seed: int
    ) -> tuple[Tensor, Tensor]:
        """Student's interval for this model's mAP less the baseline's, from the same halves of both."""
        differences = self._score_halves(resamples, seed) - baseline._score_halves(resamples, seed)
        variance = _variance(differences)
        # Two models may agree on a level's few objects by luck. As Bonett and Price do for paired proportions, add two
        # objects on which they disagree, unless they agree at every level. Each is worth its share of the better score.
        if differences.nan_to_num().any():
            better = torch.maximum(self.mean_ap, baseline.mean_ap)
            objects = self._effective_count(self._sources.of_object, len(self._matches.gt))
            variance += 2 * (torch.where(better > 0, better, 1) / objects) ** 2
        reach = self._quantile(confidence, resamples) * variance.sqrt()
        difference = self.mean_ap - baseline.mean_ap
        return (difference - reach).clamp(min=-1), (difference + reach).clamp(max=1)

    @cached_property
    def effective_images(self) -> Tensor:
        """How many source images of equal weight each level's objects amount to."""
        return self._effective_count(self._sources.of_image[self._matches.gt.image.long()], self._sources.images)

    def _effective_count(self, group: Tensor, groups: int) -> Tensor:
        """The same for any groups, given the `[G]` group of each object."""
        weights = self._object_weights.cpu()  # a GPU would add them in another order in each run
        return effective_count(weights.new_zeros(len(weights), groups).index_add_(1, group.cpu(), weights))

    @property
    def _object_weights(self) -> Tensor:
        """`[L, G]`. The objects of a class at a level share that class's weight in mAP."""
        by_class = self._class_weights / self._class_sizes.clamp(min=1).double()
        return self._matches.gt_in_level * by_class[:, self._matches.gt.label]

    def _quantile(self, confidence: float, resamples: int) -> Tensor:
        """How many standard errors an interval reaches. NaN where the images are too few for one."""
        degrees_of_freedom = 1 / (1 / (self.effective_images - 1) + 1 / (resamples - 1))
        quantile = student_quantile(confidence, degrees_of_freedom)
        return quantile.masked_fill(self.effective_images < MIN_IMAGES, torch.nan)

    @torch.inference_mode()
    def _score_halves(self, resamples: int, seed: int) -> Tensor:
        """`[resamples, L]` mAP. The halves are the same on every device."""
        if resamples < 2:
            raise InputError(f"an interval needs at least 2 resamples, not {resamples}")
        if (resamples, seed) not in self._halves:
            generator = torch.Generator().manual_seed(seed)
            resampler = Resampler(Curves(self._matches))
            per_update = _BATCHES_PER_UPDATE * resampler.batch_size
            samples = []
            with tqdm(desc="Resampling", total=resamples, unit="resample", delay=1, leave=False) as progress:
                for done in range(0, resamples, per_update):
                    is_kept = self._draw_halves(min(per_update, resamples - done), generator)
                    samples.append(_score_subsets(resampler, is_kept))
                    progress.update(len(is_kept))
            self._halves[resamples, seed] = torch.cat(samples)
        return self._halves[resamples, seed]

    def _draw_halves(self, count: int, generator: torch.Generator) -> Tensor:
        """`[count, images]` bools on the matches' device."""
        images = self._sources.images
        halves = [torch.randperm(images, generator=generator, device="cpu") < images // 2 for _ in range(count)]
        return take_columns(torch.stack(halves).to(self._sources.of_image.device), self._sources.of_image)


def _score_subsets(resampler: Resampler, is_kept: Tensor) -> Tensor:
    """`[R, L]` mAP on the CPU. A batch is too small to be split between threads, so each thread takes its own."""
    batches = is_kept.split(resampler.batch_size)
    return torch.cat(map_on(is_kept.device, resampler.mean_ap, batches)).cpu()


def _variance(samples: Tensor) -> Tensor:
    """The variance of each column, without its NaNs."""
    squares = (samples - samples.nanmean(0)).square()
    return squares.nansum(0) / (squares.isfinite().sum(0) - 1)
