"""Synthetic data that the package draws itself, so that everything can be tried without a download."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageDraw

from aircraft_torch.datasets.annotations import ARCHIVE_FOLDER, BANNER_ROWS, SYNTHETIC_MARK, Box, write_annotations
from aircraft_torch.datasets.drawing import Airframe, extent, paint, pose, sky
from aircraft_torch.datasets.hierarchy import Hierarchy
from aircraft_torch.utils.files import PathLike

_SWEPT = Airframe(length=9, sweep=2.6, high_wing=False, t_tail=False)
_T_TAIL = Airframe(length=9, sweep=2.2, high_wing=False, t_tail=True, rear_engines=True)
_STRAIGHT = Airframe(length=9, sweep=0.3, high_wing=True, t_tail=False, propellers=True)

# A manufacturer has its wing and tail, a family its engines, and a variant its length.
_FAMILIES = {
    "Swept": {"Swept twin": replace(_SWEPT, wing_engines=1), "Swept quad": replace(_SWEPT, wing_engines=2)},
    "T-tail": {"T-tail twin": _T_TAIL, "T-tail trijet": replace(_T_TAIL, fin_engine=True)},
    "Prop": {"Prop twin": replace(_STRAIGHT, wing_engines=1), "Prop quad": replace(_STRAIGHT, wing_engines=2)},
}
_LENGTHS = {"short": 9.0, "long": 13.5}
VARIANTS = {
    f"{family}/{word}": replace(frame, length=length)
    for families in _FAMILIES.values()
    for family, frame in families.items()
    for word, length in _LENGTHS.items()
}
_AIRFRAMES = list(VARIANTS.values())
_FAMILY_NAMES = [name for families in _FAMILIES.values() for name in families]
HIERARCHY = Hierarchy(
    {"variant": list(VARIANTS), "family": _FAMILY_NAMES, "manufacturer": list(_FAMILIES)},
    family_of=[variant // 2 for variant in range(len(VARIANTS))],
    manufacturer_of=[family // 2 for family in range(len(VARIANTS) // 2)],
)

_WIDTH = 192
_HEIGHT = 128
_SMOOTHING = 2  # drawn this many times larger, then reduced


def draw_demo_dataset(root: PathLike, per_variant: int = 60, seed: int = 0) -> Path:
    """Draw 12 variants in FGVC-Aircraft's layout under `root`, unless they are there, and return `root`.

    Each of `train`, `val` and `test` gets `per_variant` images of every variant.
    """

    def draw(folder: Path) -> None:
        data = folder / "data"
        rng = np.random.default_rng(seed)
        (data / "images").mkdir(parents=True)
        (data / SYNTHETIC_MARK).write_text("These aircraft were drawn by aircraft_torch. They are not FGVC-Aircraft.\n")
        names = iter(rng.choice(3_000_000, 3 * per_variant * len(VARIANTS), replace=False))
        splits = {
            split: [(f"{next(names):07d}", variant) for variant in range(len(VARIANTS)) for _ in range(per_variant)]
            for split in ("train", "val", "test")
        }
        boxes = {}
        for name, variant in (sample for samples in splits.values() for sample in samples):
            image, boxes[name] = _classification_image(_AIRFRAMES[variant], rng)
            image.save(data / "images" / f"{name}.jpg", quality=90)
        write_annotations(data, HIERARCHY, splits, boxes)

    return _draw_once(Path(root) / ARCHIVE_FOLDER, draw).parent


def _classification_image(frame: Airframe, rng: np.random.Generator) -> tuple[Image.Image, Box]:
    canvas = np.array([_WIDTH, _HEIGHT]) * _SMOOTHING
    image = sky(_WIDTH * _SMOOTHING, _HEIGHT * _SMOOTHING, rng)
    pieces = pose(frame, canvas[0] * rng.uniform(0.62, 0.8), rng)
    mask = paint(image, pieces, (canvas - extent(pieces)) * rng.uniform(0.25, 0.75, 2), rng)
    with_banner = Image.new("RGB", (_WIDTH, _HEIGHT + BANNER_ROWS))
    with_banner.paste(image.reduce(_SMOOTHING))
    ImageDraw.Draw(with_banner).text((4, _HEIGHT + 4), "SYNTHETIC", "white")
    left, top, right, bottom = (side / _SMOOTHING for side in mask.getbbox() or (0, 0, *canvas))
    return with_banner, (int(left), int(top), int(np.ceil(right)), int(np.ceil(bottom)))


def draw_scenes(folder: PathLike, images: int, size: int = 256, seed: int = 0) -> Path:
    """Draw images of aircraft from 4 to 200 pixels long into `folder`, unless it exists, and return it.

    It gets `images`, `labels` (YOLO text, with one class) and exact `maps`, as `SemanticMapDataset` reads them.
    """

    def draw(into: Path) -> None:
        rng = np.random.default_rng(seed)
        for part in ("images", "labels", "maps"):
            (into / part).mkdir(parents=True)
        (into / "labels" / "classes.txt").write_text("airplane\n")
        for index in range(images):
            image, ids, boxes = _detection_image(size, rng)
            name = f"synthetic_{index:05d}"
            image.save(into / "images" / f"{name}.jpg", quality=90)
            ids.save(into / "maps" / f"{name}.png")
            rows = [np.array([x1 + x2, y1 + y2, 2 * (x2 - x1), 2 * (y2 - y1)]) / (2 * size) for x1, y1, x2, y2 in boxes]
            (into / "labels" / f"{name}.txt").write_text("".join(f"0 {' '.join(map(str, row))}\n" for row in rows))

    return _draw_once(Path(folder), draw)


def _detection_image(size: int, rng: np.random.Generator) -> tuple[Image.Image, Image.Image, list[Box]]:
    image = sky(size, size, rng)
    ids = Image.new("L", (size, size))
    boxes: list[Box] = []
    for length in sorted(np.exp(rng.uniform(np.log(4), np.log(min(200, size * 0.8)), 8)), reverse=True):
        pieces = pose(_AIRFRAMES[rng.integers(len(_AIRFRAMES))], length, rng)
        corner = (size - extent(pieces)) * rng.random(2)
        left, top = corner - 1
        right, bottom = corner + extent(pieces) + 1
        if not any(left < x2 and x1 < right and top < y2 and y1 < bottom for x1, y1, x2, y2 in boxes):
            mask = paint(image, pieces, corner, rng)
            if box := mask.getbbox():
                boxes.append(box)
                ids.paste(len(boxes), mask=mask)
    grain = rng.normal(0, 10, (size, size, 1))
    return Image.fromarray((np.asarray(image) + grain).clip(0, 255).astype(np.uint8)), ids, boxes


def _draw_once(folder: Path, draw: Callable[[Path], None]) -> Path:
    """The folder appears only when it is complete, and only one process draws it."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                partial = folder.with_name(f".{folder.name}.drawing")
                shutil.rmtree(partial, ignore_errors=True)
                draw(partial)
                partial.rename(folder)
    return folder
