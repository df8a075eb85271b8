"""The page of a classification result."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageOps

from aircraft_torch.classification import plots
from aircraft_torch.classification.decisions import UNCLASSIFIED
from aircraft_torch.datasets.annotations import BANNER_ROWS
from aircraft_torch.rendering.page import CROP_SIDE, CROPS, Page, Picture, Section
from aircraft_torch.rendering.plots import detached_axes
from aircraft_torch.rendering.table import Table
from aircraft_torch.utils.images import image_errors, to_rgb
from aircraft_torch.utils.tensors import where_true

if TYPE_CHECKING:
    from aircraft_torch.classification.report import ClassificationReport


def classification_page(report: "ClassificationReport", settings: Mapping[str, Any], history: Table | None) -> Page:
    """The score first, then how it was learnt, where it is lost, and the details."""
    tables = report.tables()
    matrix = report.plot(detached_axes(plots.matrix_size(len(report.classes))))
    caption = "Each row is one true class and sums to 100% with its unclassified images. Frames mark manufacturers."
    credit = (
        "" if report.annotations.synthetic else "The photographs are FGVC-Aircraft's, for non-commercial research only."
    )
    sections = [
        Section("The official score", tables={"levels": tables["levels"]}),
        Section("Training", plots=[] if history is None else list(_learning_curves(history))),
        Section(
            "Where it goes wrong",
            tables={key: tables[key] for key in ("error_reach", "worst_classes", "confused_pairs")},
        ),
        Section("The most confident mistakes", credit, crops=list(_mistakes(report))),
        Section(
            "Confusion, ordered by the hierarchy",
            plots=[Picture.of_plot(matrix, caption)],
            tables={"classes": tables["classes"]},
        ),
    ]
    figures = {row["level"].capitalize(): f"{row['accuracy']:.1%}" for row in tables["levels"]}
    rules = {"protocol": "FGVC-Aircraft mean class accuracy", "split": report.split, "level": report.level}
    title = (
        "Classification of synthetic aircraft" if report.annotations.synthetic else "Classification on FGVC-Aircraft"
    )
    return Page(title, report.answer(), report.remarks(), figures, sections, {**rules, **settings})


def _learning_curves(history: Table) -> Iterator[Picture]:
    for y_label, is_loss in (("Training loss", True), ("Mean class accuracy", False)):
        columns = [name for name in history.columns if name != "epoch" and name.endswith("loss") == is_loss]
        if columns:
            caption = f"{y_label} by epoch: {', '.join(name.replace('_', ' ') for name in columns)}."
            yield Picture.of_plot(plots.learning_curves(history, columns, y_label, detached_axes()), caption)


def _mistakes(report: "ClassificationReport") -> Iterator[Picture]:
    rows = where_true((report.predicted != report.target) & (report.predicted != UNCLASSIFIED))
    for row in rows[report.scores[rows].amax(1).argsort(descending=True, stable=True)[:CROPS]].tolist():
        path = report.annotations.image_path(report.images[row])
        if path.is_file():
            with image_errors(path), Image.open(path) as file:
                photograph = to_rgb(file.crop((0, 0, file.width, max(file.height - BANNER_ROWS, 1))))
            true, taken = (report.classes[int(side[row])] for side in (report.target, report.predicted))
            crop = ImageOps.pad(photograph, (CROP_SIDE * 3 // 2, CROP_SIDE), color="#e3e6ea")
            yield Picture.of_crop(crop, f"{true}, taken for {taken} ({report.images[row]})")
