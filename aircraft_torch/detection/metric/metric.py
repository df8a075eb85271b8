"""Detection mAP by how many pixels each object covers."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from aircraft_torch.detection.engine.pipeline import match_scenes, summarise
from aircraft_torch.detection.geometry.boxes import BOX_FORMATS
from aircraft_torch.detection.instances import Scenes
from aircraft_torch.detection.levels import LevelsArgument
from aircraft_torch.detection.metric.batch import Batch, read_batch
from aircraft_torch.detection.metric.state import COLUMNS, assemble, migrate_format_1
from aircraft_torch.detection.plausibility import area_warnings, check_plausible
from aircraft_torch.detection.protocol import Protocol
from aircraft_torch.detection.report.report import DetectionReport
from aircraft_torch.detection.validation import check_scenes
from aircraft_torch.errors import InputError
from aircraft_torch.utils.metric import RecordingMetric


class PixelLevelMAP(RecordingMetric):
    """Mean average precision of boxes, overall and for each level of object size.

    Args:
        protocol: `"pixel"` sizes objects and predictions by the pixels that they cover. `"coco"` is
            pycocotools' box AP, and `"aitod"` is the same with AI-TOD's levels and caps.
        levels: a list of edges in pixels, or a mapping from a name to `(low, high)`.
        iou_thresholds: by default 0.5 under `"pixel"`, and otherwise 0.5, 0.55, …, 0.95.
        max_detections: one cap or a list, for each image and class. `"pixel"` has none by default.
        box_format: `"xyxy"`, `"xywh"` or `"cxcywh"`, in pixels.
        class_names: a list, or a mapping from label to name. Any other label is then an error.
        trust: score the input even if it looks misread, for example as though the labels were off by one.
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

    def __init__(
        self,
        protocol: str = "pixel",
        levels: LevelsArgument | None = None,
        iou_thresholds: float | Sequence[float] | None = None,
        max_detections: int | Sequence[int] | None = None,
        box_format: str = "xyxy",
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        trust: bool = False,
        **kwargs: Any,
    ) -> None:
        rules = Protocol.create(protocol, levels, iou_thresholds, max_detections)
        if box_format not in BOX_FORMATS:
            raise InputError(f"box_format must be one of {', '.join(BOX_FORMATS)}, not {box_format!r}")
        if isinstance(class_names, str):
            raise InputError("class_names must be a list of names, or a mapping from label to name")
        super().__init__(COLUMNS, f"{box_format} boxes sized as in {'pixel' if rules.by_pixels else 'coco'}", **kwargs)
        self.protocol, self.box_format, self.trust = rules, box_format, trust
        self.class_names: dict[int, str] | None = None
        if class_names is not None:
            named = class_names.items() if isinstance(class_names, Mapping) else enumerate(class_names)
            self.class_names = {int(label): str(name) for label, name in named}

    def update(self, preds: Batch, target: Batch) -> None:
        """Add a batch. Maps and masks are reduced to counts at once, and nothing of the caller's is kept.

        Each argument is a list with one dict an image, or one dict of padded tensors (`boxes` is
        `[B, N, 4]`, the rest `[B, N]`) in which label -1 marks padding.

        Args:
            preds: `boxes`, `scores`, `labels`, and perhaps `masks` or `area`.
            target: `boxes`, `labels`, and perhaps `semantic_map` with `object_ids`, `masks`, `mask_area`, `area`,
                `iscrowd`, `difficult` and `image_id`.
        """
        with torch._C.DisableTorchFunctionSubclass():  # torchvision's tensor types slow every operation
            self._record(read_batch(preds, target, self.device, self.box_format, self.protocol.by_pixels))

    def compute(self) -> dict[str, Tensor]:
        """`map` and `mar`, overall and for each level, as float64 scalars. What is undefined is NaN."""
        with torch.inference_mode():  # less overhead for each operation
            scenes = self._scenes()
            summary = summarise(match_scenes(scenes, self.protocol), self.protocol)
            if not self._one_batch and not self.trust:
                check_plausible(scenes, self.protocol, summary.unfound_share, self.class_names)
                for warning in area_warnings(scenes, self.protocol):
                    warnings.warn(warning, stacklevel=2)
        return dict(zip(summary.keys, self._result(summary.values).unbind(), strict=True))

    def report(self) -> DetectionReport:
        """Counts by level and class, intervals, causes of loss, and plots. Like `compute`, call it on every rank."""
        return DetectionReport(self._gathered(self._scenes), self.protocol, self.class_names, trust=self.trust)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot mAP by size, or the given results as torchmetrics does. Returns the figure and the axes."""
        return self.report().plot(ax) if val is None else self._plot(val, ax)

    @torch.inference_mode()
    def _scenes(self) -> Scenes:
        scenes = assemble(self._column, self.box_format)
        check_scenes(scenes, by_pixels=self.protocol.by_pixels, labels=self.class_names, whole=not self._one_batch)
        return scenes
