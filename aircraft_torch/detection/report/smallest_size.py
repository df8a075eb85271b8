"""How small an object a detector sees, as tables and a sentence, at one confidence threshold."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from aircraft_torch.detection.analysis.size_bins import (
    MIN_OBJECTS,
    SizedObjects,
    correlation_within_images,
    split_into_bins,
)
from aircraft_torch.detection.analysis.size_limits import (
    Interval,
    SeenSizes,
    Shortfall,
    bootstrap_limits,
    find_seen_sizes,
)
from aircraft_torch.errors import InputError
from aircraft_torch.rendering.progress import with_progress
from aircraft_torch.rendering.table import Exact, Table, counted, percent, pixel_area
from aircraft_torch.utils.statistics import MIN_IMAGES, check_confidence, effective_count, wilson_interval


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
        self._of_class: dict[int, SizeRecall] = {}

    @cached_property
    def seen(self) -> SeenSizes | None:
        """The objects whose sizes the detector sees, if there are any."""
        return find_seen_sizes(self.objects, self.target, self.confidence) if self.enough_objects else None

    def of_class(self, label: int) -> "SizeRecall":
        """The same for the objects of one class. It is kept, since several tables need its resampling."""
        if label not in self._of_class:
            objects = self.objects.select(np.flatnonzero(self.objects.label == label))
            self._of_class[label] = SizeRecall(objects, self.score, self.target, self.confidence)
        return self._of_class[label]

    def _pixels(self, position: int) -> int:
        return int(self.objects.pixels[position])

    @property
    def lower_limit(self) -> int | None:
        """The smallest size that is seen, if smaller objects clearly are not."""
        return self._pixels(self.seen.start) if self.seen and self.seen.below is Shortfall.CLEAR else None

    @property
    def upper_limit(self) -> int | None:
        """The largest size that is seen, if larger objects clearly are not."""
        return self._pixels(self.seen.stop - 1) if self.seen and self.seen.above is Shortfall.CLEAR else None

    @property
    def _smallest_found(self) -> int:
        return self._pixels(int(self.objects.found.argmax()))

    @cached_property
    def _enough_images(self) -> bool:
        return bool(effective_count(torch.from_numpy(self.objects.objects_per_image())) >= MIN_IMAGES)

    @cached_property
    def _intervals(self) -> tuple[Interval, Interval]:
        """Of the lower and the upper limit. Where there are gaps, each is looked for on its own side of them."""
        if self.seen is None or not self._enough_images:
            return (None, None), (None, None)
        runs = self.seen.runs
        low_side = self.objects.between(0, runs[1][0]) if len(runs) > 1 else self.objects
        (low, high), upper = bootstrap_limits(low_side, self.target, self.confidence)
        if len(runs) > 1:
            _, upper = bootstrap_limits(
                self.objects.between(runs[-2][1], self.objects.total), self.target, self.confidence
            )
        # The limit may lie a little below the smallest object that was found, but nothing shows how far.
        return (low if low is not None and low >= self._smallest_found else None, high), upper

    @cached_property
    def _cuts(self) -> list[int]:
        """The ends of the runs that the sentence names."""
        if self.seen is None:
            return []
        first = 1 if self.seen.below is Shortfall.NONE else 0
        last = -1 if self.seen.above is Shortfall.NONE else None
        return list(chain(*self.seen.runs))[first:last]

    def by_size(self) -> Table:
        """Recall in bins that do not reach across a size that the sentence names, each with its interval."""
        bins = split_into_bins(self.objects, self._cuts) if self.enough_objects else []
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

    @property
    def _verdict(self) -> str:
        if self.seen is None:
            return "not reached" if self.enough_objects else "too few objects"
        ends = self.seen.below, self.seen.above
        if Shortfall.CLEAR in ends or len(self.seen.runs) > 1:
            return "reached"
        return "too few objects" if Shortfall.UNCLEAR in ends else "holds at every size"

    def row(self) -> dict[str, Any]:
        """The limits, as a row of `smallest_sizes`."""
        (low, high), upper = self._intervals
        upper_low, upper_high = (None, None) if self.upper_limit is None else upper
        sees_the_smallest = self.seen is not None and self.seen.below is Shortfall.NONE
        return {
            "objects": self.objects.total,
            "pixels": self._smallest_found if sees_the_smallest else self.lower_limit,
            "sure_pixels": high,
            "verdict": self._verdict,
            "low_pixels": None if self.lower_limit is None else low,
            "upper_pixels": self.upper_limit,
            "upper_sure_pixels": upper_low,
            "upper_high_pixels": upper_high,
        }

    def in_words(self) -> str:
        """The limits and how sure they are, or why there are none."""
        total = self.objects.total
        if not self.enough_objects:
            return f"With {counted(total, 'objects')} there are too few to say how small an object this detector sees."
        recall = f"recall {self.at_threshold}"
        target = percent(self.target)
        if self.seen is None:
            sentence = (
                f"{recall.capitalize()} does not clearly reach {target} at any size: {self._found_among(0, total)}."
            )
            return " ".join([sentence, *self._exceptions()])

        if self._verdict == "reached":
            sentences = [f"{recall.capitalize()} reaches {target} for objects {self._limits_in_words(self.seen)}."]
        elif self._verdict == "holds at every size":
            sentences = [f"No size limit was found: {recall} reaches {target} ({self._found_among(0, total)})."]
        else:
            sentences = [f"{recall.capitalize()} reaches {target} at most sizes."]
        if self.seen.below is Shortfall.NONE:
            sentences.append(f"The smallest object that was found has an area of {pixel_area(self._smallest_found)}.")
        if self.seen.below is Shortfall.UNCLEAR:
            sentences.append(self._unclear_end("Below", self.seen.start, 0, self.seen.start))
        if self.seen.above is Shortfall.UNCLEAR:
            sentences.append(self._unclear_end("Above", self.seen.stop - 1, self.seen.stop, total))
        sentences += self._exceptions()
        if not self._enough_images:
            sentences.append("There are too few images for an interval.")
        return " ".join(sentences)

    def _exceptions(self) -> Iterator[str]:
        """The bins whose interval lies on the other side of the target, so that the words agree with the plot."""
        start = 0
        for row in self.by_size():
            # Each cut passes from sizes that are seen to sizes that are not, or back.
            is_seen = self.seen is not None and (bisect_right(self._cuts, start) % 2 == 0) == (
                self.seen.below is Shortfall.NONE
            )
            stop = start + row["objects"]
            if row["high"] < self.target if is_seen else row["low"] > self.target:
                sizes = f"From {row['from_pixels']:,} to {row['to_pixels']:,} pixels"
                yield f"{sizes} {self._found_among(start, stop)}, which in one bin of several may be chance."
            start = stop

    def _found_among(self, start: int, stop: int) -> str:
        return f"it finds {self.objects.found[start:stop].sum():,} of {counted(stop - start, 'objects')}"

    def _unclear_end(self, side: str, edge: int, start: int, stop: int) -> str:
        found = self._found_among(start, stop)
        return f"{side} {pixel_area(self._pixels(edge))} {found}, which is too little evidence to name a limit."

    def _limits_in_words(self, seen: SeenSizes) -> str:
        limits = [
            f"{direction} to an area of {pixel_area(limit)}{self._interval(*interval)}"
            for direction, limit, interval in zip(
                ("down", "up"), (self.lower_limit, self.upper_limit), self._intervals, strict=True
            )
            if limit is not None
        ]
        gaps = [
            f", except from {pixel_area(self._pixels(start))} to {pixel_area(self._pixels(stop - 1))}, "
            f"where {self._found_among(start, stop)}"
            for (_, start), (stop, _) in pairwise(seen.runs)
        ]
        return (" and ".join(limits) or "of most sizes") + "".join(gaps)

    def _interval(self, low: int | None, high: int | None) -> str:
        if not self._enough_images:
            return ""
        if low is None:
            span = "unbounded" if high is None else f"at most {high:,}"
        else:
            span = f"at least {low:,}" if high is None else f"{low:,} to {high:,}"
        return f" [{percent(self.confidence)} interval: {span}]"


def describe_columns(confidence: float) -> str:
    """A note on the columns of the lower limit."""
    return (
        f"The {percent(confidence)} interval runs from 'low pixels' to 'sure pixels'. Where no lower limit was "
        "found, 'pixels' is the smallest object that was found."
    )


def smallest_sizes(overall: SizeRecall, class_names: Mapping[int, str]) -> Table:
    """A row for all objects, then one for each class that has any, the commonest first."""
    rows = [{"class": "all", **overall.row()}]
    for label in with_progress(np.unique(overall.objects.label).tolist(), "Smallest sizes", "class"):
        rows.append({"class": class_names[label], **overall.of_class(label).row()})
    rows.sort(key=lambda row: -row["objects"])
    title = f"Smallest object area in pixels at which recall reaches {percent(overall.target)} {overall.at_threshold}"
    note = f"{describe_columns(overall.confidence)} The 'upper' columns give a limit for large objects."
    return Table.of_rows(title, list(rows[0]), rows, note)
