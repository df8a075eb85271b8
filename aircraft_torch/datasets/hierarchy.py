"""Variants, their families, and the families' manufacturers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from aircraft_torch.datasets.full_names import full_name, short_manufacturer
from aircraft_torch.errors import InputError
from aircraft_torch.utils.tensors import send

LEVELS = ("variant", "family", "manufacturer")


def check_level(level: str) -> str:
    """Return `level` if it is one of `LEVELS`."""
    if level not in LEVELS:
        raise InputError(f"the hierarchy level must be one of {', '.join(LEVELS)}, not {level!r}")
    return level


def highest_of_children(scores: Tensor, parents: Tensor, coarse_classes: int) -> Tensor:
    """`[..., fine]` scores to `[..., coarse]`. NaN is no score, and a class with no scored child gets -inf."""
    scores = without_nan(scores)
    best = scores.new_full((*scores.shape[:-1], coarse_classes), -torch.inf)
    return best.scatter_reduce(-1, parents.expand_as(scores), scores, "amax")


def sum_of_children(scores: Tensor, parents: Tensor, coarse_classes: int) -> Tensor:
    """As `highest_of_children`, but each class takes the sum of its children's scores. The host reads `parents`."""
    scores = without_nan(scores)
    on_device = send(parents.tolist(), scores.device)
    sums = _add_up(_widened(scores).masked_fill(scores.isneginf(), 0), parents, coarse_classes)
    is_unscored = highest_of_children(scores.detach(), on_device, coarse_classes).isneginf()
    return sums.masked_fill(is_unscored, -torch.inf).to(scores.dtype)


def logsumexp_of_children(scores: Tensor, parents: Tensor, coarse_classes: int) -> Tensor:
    """As `sum_of_children`, but each class takes the logarithm of the sum of its children's exponentials."""
    scores = without_nan(scores)
    on_device = send(parents.tolist(), scores.device)
    highest = _widened(highest_of_children(scores.detach(), on_device, coarse_classes))
    is_unscored = highest.isneginf()
    shift = highest.nan_to_num(posinf=0, neginf=0)  # each class has its own, so that no sum overflows or becomes 0
    sums = _add_up((_widened(scores) - shift.index_select(-1, on_device)).exp(), parents, coarse_classes)
    logarithms = sums.masked_fill(is_unscored, 1).log() + shift  # the gradient of log(0) would spread NaN
    return logarithms.masked_fill(is_unscored, -torch.inf).to(scores.dtype)


def _add_up(values: Tensor, parents: Tensor, coarse_classes: int) -> Tensor:
    """The sum of each class's children, which is the same to the last bit in every call."""
    rows = values.shape[:-1]
    if values.is_cpu:
        return values.new_zeros(*rows, coarse_classes).index_add(-1, parents.cpu(), values)
    # On a GPU, `index_add` adds in the order in which its threads arrive. So each child gets a slot of its own in a
    # table of zeros with a column for each parent, and the columns are summed. On the CPU that is slower.
    children = [0] * coarse_classes
    slots = []
    for parent in parents.tolist():
        slots.append(children[parent] * coarse_classes + parent)
        children[parent] += 1
    most_children = max(children)
    table = values.new_zeros(*rows, most_children * coarse_classes).index_copy_(-1, send(slots, values.device), values)
    return table.unflatten(-1, (most_children, coarse_classes)).sum(-2)


