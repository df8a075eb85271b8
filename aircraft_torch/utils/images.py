"""Read images, their sizes, and maps of object ids."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin
from torch import Tensor

from aircraft_torch.errors import InputError, LimitError
from aircraft_torch.utils.files import read_first_bytes
from aircraft_torch.utils.text_table import TextTable, vocabulary

MAX_MAP_PIXELS = 1 << 27

_MAP_FORMATS = ("PNG", "BMP", "GIF", "PPM", "TIFF")
_MAP_MODES = ("1", "L", "LA", "P", "PA", "I", "I;16", "I;16B", "RGB", "RGBA")
_UNDO_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
# A JPEG's header is a list of segments, each with a marker and a length.
_HEADER_BYTES = 1 << 13
_SEGMENT = struct.Struct(">HH")
_FRAME_SIZE = struct.Struct(">5xHH")
_START_OF_IMAGE = b"\xff\xd8"
_START_OF_SCAN = 0xFFDA
_FRAMES = (0xFFC0, 0xFFC1, 0xFFC2)  # baseline, extended and progressive
# Tables, comments and applications' data, except APP1, which may hold an orientation.
_SKIPPED_SEGMENTS = {0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, 0xFFE0, *range(0xFFE2, 0xFFF0)}

SIZE_COLUMNS = {"image": "imageid imagename name file filename", "width": "w", "height": "h"}


@contextmanager
def image_errors(path: Path | str, kind: type[Exception] = InputError) -> Iterator[None]:
    """Pillow's errors do not say which file caused them. Inside this block they become a `kind` that does."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise LimitError(f"{path}: {error}") from None
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        raise kind(f"{path} cannot be read as an image: {error}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    """An image in 8-bit RGB. Pillow alone would clip 16-bit grey levels at 255, so they are scaled first."""
    if image.mode.startswith("I") or image.mode == "F":
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
            raise ValueError("its pixels have no standard range: save it with 8 or 16 unsigned bits a channel")
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def _orientation(file: Image.Image) -> int:
    """The EXIF orientation in a file's header. A PNG's own `getexif` would decode all pixels to look behind them."""
    orientation = Image.Image.getexif(file).get(ExifTags.Base.Orientation, 1)
    return int(orientation) if orientation in _UNDO_ORIENTATION else 1


def _stored_size(file: Image.Image) -> tuple[int, int]:
    if isinstance(file, TiffImagePlugin.TiffImageFile):  # Pillow gives the size after turning for TIFF alone
        return file.tag_v2[TiffImagePlugin.IMAGEWIDTH], file.tag_v2[TiffImagePlugin.IMAGELENGTH]
    return file.size


def upright_size(path: Path | str) -> tuple[int, int]:
    """Width and height as a viewer shows the image, which is what normalised boxes refer to."""
    with suppress(OSError, struct.error):
        if size := _size_of_plain_jpeg(read_first_bytes(str(path), _HEADER_BYTES)):
            return size
    with image_errors(path), Image.open(path) as file:
        width, height = _stored_size(file)
        return (height, width) if _orientation(file) >= 5 else (width, height)


def _size_of_plain_jpeg(header: bytes) -> tuple[int, int] | None:
    """None unless it is a JPEG without EXIF or XMP. Pillow, which reads its tables too, takes three times as long."""
    if not header.startswith(_START_OF_IMAGE):
        return None
    size = None
    place = len(_START_OF_IMAGE)
    while True:
        marker, length = _SEGMENT.unpack_from(header, place)
        if marker == _START_OF_SCAN:
            return size
        if marker in _FRAMES:
            height, width = _FRAME_SIZE.unpack_from(header, place)
            size = (width, height) if width and height else None
        elif marker not in _SKIPPED_SEGMENTS:
            return None
        place += 2 + length


def _as_labelled(file: Image.Image, size: tuple[int, int] | None, upright: bool) -> Image.Image:
    """Decode a file, turned as its EXIF tag says if the labels see it `upright`, or if only then it has `size`."""
    orientation = _orientation(file)
    if orientation == 1:
        file.load()
        return file
    upright = upright or size not in (None, _stored_size(file))
    image = ImageOps.exif_transpose(file)  # Pillow turns a TIFF in any case, so every format is turned and turned back
    return image if upright else image.transpose(_UNDO_ORIENTATION[orientation])


def read_image(path: Path, size: tuple[int, int], upright: bool) -> Image.Image:
    """An image in RGB, which must have the width and height that its labels give."""
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that it has to turn.
    with image_errors(path), path.open("rb") as stream, Image.open(stream) as file:
        image = to_rgb(_as_labelled(file, size, upright)).copy()
    if image.size != size:
        raise InputError(f"{path} is {image.width}×{image.height} but is labelled as {size[0]}×{size[1]}")
    return image


def read_sizes(path: Path) -> dict[str, tuple[int, int]]:
    """Read a table of image, width and height."""
    table = TextTable(path, 3, vocabulary(SIZE_COLUMNS))
    columns = table.columns(table.header or list(SIZE_COLUMNS), phrase="image", numeric=("width", "height"))
    sizes: dict[str, tuple[int, int]] = {}
    for row, (width, height) in enumerate(columns.numbers("width", "height").T.tolist()):
        name = columns.cells["image"][row]
        if not all(1 <= side < 2**31 and side % 1 == 0 for side in (width, height)):
            raise columns.error(row, f"{width:g}×{height:g} is not a size in whole pixels")
        if sizes.setdefault(name.strip(), (int(width), int(height))) != (width, height):
            raise columns.error(row, f"{name} is listed twice with different sizes")
    return sizes


def read_map(
    path: Path, size: tuple[int, int] | None = None, *, grey_colours: bool = True, upright: bool = False
) -> Tensor:
    """`[H, W]` values: a grey level of 8 or 16 bits, a palette's index, or R + 256 G + 65536 B.

    Args:
        path: a lossless image.
        size: the width and height that the map must have.
        grey_colours: read a colour file in which every pixel is grey as its grey levels.
        upright: the labels see the map turned as its EXIF tag says.
    """
    with image_errors(path), path.open("rb") as stream, Image.open(stream) as image:
        if image.width * image.height > MAX_MAP_PIXELS:
            raise LimitError(f"{path} is {image.width}×{image.height}, past the limit of {MAX_MAP_PIXELS:,} pixels")
        lossy = image.format not in _MAP_FORMATS or "jpeg" in str(image.info.get("compression"))
        narrowed = image.mode.startswith("RGB") and ";16" in str(image.tile)  # Pillow keeps 8 bits of each colour
        if lossy or narrowed or image.mode not in _MAP_MODES:
            raise InputError(f"{path} does not keep ids exact: save maps as PNG (grey, palette or 8-bit RGB)")
        values = np.asarray(_as_labelled(image, size, upright))
    height, width = values.shape[:2]
    if size not in (None, (width, height)):
        raise InputError(f"{path} is {width}×{height} but its image is {size[0]}×{size[1]}")
    if values.ndim == 3:
        grey = values.shape[2] == 2 or (grey_colours and (values[..., 1:3] == values[..., :1]).all())
        red, *others = np.moveaxis(values, 2, 0)
        values = red if grey else red + (others[0].astype(np.int32) << 8) + (others[1].astype(np.int32) << 16)
    return torch.from_numpy(values.astype(np.uint8 if values.itemsize == 1 else np.int32))
