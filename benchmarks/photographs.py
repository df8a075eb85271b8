"""A stand-in for FGVC-Aircraft with its counts, picture sizes and mean file size (275 kB). It shows no aircraft."""

import os

import numpy as np
from PIL import Image

from aircraft_torch import Hierarchy
from aircraft_torch.datasets.annotations import ARCHIVE_FOLDER, write_annotations

SIZES = [(800, 545), (1024, 695), (1024, 695), (1024, 695), (1024, 780), (1200, 812), (1200, 812), (1600, 1079)]


def texture(size, rng):
    def noise(cell, strength, channels):
        coarse = rng.normal(128, strength, (size[1] // cell, size[0] // cell, channels)).clip(0, 255).astype(np.uint8)
        return np.atleast_3d(Image.fromarray(coarse.squeeze()).resize(size)) - 128.0

    return Image.fromarray((128 + noise(30, 40, 3) + noise(4, 9, 1) + noise(1, 4.9, 1)).clip(0, 255).astype(np.uint8))


def dataset_root(options):
    """The root that the options name, or a stand-in in their scratch folder."""
    if options.root is None:
        options.root, rng = options.scratch / "stand_in", np.random.default_rng(options.seed)
        data = options.root / ARCHIVE_FOLDER / "data"
        (data / "images").mkdir(parents=True)
        for index, size in enumerate(SIZES):
            texture(size, rng).save(options.root / f"{index}.jpg", quality=90)
        samples = [(f"{number:07d}", number % 100) for number in range(10_000)]
        for name, _ in samples:
            os.link(options.root / f"{rng.integers(len(SIZES))}.jpg", data / "images" / f"{name}.jpg")
        classes = {
            level: [f"{level} {i}" for i in range(n)]
            for level, n in (("variant", 100), ("family", 70), ("manufacturer", 30))
        }
        hierarchy = Hierarchy(classes, np.arange(100) % 70, np.arange(70) % 30)
        splits = {"train": samples[:3334], "val": samples[3334:6667], "test": samples[6667:]}
        write_annotations(data, hierarchy, splits, {name: (10, 100, 790, 500) for name, _ in samples})
    return options.root
