"""The smallest size for the few classes that have enough objects to tell."""

from collections import Counter
from collections.abc import Mapping

from aircraft_torch.detection.analysis.size_bins import MIN_OBJECTS
from aircraft_torch.detection.report.smallest_size import SizeRecall, describe_columns
from aircraft_torch.rendering.table import Table


def smallest_sizes_of_commonest(overall: SizeRecall, class_names: Mapping[int, str], classes: int) -> Table:
    """A short form of `smallest_sizes`. It is empty if there is only one class, which the overall answer covers."""
    objects = Counter(overall.objects.label.tolist())
    commonest = [label for label, count in objects.most_common(classes) if count >= MIN_OBJECTS and len(objects) > 1]
    rows = [{"class": class_names[label], **overall.of_class(label).row()} for label in commonest]
    rows = [row for row in rows if row["verdict"] != "too few objects"]
    others = len(objects) - len(rows)
    note = describe_columns(overall.confidence)
    if others:
        note += f" Classes that are rarer, or have too few objects to tell: {others:,}."
    columns = ["class", "objects", "verdict", "pixels", "low_pixels", "sure_pixels"]
    return Table.of_rows("Smallest object area in pixels, for the commonest classes", columns, rows, note)
