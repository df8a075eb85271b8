"""`area` and `mask_area` in the targets of `SemanticMapDataset`."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from aircraft_torch import InputError, PixelLevelMAP, SemanticMapDataset, count_pixels, evaluate_detection_files

# Four boxes of 40×40. A segmentation covers the left 10 columns of its box, and the map the top 5 rows.
STATED = [("area", "segmentation"), ("area",), ("segmentation",), ()]


@pytest.fixture
def write(tmp_path):
    def write(keys=("area", "segmentation"), maps=False):
        annotations = []
        values = np.zeros((100, 200), np.uint8)
        for index, stated in enumerate(STATED):
            x = 50 * index
            values[10:15, x : x + 40] = index + 1
            sizes = {"area": 300.5, "segmentation": [[x, 10, x + 10, 10, x + 10, 50, x, 50]]}
            row = {"image_id": 1, "category_id": 1, "bbox": [x, 10, 40, 40]}
            annotations.append(row | {key: sizes[key] for key in stated if key in keys})
        images = [{"id": id_, "file_name": f"{name}.png", "width": 200, "height": 100} for id_, name in enumerate("za")]
        (tmp_path / "truth.json").write_text(json.dumps({"images": images[::-1], "annotations": annotations}))
        (tmp_path / "maps").mkdir(exist_ok=True)
        Image.fromarray(values).save(tmp_path / "maps/a.png")
        for name in "az":
            Image.new("RGB", (200, 100)).save(tmp_path / f"{name}.png")
        return tmp_path, tmp_path / "truth.json", tmp_path / "maps" if maps else None

    return write


def sizes_of(target):
    return [target[key].tolist() if key in target else None for key in ("area", "mask_area")]


@pytest.mark.parametrize(
    ("keys", "maps", "expected"),
    [
        (("area", "segmentation"), False, [[300.5, 300.5, 400, 1600], [400, 300.5, 400, 1600]]),
        (("area", "segmentation"), True, [[300.5, 300.5, 200, 200], [400, 300.5, 400, 1600]]),
        (("area",), False, [[300.5, 300.5, 1600, 1600], None]),
        (("segmentation",), False, [None, [400, 1600, 400, 1600]]),
        ((), True, [None, None]),
    ],
)
def test_sizes_in_the_target(keys, maps, expected, write):
    files = write(keys, maps)
    for transforms in (None, v2.RandomHorizontalFlip(1), v2.Pad(9, fill=114), lambda *sample: sample):
        dataset = SemanticMapDataset(*files, transforms)
        assert sizes_of(dataset[1][1]) == expected
        assert sizes_of(dataset[0][1]) == [column and [] for column in expected]
    target = pickle.loads(pickle.dumps(SemanticMapDataset(*files, v2.Resize(200))))[1][1]
    assert sizes_of(target) == [column and [4 * size for size in column] for column in expected]
    assert all(target[key].dtype == torch.float64 for key in {"area", "mask_area"} & target.keys())
    assert target["boxes"].dtype == torch.float32
    assert not {"masks", "padding_probe"} & target.keys()


@pytest.mark.parametrize("protocol", ["pixel", "coco", "aitod"])
@pytest.mark.parametrize("maps", [False, True])
@pytest.mark.parametrize("keys", [("area", "segmentation"), ("area",), ("segmentation",)])
def test_the_dataset_gives_the_sizes_of_the_files_route(protocol, maps, keys, write):
    images, truth, maps = write(keys, maps)
    (images / "none.json").write_text("[]")
    expected = evaluate_detection_files(truth, images / "none.json", maps=maps, protocol=protocol)
    metric = PixelLevelMAP(protocol)
    nothing = {"boxes": torch.zeros(0, 4), "scores": torch.zeros(0), "labels": torch.zeros(0, dtype=torch.int64)}
    metric.update([nothing] * 2, [target for _, target in SemanticMapDataset(images, truth, maps)])
    assert metric.report().matches.gt.pixels.tolist() == expected.matches.gt.pixels.tolist()


def test_an_area_column_of_text(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "a.png")
    (tmp_path / "truth.csv").write_text("image,class,x1,y1,x2,y2,area\na,cat,0,0,40,40,300")
    assert sizes_of(SemanticMapDataset(tmp_path, tmp_path / "truth.csv")[0][1]) == [[300], None]


@pytest.mark.parametrize("after", [[], [v2.SanitizeBoundingBoxes()], [v2.ToPureTensor()]])
@pytest.mark.parametrize(
    ("maps", "expected"),
    [
        (False, [[300.5 / 4, 400, 800], [300.5 / 4, 400, 800]]),
        (True, [[300.5 / 4, 200, 100], [300.5 / 4, 400, 800]]),
    ],
)
def test_a_crop_drops_one_object_and_cuts_others(after, maps, expected, write):
    def crop(image, target):
        return v2.CenterCrop((100, 90))(*v2.Pad([0, 0, 50, 0])(image, target))  # x from 80 to 170

    assert sizes_of(SemanticMapDataset(*write(maps=maps), v2.Compose([crop, *after]))[1][1]) == expected


def test_a_cut_segmentation_is_counted_again_and_scales_the_area(write):
    target = SemanticMapDataset(*write(), v2.CenterCrop((100, 190)))[1][1]  # half the mask, an eighth of the box
    assert (target["area"][0], target["mask_area"][0]) == (300.5 / 2, 200)


@pytest.mark.parametrize("fill", [1, 3])
def test_padding_does_not_add_to_an_object_whose_value_it_has(fill, write):
    target = SemanticMapDataset(*write(maps=True), v2.Pad(9, fill=fill))[1][1]
    assert count_pixels(target["semantic_map"], target["object_ids"]).tolist() == [200] * 4
    assert target["mask_area"].tolist() == [400, 300.5, 400, 1600]


@pytest.mark.parametrize("transforms", [None, v2.ToImage()])
def test_polygons_at_another_scale_than_their_boxes_are_an_error(transforms, write):
    images, truth, _ = write(["segmentation"])
    content = json.loads(truth.read_text())
    for row in content["annotations"]:
        row["segmentation"] = [[value / 4 for value in polygon] for polygon in row.get("segmentation", [])]
    truth.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"annotation 3: .*lie outside their box.*trust=True"):
        SemanticMapDataset(images, truth, transforms=transforms)[1]
    assert SemanticMapDataset(images, truth, transforms=transforms, trust=True)[1][1]["mask_area"][0] < 40