def _widened(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


_SUMS = {"sum": sum_of_children, "logsumexp": logsumexp_of_children}
_REDUCTIONS = ("max", *_SUMS)


def without_nan(scores: Tensor) -> Tensor:
    """Floating-point scores in which -inf is the only way to say "no score"."""
    if not scores.is_floating_point():
        return scores.double()
    return scores.nan_to_num(-torch.inf, torch.inf, -torch.inf)


class Hierarchy:
    """The class names at each hierarchy level, and which class belongs to which.

    Args:
        classes: the names at each of the three hierarchy levels.
        family_of: each variant's family, as an index.
        manufacturer_of: each family's manufacturer, as an index.

    >>> names = {"variant": ["A319", "A320", "A380"], "family": ["A320", "A380"], "manufacturer": ["Airbus"]}
    >>> hierarchy = Hierarchy(names, family_of=[0, 0, 1], manufacturer_of=[0, 0])
    >>> hierarchy.roll_up(torch.tensor([1.0, 3.0, 2.0]), "variant", "family").tolist()
    [3.0, 2.0]
    >>> hierarchy.full_names("family")
    ['Airbus A320', 'Airbus A380']
    """

    def __init__(
        self, classes: Mapping[str, Sequence[str]], family_of: Sequence[int], manufacturer_of: Sequence[int]
    ) -> None:
        self._classes = {level: list(classes[level]) for level in LEVELS}
        self._steps = [[int(parent) for parent in step] for step in (family_of, manufacturer_of)]
        for fine, coarse, step in zip(LEVELS, LEVELS[1:], self._steps, strict=False):
            if len(step) != len(self._classes[fine]) or not all(0 <= p < len(self._classes[coarse]) for p in step):
                raise InputError(f"each {fine} needs the index of one {coarse}")

    def classes(self, level: str) -> list[str]:
        """The names at a hierarchy level, in class order."""
        return list(self._classes[check_level(level)])

    def full_names(self, level: str) -> list[str]:
        """The names at a hierarchy level as one would say them, such as "Boeing 737-700", for prompts."""
        manufacturers = self._classes["manufacturer"]
        if level == "manufacturer":
            return [short_manufacturer(name) for name in manufacturers]
        parents = self.parents(level, "manufacturer").tolist()
        return [
            full_name(manufacturers[parent], name) for parent, name in zip(parents, self._classes[level], strict=True)
        ]

    def parents(self, fine: str, coarse: str) -> Tensor:
        """For each class of the `fine` level, the index of its class at the `coarse` level (int64)."""
        low = LEVELS.index(check_level(fine))
        high = LEVELS.index(check_level(coarse))
        if low > high:
            raise InputError(f"a {fine} has no single {coarse}: give the finer level first")
        parents = list(range(len(self._classes[fine])))
        for step in self._steps[low:high]:
            parents = [step[parent] for parent in parents]
        return torch.tensor(parents, dtype=torch.int64)

    def roll_up(self, scores: Tensor, fine: str, coarse: str, reduce: str = "max") -> Tensor:
        """Turn `[..., fine]` scores into `[..., coarse]`, in a way that gradients pass through.

        Args:
            scores: NaN and -inf are no score, and a class with no scored child gets -inf.
            fine: the hierarchy level of the scores.
            coarse: that of the result.
            reduce: what a class takes of its children: `"max"`, as the official score does; `"sum"`, for
                probabilities; or `"logsumexp"`, for logits.
        """
        if reduce not in _REDUCTIONS:
            raise InputError(f"reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
        if not isinstance(scores, Tensor):
            raise InputError(f"scores must be a tensor, not {type(scores).__name__}: use torch.as_tensor")
        parents = self.parents(fine, coarse)
        if scores.shape[-1:] != parents.shape:
            raise InputError(f"scores need {len(parents)} columns, one for each {fine}, not shape {list(scores.shape)}")
        coarse_classes = len(self._classes[coarse])
        if reduce == "max":
            return highest_of_children(scores, send(parents.tolist(), scores.device), coarse_classes)
        return _SUMS[reduce](scores, parents, coarse_classes)

    def order(self, level: str) -> list[int]:
        """The classes of a hierarchy level, with those of one manufacturer, and then of one family, side by side."""
        lineages = [self.parents(level, coarse).tolist() for coarse in reversed(LEVELS[LEVELS.index(level) :])]
        return [lineage[-1] for lineage in sorted(zip(*lineages, strict=True))]

    def to_dict(self) -> dict[str, object]:
        """Plain data, such that `Hierarchy(**data)` is this hierarchy."""
        return {"classes": self._classes, "family_of": self._steps[0], "manufacturer_of": self._steps[1]}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hierarchy) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(repr(self.to_dict()))

    def __repr__(self) -> str:
        return f"Hierarchy({', '.join(f'{level}: {len(names)}' for level, names in self._classes.items())})"
