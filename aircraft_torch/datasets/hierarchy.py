"""Variants, their families, and the families' manufacturers."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from aircraft_torch.errors import InputError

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

    def roll_up(self, scores: Tensor, fine: str, coarse: str) -> Tensor:
        """Turn `[..., fine]` scores into `[..., coarse]`: each class takes the highest score among its children."""
        parents = self.parents(fine, coarse)
        if scores.shape[-1:] != parents.shape:
            raise InputError(f"scores need {len(parents)} columns, one for each {fine}, not shape {list(scores.shape)}")
        return highest_of_children(scores, parents.to(scores.device), len(self._classes[coarse]))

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
