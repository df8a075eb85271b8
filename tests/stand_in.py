"""A full-size FGVC-Aircraft for tests: given annotation files, and pictures that show no aircraft."""

import os
import shutil

import numpy as np
from PIL import Image

SIZES = [(800, 545), (900, 687), (1024, 695), (1024, 780), (1200, 812), (1280, 865), (1400, 945), (1600, 1079)]
MAGENTA = (255, 0, 255)


def picture(size, rng):
    """Green-grey with a magenta banner."""
    coarse = Image.fromarray(rng.integers(60, 200, (size[1] // 24, size[0] // 24), np.uint8)).resize(size)
    pixels = (np.asarray(coarse)[..., None] + [-20, 20, -20]).clip(0, 255).astype(np.uint8)
    pixels[-20:] = MAGENTA
    return Image.fromarray(pixels)


def build_stand_in(annotations, root):
    """Each image is a link to the smallest of a few pictures that holds its box."""
    data, rng = root / "fgvc-aircraft-2013b" / "data", np.random.default_rng(0)
    (data / "images").mkdir(parents=True)
    for file in annotations.glob("*.txt"):
        shutil.copyfile(file, data / file.name)
    for size in SIZES:
        picture(size, rng).save(root / f"{size[1]}.jpg", quality=90)
    for line in (data / "images_box.txt").read_text().splitlines():
        name, _, _, right, bottom = line.split()
        height = next(h for w, h in SIZES if w >= int(right) and h >= int(bottom))
        os.link(root / f"{height}.jpg", data / "images" / f"{name}.jpg")
    return root
