"""How small a thing a detector sees: recall against the objects' own pixel count, at one score threshold."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from aircraft_torch.errors import InputError
from aircraft_torch.functional.outcomes import Outcomes
from aircraft_torch.functional.size_recall import MIN_OBJECTS, SizeBins, bin_by_size, first_lasting_bin
from aircraft_torch.functional.uncertainty import wilson_interval
from aircraft_torch.reports.table import Table


class SizeRecall(NamedTuple):
    """An object is seen if a detection with at least `score` found it. A `label` of None means all classes."""

    outcomes: Outcomes
    score: float
    confidence: float

    @property
    def _at(self) -> str:
        return "at any score" if self.score == -math.inf else f"at a score of {self.score:.3g}"

    def _bins(self, label: int | None) -> tuple[SizeBins, int]:
        """The bins, and the number of objects, which may be too few for any."""
        outcomes = self.outcomes
        rows = outcomes.holds[0] if label is None else outcomes.holds[0] & (outcomes.objects.label == label)
        found = outcomes.found_at[0, rows].to(outcomes.detections.score.dtype) >= self.score
        return bin_by_size(outcomes.objects.pixels[rows], found), found.shape[0]

    def by_size(self, label: int | None = None) -> Table:
        """Recall in each bin, with its Wilson interval."""
        bins, _ = self._bins(label)
        low, high = wilson_interval(bins.recall, bins.objects, self.confidence)
        columns = {
            "from_pixels": bins.smallest.long(),
            "median_pixels": bins.median.long(),
            "to_pixels": bins.largest.long(),
            "objects": bins.objects,
            "found": bins.found,
            "recall": bins.recall,
            "low": low,
            "high": high,
        }
        note = "" if len(bins.objects) else f"Too few objects: it takes {MIN_OBJECTS}."
        return Table(f"Recall by object size {self._at}, with {self.confidence:.0%} intervals", columns, note)

    def smallest(self, recall: float, label: int | None = None) -> dict[str, Any]:
        """The pixel count from which recall stays at or above a value, as a row of `smallest_by_class`."""
        if not 0 < recall <= 1:
            raise InputError(f"recall must be above 0 and at most 1, not {recall!r}")
        bins, objects = self._bins(label)
        lower_ends = wilson_interval(bins.recall, bins.objects, self.confidence)[0]
        first, sure = (first_lasting_bin(values, recall) for values in (bins.recall, lower_ends))
        verdict = "not reached" if first is None else "reached" if first else "holds at every size"
        pixels, sure_pixels = (None if place is None else int(bins.smallest[place]) for place in (first, sure))
        return {
            "objects": objects,
            "pixels": pixels,
            "sure_pixels": sure_pixels,
            "verdict": verdict if len(bins.objects) else "too few objects",
        }

    def smallest_by_class(self, recall: float, classes: Iterable[tuple[int, str]]) -> Table:
        """A row for all objects, then one for each (label, name), the commonest first."""
        rows = [{"class": name, **self.smallest(recall, label)} for label, name in [(None, "all"), *classes]]
        rows.sort(key=lambda row: -row["objects"])
        title = f"Smallest size from which recall stays at {recall:.0%} or more {self._at}"
        note = f"Sure pixels goes by the lower end of recall's {self.confidence:.0%} interval."
        return Table.of_rows(title, list(rows[0]), rows, note)

    def in_words(self, recall: float) -> str:
        """`smallest` for all objects, in one sentence."""
        row = self.smallest(recall)
        if row["verdict"] == "too few objects":
            return f"With {row['objects']} objects there are too few to say how small a thing this detector sees."
        if row["pixels"] is None:
            return f"Recall {self._at} is below {recall:.0%} even for the largest objects."
        extent = "" if row["verdict"] == "reached" else ", the smallest in this set"
        return f"Recall {self._at} stays at {recall:.0%} or more for objects down to {row['pixels']:,} pixels{extent}."
