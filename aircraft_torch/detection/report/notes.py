"""What a report says about its input: what was scored, what was left out, and where the sizes came from."""

from collections import Counter
from collections.abc import Sequence

from torch.nn.functional import pad

from aircraft_torch.detection.engine.average_precision import Scores
from aircraft_torch.detection.engine.matches import Matches
from aircraft_torch.detection.instances import DetectionSet, SizeSource
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.detection.validation import is_absent_from_map
from aircraft_torch.rendering.table import counted, printable
from aircraft_torch.utils.tensors import where_true

_BEYOND_LIMIT = "predictions_beyond_the_limit_per_image"
_SOURCES = {"maps": SizeSource.MAP, "masks": SizeSource.MASK, "area": SizeSource.AREA, "boxes": SizeSource.BOX}


def count_left_out(data: DetectionSet, matches: Matches, scores: Scores) -> dict[str, int]:
    """How many things of each kind do not count in mAP, for the kinds that occur."""
    by_class = (scores.tp + scores.fp)[0, 0]
    uncounted = len(matches.pred) - int(by_class.sum())
    # Under COCO's rules a negative area is in no size level, so that such a prediction is ignored.
    is_negative = (matches.pred.pixels < 0) & matches.protocol.levels_are_closed
    negative = int(is_negative.sum())
    unverified = 0
    if "may_be_unlabelled" in matches.pred.columns:
        unverified = int(
            (matches.pred.columns["may_be_unlabelled"] & ~matches.is_true_positive[0] & ~is_negative).sum()
        )
    on_other_objects = 0
    if "in_slice" in matches.gt.columns:
        matched = matches.first_attempts.matched_gt[0]
        on_other_objects = int(pad(matches.gt.is_outside_slice, (0, 1))[matched].sum())
    # A limit for each class is applied during matching, so its count is what remains.
    dropped = {kind: count for kind, count in matches.left_out.items() if kind != _BEYOND_LIMIT}
    dropped_predictions = sum(count for kind, count in dropped.items() if kind.startswith("predictions"))
    counts = {
        **Counter(data.left_out) + Counter(dropped),
        "crowd_regions": int(matches.gt.is_crowd.sum()),
        "difficult_objects": int((matches.gt.is_difficult & ~matches.gt.is_crowd).sum()),
        "predictions_on_crowd_or_difficult_objects": uncounted - unverified - negative - on_other_objects,
        "objects_of_other_slices": int(matches.gt.is_outside_slice.sum()),
        "predictions_on_objects_of_other_slices": on_other_objects,
        "predictions_with_a_negative_area": negative,
        "predictions_without_a_match_in_partly_labelled_classes": unverified,
        _BEYOND_LIMIT: len(data.pred) - len(matches.pred) - dropped_predictions,
        "predictions_of_classes_without_objects": int((by_class * (scores.objects[0, 0] == 0)).sum()),
    }
    return {kind: count for kind, count in counts.items() if count}


def describe_scored(data: DetectionSet, matches: Matches, left_out: dict[str, int]) -> str:
    """The numbers of images, objects and predictions, and what was left out."""
    objects = counted(int(matches.gt.is_required.sum()), "objects")
    scored = f"{counted(data.images, 'images')} with {objects} and {counted(len(data.pred), 'predictions')}"
    kinds = ", ".join(counted(count, kind.replace("_", " ")) for kind, count in left_out.items())
    return f"Scored {scored}. Left out of mAP: {kinds or 'nothing'}."


def count_size_sources(data: DetectionSet) -> dict[str, int]:
    """How many objects were sized from each source or are absent from their map, and predictions have a size."""
    counts = {name: int(data.gt.is_sized_by(source).sum()) for name, source in _SOURCES.items()}
    counts["absent_from_map"] = int(is_absent_from_map(data.gt).sum())
    counts["sized_predictions"] = len(data.pred) - int(data.pred.is_sized_by(SizeSource.BOX).sum())
    return counts


def describe_size_sources(data: DetectionSet, protocol: Protocol) -> str:
    """`count_size_sources` in words."""
    counts = count_size_sources(data)
    objects = ", ".join(f"{counts[name]:,} from {name}" for name in _SOURCES if counts[name]) or "none"
    if counts["absent_from_map"]:
        objects += f" ({counts['absent_from_map']:,} absent from their map count 0)"
    if unscored := len(data.gt) - int(data.gt.is_required.sum()):
        objects += f" (including {unscored:,} left out of mAP)"
    sized = counts["sized_predictions"]
    bare = len(data.pred) - sized
    sources = {
        "from their masks or area": sized,
        "from boxes" if protocol.matches_each_level else "with only a box": bare,
    }
    predictions = ", ".join(f"{count:,} {source}" for source, count in sources.items() if count) or "none"
    text = f"Pixel counts of objects: {objects}. Of predictions: {predictions}."
    if not bare or protocol.matches_each_level:
        return text
    is_scaled = protocol.scales_boxes_by_fill and counts["boxes"] < len(data.gt)
    otherwise = "its area times the class's median fill" if is_scaled else "its area"
    return f"{text}\nSuch a box has its object's count if it is a true positive, and otherwise {otherwise}."


def describe_input_size(size: tuple[int, int] | None) -> str:
    """A clause for titles and labels, which is empty if sizes are in the pixels of the original images."""
    if size is None:
        return ""
    width, height = size
    return f"with sizes at a network input of {width if width == height else f'{width}×{height}'}"


def describe_unpaired_classes(scores: Scores, names: Sequence[str]) -> str:
    """Classes that only one side has may be one class under two names. Empty unless both sides have such classes."""
    has_objects = scores.objects[0, 0] > 0
    is_predicted = (scores.tp + scores.fp)[0, 0] > 0
    lists = []
    for is_unpaired in (is_predicted & ~has_objects, has_objects & ~is_predicted):
        unpaired = [names[number] for number in where_true(is_unpaired).tolist()]
        if not unpaired:
            return ""
        lists.append(printable(", ".join(unpaired if len(unpaired) <= 5 else [*unpaired[:5], "…"])))
    return f"Classes that are only predicted: {lists[0]}. Never predicted: {lists[1]}."
