"""Labels that remember which rows a transform has kept.

`SanitizeBoundingBoxes` filters boxes and labels, but no other column of a target. It does so by `labels[mask]`, which
this class observes. Row numbers cannot travel inside the labels' values, since a user's transform may read those.
`test_ids_stay_with_the_boxes_that_survive_a_crop` fails if torchvision ever filters labels in another way.
"""

from typing import Any

from torch import Tensor


class TrackedLabels(Tensor):
    """`[N]` labels with their original `rows`. Any operation but indexing gives a plain tensor."""

    rows: Tensor

    @classmethod
    def track(cls, labels: Tensor, rows: Tensor) -> "TrackedLabels":
        """Attach row numbers to labels."""
        tracked = labels.as_subclass(cls)
        tracked.rows = rows
        return tracked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Tensor.__torch_function__(func, (), args, kwargs)

    def __getitem__(self, index: Any) -> Tensor:
        labels = self.as_subclass(Tensor)[index]
        return self.track(labels, self.rows[index]) if labels.dim() == 1 else labels
