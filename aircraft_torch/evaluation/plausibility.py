"""Signs that well-formed files were read in another way than they were meant. Each error names the way out."""

import numpy as np
from numpy.typing import NDArray

from aircraft_torch.errors import InputError
from aircraft_torch.formats.truth import Truth
from aircraft_torch.functional.scenes import Detections, Objects, Scenes, SizeSource
from aircraft_torch.reports.detection import DetectionReport

OR_TRUST = "(or pass --trust to score it as it is)"

_SAMPLE = 5000


def check_boxes(scenes: Scenes, truth: Truth, by_pixels: bool) -> None:
    """Predictions in other units or another format than stated, and sizes that are placeholders."""
    detections, objects = scenes[:2]
    some = detections.boxes.corners[:_SAMPLE]
    if len(some) and 0 < some.max() <= 1.01 and len(objects.label):
        raise InputError(f"the predicted boxes lie within 0…1: give them in pixels, or name columns with n {OR_TRUST}")
    sizes = np.array([image.size or (np.inf, np.inf) for image in truth.images], np.float64).reshape(-1, 2)
    if len(some) >= 20 and _share_overrunning(detections, sizes) > 0.2 + 4 * _share_overrunning(objects, sizes):
        raise InputError(
            f"many predicted boxes end far outside their image: are they x1 y1 x2 y2 where x y w h is expected, "
            f"or for images of another size? {OR_TRUST}"
        )
    stated = (objects.source == int(SizeSource.AREA)) | (objects.source == int(SizeSource.MASK))
    empty = stated & (objects.pixels < 0.5) & (objects.boxes.area() >= 16)
    if by_pixels and 2 * empty.sum() > stated.sum():
        raise InputError(
            f"{truth.records.path}: most objects' area or segmentation has no pixels, like a placeholder: "
            f"pass --size-by area or --size-by box {OR_TRUST}"
        )


def _share_overrunning(rows: Detections | Objects, sizes: NDArray[np.float64]) -> float:
    ends, image = rows.boxes.corners[:_SAMPLE, 2:].numpy(), rows.image[:_SAMPLE].numpy()
    return float((ends > 1.15 * sizes[image]).any(1).sum() / max(len(image), 1))


def count_strays(
    values: NDArray[np.int32], ids: NDArray[np.int64], corners: NDArray[np.float64], counts: NDArray[np.float64]
) -> int:
    """How many of one map's objects have over a third of their pixels outside their own box."""
    frames = np.nan_to_num(corners + np.array([-2, -2, 3, 3])).clip(0, max(values.shape)).astype(int).tolist()
    inside = [
        np.count_nonzero(values[y1:y2, x1:x2] == id_)
        for id_, (x1, y1, x2, y2) in zip(ids.tolist(), frames, strict=True)
    ]
    return int((3 * np.array(inside) < 2 * counts).sum())


def check_strays(strays: list[int], truth: Truth) -> None:
    """Maps whose values belong to other objects than was assumed."""
    if 5 * sum(strays) > len(truth.crowd):
        raise InputError(
            f"image {truth.images[int(np.argmax(strays))]}: an object's pixels lie outside its box, as those of "
            f"{sum(strays):,} of {len(truth.crowd):,} do: say what the maps' values are with --map-values {OR_TRUST}"
        )


def misnumbering(report: DetectionReport) -> str | None:
    """If the two sides number or name their classes differently, good boxes have the wrong class."""
    overall = report.levels()[-1]
    if 5 * overall["tp"] >= overall["objects"]:
        return None
    confused = report.errors()[-1]["missed_wrong_class"]
    if confused < 5 or confused <= 4 * overall["tp"]:
        return None
    return (
        f"{confused:,} objects have a good box of another class and only {overall['tp']:,} one of their own, "
        "so the classes seem to be numbered differently"
    )
