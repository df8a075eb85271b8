import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torchvision
from PIL import ExifTags, Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

from aircraft_torch import DatasetError, FGVCAircraft, InputError, collate_detection
from aircraft_torch.datasets.hierarchy import LEVELS
from aircraft_torch.datasets.splits import SPLITS


def has_magenta(image):
    """In the stand-in, only the banner has more red than green."""
    pixels = np.asarray(image).astype(int)
    return (pixels[..., 0] > pixels[..., 1] + 60).any()


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("data", ["demo", "stand_in"])
def test_equals_torchvision(data, split, level, request):
    root = request.getfixturevalue(data)
    dataset = FGVCAircraft(root, split, level, remove_banner=False)
    expected = torchvision.datasets.FGVCAircraft(root, split, level)
    assert dataset.classes == expected.classes
    assert dataset.class_to_idx == expected.class_to_idx
    assert dataset.targets == expected._labels
    assert [str(dataset.annotations.image_path(name)) for name in dataset.names] == expected._image_files
    for index in (0, len(dataset) // 3, -1):
        assert dataset[index][0].tobytes() == expected[index][0].tobytes()
        assert dataset[index][1] == expected[index][1]


def test_the_real_hierarchy(stand_in):
    variants = FGVCAircraft(stand_in)
    makers = FGVCAircraft(stand_in, annotation_level="manufacturer")
    hierarchy = variants.hierarchy
    assert [len(hierarchy.classes(level)) for level in LEVELS] == [100, 70, 30]
    assert hierarchy.parents("variant", "manufacturer")[variants.targets].tolist() == makers.targets
    assert "F/A-18" in variants.classes
    families = hierarchy.classes("family")
    parents = hierarchy.parents("variant", "family")
    own = [families[parents[i]] == name for i, name in enumerate(variants.classes) if name in families]
    assert own == [True] * 51


def test_all_real_boxes_lie_inside_their_canvas(stand_in):
    lines = (stand_in / "fgvc-aircraft-2013b/data/images_box.txt").read_text().splitlines()
    stated = {int(name): list(map(int, box)) for name, *box in map(str.split, lines)}
    seen = 0

    def blank(path):
        with Image.open(path) as file:
            return torch.empty(3, file.height, file.width, device="meta")

    for split in ("trainval", "test"):
        for image, target in FGVCAircraft(stand_in, split, loader=blank, target_keys=["boxes", "image_id"]):
            (height, width) = image.shape[1:]
            (left, top, right, bottom) = stated[target["image_id"]]
            ((x1, y1, x2, y2),) = target["boxes"].tolist()
            assert target["boxes"].canvas_size == (height, width)
            assert 0 <= x1 < x2 <= width
            assert 0 <= y1 < y2 <= height
            assert (x1, y1, x2, y2) == (max(left - 1, 0), max(top - 1, 0), right, min(bottom, height))
            seen += 1
    assert seen == 10_000


@pytest.mark.parametrize("crop_to_box", [False, True])
@pytest.mark.parametrize("size", [None, 40, 100, 256, (512, 512), (90, 700), 1200])
def test_the_banner_is_cut_before_any_resizing(stand_in, size, crop_to_box):
    """Also against the plain way: decode, crop, then `v2.Resize`."""
    whole = FGVCAircraft(stand_in, "test", remove_banner=False, target_keys="all")
    dataset = FGVCAircraft(stand_in, "test", size=size, crop_to_box=crop_to_box, target_keys="all")
    for index in range(0, 3333, 333):
        (image, target) = dataset[index]
        (plain, plain_target) = whole[index]
        assert has_magenta(plain)
        x1, y1, x2, y2 = plain_target["boxes"][0].int().tolist() if crop_to_box else (0, 0, *plain.size)
        region = y1, x1, min(y2, plain.height - 20) - y1, x2 - x1
        plain = v2.functional.crop(plain, *region)
        boxes = v2.functional.crop(plain_target["boxes"], *region)
        if size is not None:
            plain, boxes = v2.Resize(size)(plain, boxes)
        assert (image.size, target["boxes"].canvas_size) == (plain.size, boxes.canvas_size)
        assert has_magenta(image) <= has_magenta(plain)  # the file's own compression may tint the last row
        assert torch.allclose(target["boxes"], boxes, atol=1e-3)
        assert np.abs(np.asarray(image, float) - np.asarray(plain)).mean() <= (0 if size is None else 4.5)


@pytest.mark.parametrize("size", [None, 40, 256, 900])
@pytest.mark.parametrize("height", [660, 661, 667])
def test_no_banner_row_is_left_at_any_decoding_scale(own_demo, height, size):
    dataset = FGVCAircraft(own_demo, size=size)
    image = Image.new("L", (800, height))
    image.paste(255, (0, height - 20, 800, height))
    image.save(own_demo / "images" / f"{dataset.names[0]}.jpg", quality=100)
    assert np.asarray(dataset[0][0]).max() < 25


@pytest.mark.parametrize(
    ("options", "size", "box"),
    [
        ({}, (192, 128), [0, 28, 100, 128]),
        ({"remove_banner": False}, (192, 148), [0, 28, 100, 140]),
        ({"size": 64}, (96, 64), [0, 14, 50, 64]),
        ({"crop_to_box": True, "size": (20, 30)}, (30, 20), [0, 0, 30, 20]),
    ],
)
def test_a_box_counts_from_one_and_is_clamped_to_the_image(own_demo, options, size, box):
    names = FGVCAircraft(own_demo).names
    (own_demo / "images_box.txt").write_text("".join(f"{name} 0 29 100 140\n" for name in names))
    image, target = FGVCAircraft(own_demo, target_keys="boxes", **options)[0]
    assert image.size == size
    assert target["boxes"].tolist() == [box]


def test_targets_follow_v2_transforms_and_collate(demo):
    image, target = FGVCAircraft(demo, "val", "family", target_keys="all")[7]
    assert (target["labels"].tolist(), target["variant"], target["family"], target["manufacturer"]) == ([1], 3, 1, 0)
    assert (target["boxes"].dtype, target["boxes"].shape, image.size) == (torch.float32, (1, 4), (192, 128))
    dataset = FGVCAircraft(
        demo, "val", target_keys="all", transforms=v2.Compose([v2.RandomHorizontalFlip(1), v2.ToImage()])
    )
    _, targets = next(iter(DataLoader(dataset, 8, collate_fn=collate_detection)))
    x1, y1, x2, y2 = target["boxes"][0].tolist()
    assert isinstance(targets[7]["boxes"], tv_tensors.BoundingBoxes)
    assert targets[7]["boxes"].tolist() == [[192 - x2, y1, 192 - x1, y2]]
    assert f"{targets[7]['image_id']:07d}" == dataset.names[7]


def test_transforms_and_loaders_as_in_torchvision(demo):
    dataset = FGVCAircraft(
        demo, "val", "variant", None, str, False, lambda path: v2.functional.pil_to_tensor(Image.open(path)), size=32
    )
    dataset.transform = torch.Tensor.size
    assert dataset[0] == ((3, 32, 48), "0")
    assert FGVCAircraft(demo, loader=str, remove_banner=False)[0][0].endswith(".jpg")


@pytest.mark.parametrize(
    "layout", ["fgvc-aircraft-2013b/data", "data", ".", "fgvc-aircraft-2013b/fgvc-aircraft-2013b/data", "fgvc_aircraft"]
)
def test_layouts_and_that_nothing_is_written(layout, demo, tmp_path):
    shutil.copytree(demo / "fgvc-aircraft-2013b/data", tmp_path / layout, dirs_exist_ok=True)
    before = {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}
    assert FGVCAircraft(tmp_path, download=True, target_keys="all")[3][0] == FGVCAircraft(demo)[3][0]
    assert {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]} == before


