"""The page of a detection result."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageDraw

from aircraft_torch.detection.analysis.error_types import Cause
from aircraft_torch.rendering import plots
from aircraft_torch.rendering.page import CROP_SIDE, CROPS, Page, Picture, Section
from aircraft_torch.rendering.table import Table, pixel_area, show
from aircraft_torch.utils.tensors import where_true

if TYPE_CHECKING:
    from aircraft_torch.detection.report.report import DetectionReport


def detection_page(
    report: "DetectionReport",
    settings: Mapping[str, Any],
    recall: float = 0.5,
    score: float | None = None,
    **options: Any,
) -> Page:
    """The answer first, then mAP and recall by size, the causes of loss, and the details."""
    tables, protocol = report.tables(None, recall, score, **options), report.protocol

    def some(*keys: str) -> dict[str, Table]:
        return {key: tables[key] for key in keys if key in tables}

    by_size = [
        Picture.of_plot(
            plots.map_by_size(tables.get("intervals", tables["levels"]), plots.detached_axes()),
            "mAP at each level" + (", with 95% intervals." if "intervals" in tables else "."),
        ),
        Picture.of_plot(report.plot_recall(plots.detached_axes(), recall, score), f"{tables['recall_by_size'].title}."),
    ]
    causes = [
        Picture.of_plot(plots.causes(tables["errors"], misses, plots.detached_axes()), caption)
        for misses, caption in ((False, "False positives by cause."), (True, "Misses by what was predicted there."))
    ]
    sections = [
        Section("How small can it see?", plots=by_size, tables=some("levels", "intervals", "comparison")),
        Section("Why not smaller?", plots=causes, tables=some("errors", "worst_images")),
        Section("The most confident false positives", crops=list(_false_positives(report))),
        Section("The largest missed objects", crops=list(_misses(report))),
        Section("Choosing a score threshold", tables=some("at_score", "best_f1")),
        Section("By class and size", tables=some("smallest_size", "recall_by_size", "classes")),
    ]
    overall = tables["levels"][-1]
    figures = {
        "mAP, all sizes": overall["map"],
        "Objects": overall["objects"],
        "Images": len(report.image_names),
        "Classes": len(report.class_names),
    }
    rules = {
        "protocol": protocol.name,
        "levels": ", ".join(f"{level.name}: {level.low:.15g} to {level.high:.15g}" for level in protocol.levels),
        "IoU thresholds": ", ".join(f"{threshold:g}" for threshold in protocol.thresholds),
        "detections kept": ", ".join(map(str, protocol.caps)) or "all",
    }
    remarks = ["That confidence threshold gives the best overall F1."] if score is None and overall["tp"] else []
    remarks += [report.describe_scored(), *(f"Warning: {warning}." for warning in report.warnings)]
    shown = {name: show(value) for name, value in figures.items()}
    return Page(
        "Detection by object size", report.answer(recall, score), remarks, shown, sections, {**rules, **settings}
    )


def _false_positives(report: "DetectionReport") -> Iterator[Picture]:
    detections, rows = report.outcomes.detections, where_true(report.outcomes.fp[0])
    for row in rows[detections.score[rows].argsort(descending=True, stable=True)[:CROPS]].tolist():
        cause = Cause(int(report.causes[0][row])).name.lower().replace("_", " ")
        yield from _crop(report, detections, row, f"{detections.score[row]:.2f}, {cause}")


def _misses(report: "DetectionReport") -> Iterator[Picture]:
    objects, rows = report.outcomes.objects, where_true(report.outcomes.missed[0])
    for row in rows[objects.pixels[rows].argsort(descending=True, stable=True)[:CROPS]].tolist():
        yield from _crop(report, objects, row, pixel_area(round(objects.pixels[row].item())))


def _crop(report: "DetectionReport", rows: Any, row: int, detail: str) -> Iterator[Picture]:
    """A square around a box, if its photograph is at hand."""
    index = int(rows.image[row])
    photograph = None if report.pictures is None else report.pictures(index)
    if photograph is None:
        return
    x1, y1, x2, y2 = rows.boxes.corners[row].tolist()
    side = max(1.3 * (x2 - x1), 1.3 * (y2 - y1), 32)
    left, top, zoom = (x1 + x2 - side) / 2, (y1 + y2 - side) / 2, CROP_SIDE / side
    window = left, top, left + side, top + side
    crop = photograph.transform(
        (CROP_SIDE, CROP_SIDE), Image.Transform.EXTENT, window, Image.Resampling.BILINEAR, fillcolor="#e3e6ea"
    )
    ImageDraw.Draw(crop).rectangle(
        [(x1 - left) * zoom, (y1 - top) * zoom, (x2 - left) * zoom, (y2 - top) * zoom], outline="#ff8c1a", width=2
    )
    yield Picture.of_crop(crop, f"{report.class_names[int(rows.label[row])]}, {detail} ({report.image_names[index]})")
