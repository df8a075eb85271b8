"""The settings of a detection evaluation, and the three protocols' defaults."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from aircraft_torch.detection.levels import Level, LevelsArgument, parse_levels
from aircraft_torch.errors import InputError, LimitError

MAX_THRESHOLDS = 100

# pycocotools' own values. The ninth is 0.8999999999999999, which torch.linspace does not give.
_COCO_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
_DEFAULTS: dict[str, tuple[LevelsArgument, list[float], list[int]]] = {
    "pixel": ([64, 256, 1024, 9216], [0.5], []),
    "coco": (
        {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)},
        _COCO_THRESHOLDS,
        [1, 10, 100],
    ),
    "aitod": (
        {"verytiny": (0, 64), "tiny": (64, 256), "small": (256, 1024), "medium": (1024, math.inf)},
        _COCO_THRESHOLDS,
        [1, 100, 1500],
    ),
}


@dataclass(frozen=True)
class Protocol:
    """A protocol's name, with its levels, IoU thresholds and rising caps on detections."""

    name: str
    levels: tuple[Level, ...]
    thresholds: tuple[float, ...]
    caps: tuple[int, ...]

    @classmethod
    def create(
        cls,
        name: str = "pixel",
        levels: LevelsArgument | None = None,
        iou_thresholds: float | Sequence[float] | None = None,
        max_detections: int | Sequence[int] | None = None,
    ) -> "Protocol":
        """Check the arguments, and fill in the protocol's defaults."""
        if name not in _DEFAULTS:
            raise InputError(f"protocol must be one of {', '.join(_DEFAULTS)}, not {name!r}")
        usual_levels, usual_thresholds, usual_caps = _DEFAULTS[name]
        return cls(
            name,
            parse_levels(usual_levels if levels is None else levels),
            _parse_thresholds(usual_thresholds if iou_thresholds is None else iou_thresholds, name),
            tuple(usual_caps) if max_detections is None else _parse_caps(max_detections),
        )

    def __post_init__(self) -> None:
        taken = {"all", *map(str, (*self.headline_thresholds, *self.reported_caps))}
        for level in self.levels:
            if level.name in taken:
                raise InputError(
                    f"the level name {level.name!r} is taken by a threshold, a cap or the whole: rename it"
                )

    @property
    def by_pixels(self) -> bool:
        """Whether the pixel-level rules apply, and not COCO's."""
        return self.name == "pixel"

    @property
    def floors(self) -> list[float]:
        """The least IoU that passes each threshold: "pixel" asks for more than it, COCO for at least as much."""
        return [math.nextafter(t, math.inf) if self.by_pixels else min(t, 1 - 1e-10) for t in self.thresholds]

    def describe_thresholds(self) -> str:
        """The thresholds in a few words."""
        first, count = self.thresholds[0], len(self.thresholds)
        rule = f"IoU {'>' if self.by_pixels else '≥'} {first:g}"
        return rule if count == 1 else f"mean of {count} IoU thresholds, counts at {rule}"

    @property
    def headline_thresholds(self) -> dict[int, int]:
        """Which of `map_50` and `map_75` exist, each with the index of its threshold."""
        return {p: i for p in (50, 75) for i, t in enumerate(self.thresholds) if abs(t - p / 100) < 1e-9}

    @property
    def reported_caps(self) -> tuple[int, ...]:
        """The caps that get a `mar_<cap>` key."""
        return () if self.by_pixels and len(self.caps) == 1 else self.caps


def _listed(values: Any) -> list[Any]:
    """Plain numbers. A float32 becomes the decimal that it was written as: its 0.6 is a little more than 0.6."""
    values = values.cpu().numpy() if isinstance(values, Tensor) else values
    many = isinstance(values, Sequence) and not isinstance(values, str)
    items = list(values) if many else list(values.flat) if isinstance(values, np.ndarray) else [values]
    return [float(str(v)) if isinstance(v, np.floating) else int(v) if isinstance(v, np.integer) else v for v in items]


def _parse_thresholds(values: float | Sequence[float], protocol: str) -> tuple[float, ...]:
    thresholds = _listed(values)
    if len(thresholds) > MAX_THRESHOLDS:
        raise LimitError(f"{len(thresholds):,} IoU thresholds are past the limit of {MAX_THRESHOLDS}")
    useless, span = (1, "0 <= t < 1") if protocol == "pixel" else (0, "0 < t <= 1")
    if not thresholds or not all(isinstance(t, int | float) and 0 <= t <= 1 and t != useless for t in thresholds):
        raise InputError(f"iou_thresholds must be numbers with {span}, not {values!r}")
    if len(set(thresholds)) < len(thresholds):
        raise InputError(f"iou_thresholds holds a value twice: {values!r}")
    return tuple(map(float, thresholds))


def _parse_caps(values: int | Sequence[int]) -> tuple[int, ...]:
    caps = _listed(values)
    if not caps or not all(isinstance(cap, int) and cap > 0 for cap in caps):
        raise InputError(f"max_detections must be a positive integer or a list of them, not {values!r}")
    return tuple(sorted(set(caps)))