def test_lists_saved_on_windows(demo, own_demo):
    for file in own_demo.glob("*.txt"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \r\n\r\n"))
    dataset = FGVCAircraft(own_demo, crop_to_box=True)
    clean = FGVCAircraft(demo, crop_to_box=True)
    assert dataset.names == clean.names
    assert dataset.targets == clean.targets
    assert dataset.hierarchy == clean.hierarchy
    assert dataset[0] == clean[0]


def test_a_missing_image_fails_at_construction(own_demo):
    name = FGVCAircraft(own_demo).names[5]
    (own_demo / "images" / f"{name}.jpg").unlink()
    with pytest.raises(RuntimeError, match=f"{name}.jpg is missing"):
        FGVCAircraft(own_demo)
    with pytest.raises(RuntimeError, match="download=True"):
        FGVCAircraft(own_demo / "images")


@pytest.mark.parametrize("size", [None, 30])
@pytest.mark.parametrize(
    ("mode", "options"), [("L", {}), ("CMYK", {}), ("RGB", {"progressive": True}), ("RGB", {"format": "PNG"})]
)
def test_every_kind_of_file_comes_out_as_unrotated_rgb(own_demo, mode, options, size):
    dataset = FGVCAircraft(own_demo, size=size)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (192, 148), (90, 90, 90)).convert(mode).save(
        own_demo / "images" / f"{dataset.names[0]}.jpg", exif=exif, **options
    )
    image, _ = dataset[0]
    assert (image.mode, image.size) == ("RGB", (45, 30) if size else (192, 128))
    assert image.getpixel((5, 5)) == pytest.approx((90, 90, 90), abs=2)


