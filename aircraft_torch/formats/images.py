"""Image files: photographs, their sizes, and maps of ids."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from aircraft_torch.errors import InputError, LimitError
from aircraft_torch.formats.table import TextTable, vocabulary

MAX_MAP_PIXELS = 1 << 27

_MAP_FORMATS = ("PNG", "BMP", "GIF", "PPM", "TIFF")
_MAP_MODES = ("1", "L", "LA", "P", "PA", "I", "I;16", "I;16B", "RGB", "RGBA")
_SIZE_COLUMNS = {"image": "imageid imagename name file filename", "width": "w", "height": "h"}
_SIZE_VOCABULARY = vocabulary(_SIZE_COLUMNS)


@contextmanager
def naming_faults(path: Path | str, kind: type[Exception] = InputError) -> Iterator[None]:
    """Pillow's errors do not say which file is at fault. Inside this block they become a `kind` that does."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise LimitError(f"{path}: {error}") from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        raise kind(f"{path} cannot be read as an image: {error}") from error


def upright_size(path: Path) -> tuple[int, int]:
    """Width and height as a viewer shows the image, which is what normalised boxes refer to."""
    with naming_faults(path), Image.open(path) as image:
        turned = image.format in ("JPEG", "MPO") and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def read_sizes(path: Path) -> dict[str, tuple[int, int]]:
    """Read a table of image, width and height."""
    table = TextTable(path, 3, _SIZE_VOCABULARY)
    columns, sizes = table.columns(table.header or list(_SIZE_COLUMNS), phrase="image"), dict[str, tuple[int, int]]()
    for row, (name, (width, height)) in enumerate(
        zip(columns.cells["image"], columns.numbers("width", "height").T, strict=True)
    ):
        if not all(1 <= side < 2**31 and side % 1 == 0 for side in (width, height)):
            raise columns.fault(row, f"{width:g}×{height:g} is not a size in whole pixels")
        if sizes.setdefault(name.strip(), (int(width), int(height))) != (width, height):
            raise columns.fault(row, f"{name} is listed twice with different sizes")
    return sizes


def read_map(path: Path, size: tuple[int, int] | None = None, *, grey_colours: bool = True) -> Tensor:
    """`[H, W]` values: a grey level of 8 or 16 bits, a palette's index, or R + 256 G + 65536 B.

    Args:
        path: a lossless image.
        size: the width and height that the map must have.
        grey_colours: read a colour file in which every pixel is grey as its grey levels.
    """
    with naming_faults(path), Image.open(path) as image:
        if image.width * image.height > MAX_MAP_PIXELS:
            raise LimitError(f"{path} is {image.width}×{image.height}, past the limit of {MAX_MAP_PIXELS:,} pixels")
        lossy = image.format not in _MAP_FORMATS or "jpeg" in str(image.info.get("compression"))
        narrowed = image.mode.startswith("RGB") and ";16" in str(image.tile)  # Pillow keeps 8 bits of each colour
        if lossy or narrowed or image.mode not in _MAP_MODES:
            raise InputError(
                f"{path} does not keep ids exact: save maps as PNG in grey, with a palette, or in 8-bit RGB"
            )
        if size not in (None, image.size):
            raise InputError(f"{path} is {image.width}×{image.height} but its image is {size[0]}×{size[1]}")
        values = np.asarray(image)
    if values.ndim == 3:
        grey = values.shape[2] == 2 or (grey_colours and (values[..., 1:3] == values[..., :1]).all())
        red, *others = np.moveaxis(values, 2, 0)
        values = red if grey else red + (others[0].astype(np.int32) << 8) + (others[1].astype(np.int32) << 16)
    return torch.from_numpy(values.astype(np.uint8 if values.itemsize == 1 else np.int32))
