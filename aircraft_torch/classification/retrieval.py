"""Each class's ranking of the images, scored as FGVC-Aircraft's `evaluation.m` scores it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Retrieval(NamedTuple):
    """`[C, 1 + N]` curves, which start before the first image and are NaN past the last scored one; `[C]` scores."""

    precision: Tensor
    recall: Tensor  # the same as the true positive rate
    true_negative_rate: Tensor
    ap: Tensor
    equal_error_rate: Tensor


def score_retrieval(scores: Tensor, target: Tensor) -> Retrieval:
    """From `[N, C]` scores, where -inf is no score. Equal scores stay in the order of the images.

    Rates divide by all of a class's positives and negatives, scored or not.
    """
    ranked, order = scores.T.contiguous().sort(dim=1, descending=True, stable=True)
    scored = ~ranked.isneginf()
    is_true = target[order] == torch.arange(scores.shape[1], device=scores.device)[:, None]
    positives = is_true.sum(1, keepdim=True)
    negatives = scores.shape[0] - positives
    tp, fp = (pad((kind & scored).cumsum(1), (1, 0)) for kind in (is_true, ~is_true))
    precision = (tp.double() / (tp + fp)).nan_to_num_(1.0)
    tpr = tp.double() / positives
    tnr = (negatives - fp).double() / negatives
    ap = (precision[:, 1:] * (is_true & scored)).sum(1) / positives[:, 0]

    # The equal error rate lies just after the last point with TNR > TPR. As TNR - TPR never rises, a count finds it.
    on_curve = pad(scored, (1, 0), value=True)
    end = scored.sum(1, keepdim=True)
    last = (((negatives - fp) * positives > tp * negatives) & on_curve).sum(1, keepdim=True).sub_(1).clamp_(min=0)
    tpr_is_flat = tp.gather(1, last) == tp.gather(1, torch.minimum(last + 1, end))
    rate = 1 - torch.where(tpr_is_flat, tpr.gather(1, last), tnr.gather(1, last))
    rate.masked_fill_((last == end) | (positives * negatives == 0), torch.nan)
    precision, tpr, tnr = (curve.masked_fill(~on_curve, torch.nan) for curve in (precision, tpr, tnr))
    return Retrieval(precision, tpr, tnr, ap, rate[:, 0])
