"""What the engine needs to know about the shapes of objects."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import Tensor

from aircraft_torch.detection.geometry.sweep import Groups, nearby_pairs

Self = TypeVar("Self", bound="Geometry")


@dataclass(frozen=True)
class Geometry(ABC):
    """N shapes. A subclass is a dataclass whose fields are tensors with one row for each shape, or None.

    It has to define `area`, `bounds` and `paired_iou`.
    """

    @abstractmethod
    def area(self) -> Tensor:
        """`[N]` float64. The caller must not change the result."""

    @abstractmethod
    def bounds(self) -> Tensor:
        """`[N, 4]`: x1, y1, x2, y2 of the upright box around each shape."""

    @abstractmethod
    def paired_iou(self: Self, gt: Self, is_crowd: Tensor) -> Tensor:
        """`[N]` float64: the IoU of each of these predictions with the ground-truth shape in the same row.

        Where `is_crowd` holds, the intersection is divided by the prediction's area alone.
        """

    def candidates(self: Self, gt: Self, groups: Groups, min_iou: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Chunks of (prediction rows, ground-truth rows) that include every pair of one group with `min_iou`."""
        gt_bounds = gt.bounds().double()
        gt_sides = gt_bounds[:, 2:] - gt_bounds[:, :2]
        return nearby_pairs(self.bounds(), gt_bounds, self.search_window(gt_sides, min_iou), groups)

    def search_window(self, gt_sides: Tensor, min_iou: float) -> Tensor:
        """`[G, 2]`: the width and height of a window around each object that holds the centres of its candidates.

        Any shapes can overlap only if their bounds do. A subclass may know a smaller window.
        """
        bounds = self.bounds().double()
        return gt_sides + (bounds[:, 2:] - bounds[:, :2]).amax(0)

    def sides(self) -> tuple[Tensor, Tensor]:
        """The `[N]` widths and heights of the bounds."""
        x1, y1, x2, y2 = self.bounds().unbind(1)
        return x2 - x1, y2 - y1

    def select(self: Self, rows: Tensor | slice) -> Self:
        """The shapes at some rows."""
        return self.apply(lambda field: field[rows] if isinstance(rows, slice) else field.index_select(0, rows))

    def apply(self: Self, function: Callable[[Tensor], Tensor]) -> Self:
        """A copy in which each tensor is replaced by a function of it."""
        return replace(self, **{name: function(field) for name, field in vars(self).items() if field is not None})