@pytest.mark.parametrize(("size", "scale"), [(500, 1), (256, 2), (128, 4)])
def test_a_jpeg_is_decoded_at_the_smallest_scale_that_covers_the_size(own_demo, size, scale):
    """The same file is decoded at that scale by Pillow alone, and stored without loss as a second sample."""
    dataset = FGVCAircraft(own_demo, size=(size, size), remove_banner=False)
    jpeg, lossless = (own_demo / "images" / f"{name}.jpg" for name in dataset.names[:2])
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (604, 900, 3), np.uint8)).save(jpeg)
    with Image.open(jpeg) as plain:
        plain.draft(None, (900 // scale, 604 // scale))
        plain.save(lossless, "PNG")
    assert dataset[0][0].tobytes() == dataset[1][0].tobytes()


@pytest.mark.parametrize("size", [None, 30])
@pytest.mark.parametrize("kept", [0, 1500])
def test_a_corrupt_image_is_named(own_demo, kept, size):
    dataset = FGVCAircraft(own_demo, size=size)
    path = own_demo / "images" / f"{dataset.names[0]}.jpg"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DatasetError, match=path.name):
        dataset[0]


@pytest.mark.parametrize(
    "options",
    [
        {"split": "dev"},
        {"annotation_level": "model"},
        {"target_keys": ["box"]},
        {"size": 0},
        {"size": 2.5},
        {"cache": "c"},
    ],
)
def test_bad_arguments(demo, options):
    with pytest.raises(InputError):
        FGVCAircraft(demo, **options)


def test_spawned_workers_map_the_cache_and_get_no_copy(demo, tmp_path):
    dataset = FGVCAircraft(demo, transform=v2.PILToTensor(), size=(200, 200), cache=tmp_path)
    images, labels = next(iter(DataLoader(dataset, len(dataset), num_workers=1, multiprocessing_context="spawn")))
    assert labels.tolist() == dataset.targets
    assert torch.equal(images[9], dataset[9][0])
    assert len(pickle.dumps(dataset)) < images.numel() / 200


def test_samples_are_read_from_arrays_that_workers_can_share(stand_in):
    dataset = FGVCAircraft(stand_in, target_keys="all")
    dataset[0]
    assert all(len(value) <= 100 for value in vars(dataset).values() if isinstance(value, list | dict | tuple))


def test_the_demo_set_is_balanced_and_marked(demo):
    dataset = FGVCAircraft(demo, "test")
    assert Counter(dataset.targets) == dict.fromkeys(range(12), 2)
    assert dataset.annotations.synthetic
