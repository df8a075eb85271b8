"""The quick reading of a JPEG's size agrees with Pillow."""

import pytest
from PIL import Image, ImageOps

from aircraft_torch import InputError
from aircraft_torch.utils import images

TURNED = Image.Exif()
TURNED[0x0112] = 6
FAKE_FRAME = b"\xff\xc0\x00\x11\x08\x00\x01\x00\x01"


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize(
    ("options", "needs_pillow"),
    [
        ({}, False),
        ({"progressive": True}, False),
        ({"icc_profile": FAKE_FRAME * 400, "comment": FAKE_FRAME}, False),
        ({"icc_profile": FAKE_FRAME * 4000}, True),
        ({"exif": TURNED}, True),
    ],
)
def test_sizes_are_those_that_a_viewer_shows(tmp_path, monkeypatch, mode, options, needs_pillow):
    path = tmp_path / "a.jpg"
    Image.new(mode, (300, 17)).save(path, **options)
    with Image.open(path) as image:
        shown = ImageOps.exif_transpose(image).size
    if not needs_pillow:
        monkeypatch.setattr(Image, "open", None)
    assert images.upright_size(path) == shown


@pytest.mark.parametrize("length", [0, 1, 2, 10, 160, 170])
def test_a_jpeg_that_ends_in_its_header_is_refused(tmp_path, length):
    path = tmp_path / "a.jpg"
    Image.new("RGB", (300, 17)).save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match=r"a\.jpg cannot be read as an image"):
        images.upright_size(path)
