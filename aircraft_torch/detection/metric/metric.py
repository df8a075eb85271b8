"""Detection mAP by how many pixels each object covers."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from aircraft_torch.detection.analysis.error_types import POOR_BOX_IOU
from aircraft_torch.detection.analysis.slices import parse_fields
from aircraft_torch.detection.engine.pipeline import match_in_parts
from aircraft_torch.detection.engine.summary import ClassResults, score_classes, summarise
from aircraft_torch.detection.geometry.boxes import BOX_FORMATS
from aircraft_torch.detection.geometry.registry import SHAPE_FORMATS
from aircraft_torch.detection.instances import DetectionSet
from aircraft_torch.detection.levels import LevelsArgument
from aircraft_torch.detection.metric.batch import BatchReader
from aircraft_torch.detection.metric.batch_side import Batch
from aircraft_torch.detection.metric.columns import FIELDS, migrate_format_1, state_columns
from aircraft_torch.detection.metric.mask_batch import MaskBatchReader
from aircraft_torch.detection.metric.state import assemble
from aircraft_torch.detection.plausibility import check_plausible, find_warnings
from aircraft_torch.detection.protocol import create_protocol, parse_frequencies
from aircraft_torch.detection.report.report import DetectionReport
from aircraft_torch.detection.validation import describe_inverted, validate
from aircraft_torch.errors import InputError
from aircraft_torch.utils.metric import RecordingMetric


class PixelLevelMAP(RecordingMetric):
    """Mean average precision of boxes, rotated boxes or masks, overall and for each size level.

    Args:
        protocol: `"pixel"` sizes objects and predictions by the pixels that they cover. The others are
            the rules of a benchmark: `"coco"`, `"aitod"`, `"lvis"`, `"voc"`, `"voc07"`, `"dota"` and `"visdrone"`.
        levels: a list of edges in pixels, or a mapping from a name to `(low, high)`.
        iou_thresholds: by default the protocol's, which is 0.5 under `"pixel"`.
        max_detections: one limit or a list. `"pixel"` has none by default. It is for each image under `"lvis"` and
            `"visdrone"`, and otherwise for each image and class.
        box_format: `"xyxy"`, `"xywh"` or `"cxcywh"`, in pixels. Rotated boxes are `"cxcywhr"`, `"xywhr"` or
            `"xyxyxyxy"`, as in torchvision: in degrees, counter-clockwise.
        class_names: a list, or a mapping from label to name. Any other label is then an error.
        trust: score the input even if it looks misread, for example as though the labels were off by one.
        iou_type: `"bbox"` matches the boxes, upright or rotated. `"segm"` matches the masks, and needs no boxes.
        class_frequencies: for `"lvis"`, whether each class is `"r"` (rare), `"c"` (common) or `"f"` (frequent),
            as a list or a mapping from label.
        class_metrics: add each class's AP to the result, as a scalar `map_class_<name>`.
        fields: keys of the targets by which `report().by` can slice. Each holds numbers, bools or text: one value
            for each object, or one for the image.
        kwargs: the options of `torchmetrics.Metric`.

    >>> semantic_map = torch.zeros(40, 40, dtype=torch.uint8)
    >>> semantic_map[10:30, 10:12] = 1  # 40 pixels, in a box of 400
    >>> boxes, labels = torch.tensor([[10.0, 10, 30, 30]]), torch.tensor([0])
    >>> metric = PixelLevelMAP()
    >>> metric.update(
    ...     [{"boxes": boxes, "labels": labels, "scores": torch.tensor([0.9])}],
    ...     [{"boxes": boxes, "labels": labels, "semantic_map": semantic_map}],
    ... )
    >>> result = metric.compute()
    >>> result["map_0_64"].item(), result["map_256_1024"].item()
    (1.0, nan)
    """

    _state_migrations = (migrate_format_1,)
    fields: tuple[str, ...] = ()

    def __init__(
        self,
        protocol: str = "pixel",
        levels: LevelsArgument | None = None,
        iou_thresholds: float | Sequence[float] | None = None,
        max_detections: int | Sequence[int] | None = None,
        box_format: str = "xyxy",
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        trust: bool = False,
        iou_type: str = "bbox",
        class_frequencies: Sequence[str] | Mapping[int, str] = (),
        class_metrics: bool = False,
        fields: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        rules = create_protocol(protocol, levels, iou_thresholds, max_detections)
        if box_format not in SHAPE_FORMATS:
            raise InputError(f"box_format must be one of {', '.join(SHAPE_FORMATS)}, not {box_format!r}")
        if isinstance(class_names, str):
            raise InputError("class_names must be a list of names, or a mapping from label to name")
        if iou_type == "rotated" and box_format not in BOX_FORMATS:
            iou_type = "bbox"
        if iou_type not in ("bbox", "segm"):
            raise InputError(f"iou_type must be 'bbox' or 'segm', not {iou_type!r}: rotated boxes go by box_format")
        if iou_type == "segm":
            rules = replace(rules, size_rule=rules.size_rule.for_masks())
            min_iou = min(POOR_BOX_IOU, *rules.min_ious)  # the lowest that the scores or the error types ask for
            reader: BatchReader = MaskBatchReader(box_format, rules.size_rule, min_iou)
            columns = state_columns(None)
            settings = f"masks sized as in {rules.size_rule.name}, with IoUs from {min_iou!r}"
        else:
            reader = BatchReader(box_format, rules.size_rule)
            columns = state_columns(SHAPE_FORMATS[box_format].width)
            settings = f"{box_format} boxes sized as in {rules.size_rule.name}"
        fields = parse_fields(fields)
        if fields:
            columns[FIELDS] = (torch.uint8, ())
            settings += f", with the fields {list(fields)}"
        super().__init__(columns, settings, **kwargs)
        self.fields = fields
        self.protocol = rules
        self.box_format = box_format
        self.trust = trust
        self.iou_type = iou_type
        self.class_frequencies = parse_frequencies(class_frequencies)
        self.class_metrics = class_metrics
        self._reader = reader
        self.class_names: dict[int, str] | None = None
        if class_names is not None:
            named = class_names.items() if isinstance(class_names, Mapping) else enumerate(class_names)
            self.class_names = {int(label): str(name) for label, name in named}

    @torch.compiler.disable  # the sizes differ from batch to batch, so a compiled step has nothing to gain
    def update(self, preds: Batch, target: Batch) -> None:
        """Add a batch. Maps and masks are reduced to counts and IoUs at once, and nothing of the caller's is kept.

        Each argument is a list with one dict an image, or one dict of padded tensors (`boxes` is
        `[B, N, 4]`, the rest `[B, N]`) in which label -1 marks padding. NumPy arrays and lists of numbers may stand
        for tensors. A target may also be what torchvision's `CocoDetection` gives, wrapped or not.

        Args:
            preds: `boxes`, `scores`, `labels`, and perhaps `masks` or `area`.
            target: `boxes`, `labels`, and perhaps `semantic_map` with `object_ids`, `masks`, `mask_area`, `area`,
                `iscrowd`, `difficult`, `image_id`, `ignored_regions`, `neg_category_ids`,
                `not_exhaustive_category_ids` and the `fields`.
        """
        with torch.inference_mode():  # joining many small tensors takes a third less time without autograd's checks
            self._record(self._reader.read(preds, target, self.device, self.fields))

    def compute(self) -> dict[str, Tensor]:
        """`map` and `mar`, overall and for each size level, as float64 scalars. What is undefined is NaN."""
        with torch.inference_mode():  # less overhead for each operation
            data, inverted = self._validated(None)
            parts = [results for _, results in match_in_parts(score_classes, data, self.protocol)]
            summary = summarise(parts, self.protocol, self.class_frequencies)
            if not self._one_batch and not self.trust:
                check_plausible(data, self.protocol, summary.unfound_share, self.class_names)
                for warning in find_warnings(data, self.protocol) + describe_inverted(inverted, self.protocol):
                    warnings.warn(warning, stacklevel=2)
        result = dict(zip(summary.keys, self._result(summary.values).unbind(), strict=True))
        return result | self._by_class(parts) if self.class_metrics else result

    def _by_class(self, parts: list[ClassResults]) -> dict[str, Tensor]:
        """Each class's AP over all sizes. With `class_names`, every epoch and rank has the same keys."""
        labels = [label for part in parts for label in part.labels.tolist()]
        ap = torch.cat([part.ap[0].nanmean(0) for part in parts])
        *values, undefined = self._result(pad(ap, (0, 1), value=torch.nan)).unbind()
        of_label = dict(zip(labels, values, strict=True))
        # Loggers take a slash for a folder, and some refuse other signs.
        names = self.class_names or {label: str(label) for label in labels}
        keys = {label: "map_class_" + re.sub(r"[^\w.-]+", "_", name) for label, name in names.items()}
        uses = Counter(keys.values())
        return {key if uses[key] == 1 else f"{key}_{n}": of_label.get(n, undefined) for n, key in keys.items()}

    def report(self) -> DetectionReport:
        """Counts by size level and class, intervals, error types and plots. Under DDP, call it on every rank."""
        return DetectionReport(self._gathered(self.detection_set), self.protocol, self.class_names, trust=self.trust)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot mAP by size, or the given results as torchmetrics does. Returns the figure and the axes."""
        return self.report().plot(ax) if val is None else super().plot(val, ax)

    @torch.inference_mode()
    def detection_set(self, image_sizes: Tensor | None = None) -> DetectionSet:
        """What this process has recorded, validated. `image_sizes` is `[images, 2]` in order of arrival."""
        return self._validated(image_sizes, self.fields)[0]

    def _validated(self, image_sizes: Tensor | None, fields: Sequence[str] = ()) -> tuple[DetectionSet, int]:
        """The set, and how many of its predicted boxes are inverted."""
        box_format = None if self.iou_type == "segm" else self.box_format
        data = assemble(self._column, box_format, self.protocol.size_rule, image_sizes, fields)
        data = replace(data, class_frequencies=self.class_frequencies)
        return data, validate(data, self.protocol, self.class_names, is_whole_set=not self._one_batch)
