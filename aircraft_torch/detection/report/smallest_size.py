"""How small an object a detector sees, as tables and a sentence, at one confidence threshold."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from aircraft_torch.detection.analysis.size_bins import (
    MIN_OBJECTS,
    SizedObjects,
    correlation_within_images,
    split_into_bins,
)
from aircraft_torch.detection.analysis.size_limits import LimitIntervals, SeenRange, bootstrap_limits, find_seen_range
from aircraft_torch.errors import InputError
from aircraft_torch.rendering.table import Exact, Table, counted, percent, pixel_area
from aircraft_torch.utils.statistics import MIN_IMAGES, check_confidence, effective_count, wilson_interval

_UNBOUNDED = LimitIntervals((None, None), (None, None))


class SizeRecall:
    """Recall by size for some objects, and the sizes between which it reaches a target.

    Args:
        objects: those of all classes, or of one.
        score: the confidence threshold at which they were found.
        target: the recall that counts as seeing.
        confidence: of the tests and the intervals.
    """

    def __init__(self, objects: SizedObjects, score: Exact, target: float, confidence: float) -> None:
        if not 0 < target <= 1:
            raise InputError(f"recall must be above 0 and at most 1, not {target!r}")
        check_confidence(confidence)
        self.objects = objects
        self.score = score
        self.target = target
        self.confidence = confidence
        self.at_threshold = "at any confidence" if score == -math.inf else f"at a confidence threshold of {score.text}"
        self.enough_objects = objects.total >= MIN_OBJECTS

    @cached_property
    def seen(self) -> SeenRange | None:
        """The objects whose sizes the detector sees, if there are any."""
        return find_seen_range(self.objects, self.target, self.confidence) if self.enough_objects else None

    def of_class(self, label: int) -> "SizeRecall":
        """The same for the objects of one class."""
        return SizeRecall(self.objects.select(self.objects.label == label), self.score, self.target, self.confidence)

    @property
    def lower_limit(self) -> int | None:
        """The smallest size that is seen, if smaller objects clearly are not."""
        return int(self.objects.pixels[self.seen.start]) if self.seen and self.seen.start else None

    @property
    def upper_limit(self) -> int | None:
        """The largest size that is seen, if larger objects clearly are not."""
        has_limit = self.seen and self.seen.stop < self.objects.total
        return int(self.objects.pixels[self.seen.stop - 1]) if self.seen and has_limit else None

    @cached_property
    def _smallest_found(self) -> int:
        return int(self.objects.pixels[self.objects.found.argmax()])

    @cached_property
    def _enough_images(self) -> bool:
        return bool(effective_count(torch.from_numpy(self.objects.objects_per_image())) >= MIN_IMAGES)

    @cached_property
    def _intervals(self) -> LimitIntervals:
        if self.seen is None or not self._enough_images:
            return _UNBOUNDED
        return bootstrap_limits(self.objects, self.seen, self.target, self.confidence)

    def by_size(self) -> Table:
        """Recall in bins that do not reach across a limit, each with its interval."""
        cuts = [self.seen.start, self.seen.stop] if self.seen else []
        bins = split_into_bins(self.objects, cuts) if self.enough_objects else []
        correlation = correlation_within_images(bins)
        recall = torch.tensor([some.found.mean() for some in bins], dtype=torch.float64, device="cpu")
        evidence = recall.new_tensor([some.independent_objects(correlation) for some in bins])
        low, high = wilson_interval(recall, evidence if self._enough_images else evidence * math.nan, self.confidence)
        columns: dict[str, Any] = {
            "from_pixels": [int(some.pixels[0]) for some in bins],
            "median_pixels": [int(some.pixels[some.total // 2]) for some in bins],
            "to_pixels": [int(some.pixels[-1]) for some in bins],
            "objects": [some.total for some in bins],
            "found": [int(some.found.sum()) for some in bins],
            "recall": recall,
            "low": low,
            "high": high,
        }
        title = f"Recall by object area in pixels {self.at_threshold}"
        if not bins:
            return Table(title, columns, f"Too few objects: it takes {MIN_OBJECTS}.")
        if not self._enough_images:
            return Table(title, columns, "There are too few images for intervals.")
        return Table(f"{title}, with {percent(self.confidence)} intervals", columns)

    def row(self) -> dict[str, Any]:
        """The limits, as a row of `smallest_sizes`."""
        if self.seen is None:
            verdict = "not reached" if self.enough_objects else "too few objects"
        else:
            verdict = "holds at every size" if self.lower_limit is None and self.upper_limit is None else "reached"
        low, high = self._intervals.lower_limit
        upper_low, upper_high = (None, None) if self.upper_limit is None else self._intervals.upper_limit
        pixels = self.lower_limit if self.seen is None or self.seen.start else self._smallest_found
        return {
            "objects": self.objects.total,
            "pixels": pixels,
            "sure_pixels": high,
            "verdict": verdict,
            "low_pixels": None if self.lower_limit is None else low,
            "upper_pixels": self.upper_limit,
            "upper_sure_pixels": upper_low,
            "upper_high_pixels": upper_high,
        }

    def in_words(self) -> str:
        """The limits and how sure they are, or why there are none."""
        if not self.enough_objects:
            objects = counted(self.objects.total, "objects")
            return f"With {objects} there are too few to say how small an object this detector sees."
        target = percent(self.target)
        if self.seen is None:
            found = self._found_among(0, self.objects.total)
            return f"Recall {self.at_threshold} does not clearly reach {target} at any size: {found}."

        if self.lower_limit is None and self.upper_limit is None:
            found = self._found_among(0, self.objects.total)
            sentences = [f"No size limit was found: recall {self.at_threshold} reaches {target} overall ({found})."]
        else:
            sentences = [f"Recall {self.at_threshold} reaches {target} for objects {self._limits_in_words()}."]
        if self.lower_limit is None:
            sentences.append(self._below_no_limit(self.seen))
        if not self._enough_images:
            sentences.append("There are too few images for an interval.")
        return " ".join(sentences)

    def _found_among(self, start: int, stop: int) -> str:
        return f"it finds {self.objects.found[start:stop].sum():,} of {counted(stop - start, 'objects')}"

    def _limits_in_words(self) -> str:
        limits = []
        if self.lower_limit is not None:
            low, high = self._intervals.lower_limit
            # The limit may lie a little below the smallest object that was found, but nothing shows that it does.
            shown_low = low if low is not None and low >= self._smallest_found else None
            limits.append(f"down to an area of {pixel_area(self.lower_limit)}{self._interval(shown_low, high)}")
        if self.upper_limit is not None:
            limits.append(f"up to an area of {pixel_area(self.upper_limit)}{self._interval(*self._intervals[1])}")
        return " and ".join(limits)

    def _interval(self, low: int | None, high: int | None) -> str:
        if not self._enough_images:
            return ""
        if low is None:
            span = "unbounded" if high is None else f"at most {high:,}"
        else:
            span = f"at least {low:,}" if high is None else f"{low:,} to {high:,}"
        return f" [{percent(self.confidence)} interval: {span}]"

    def _below_no_limit(self, seen: SeenRange) -> str:
        """Without a lower limit, say how far down the evidence goes."""
        text = f"The smallest object that was found has an area of {pixel_area(self._smallest_found)}."
        doubtful = seen.best_run[0]
        if doubtful < 3:
            return text
        below = pixel_area(int(self.objects.pixels[doubtful]))
        return f"{text} Below {below} {self._found_among(0, doubtful)}, which is too little evidence of a lower limit."


def smallest_sizes(overall: SizeRecall, class_names: Mapping[int, str]) -> Table:
    """A row for all objects, then one for each class that has any, the commonest first."""
    rows = [{"class": "all", **overall.row()}]
    for label in np.unique(overall.objects.label).tolist():
        rows.append({"class": class_names[label], **overall.of_class(label).row()})
    rows.sort(key=lambda row: -row["objects"])
    title = f"Smallest object area in pixels at which recall reaches {percent(overall.target)} {overall.at_threshold}"
    note = (
        f"The {percent(overall.confidence)} interval runs from 'low pixels' to 'sure pixels'. Where no lower limit was "
        "found, 'pixels' is the smallest object that was found. The 'upper' columns give a limit for large objects."
    )
    return Table.of_rows(title, list(rows[0]), rows, note)
