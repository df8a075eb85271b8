"""Every way to state an object's pixels, on generated files whose counts are known. No public data is needed."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from aircraft_torch import InputError, Source, evaluate_detection_files
from tests.detection.formats import samples

# One image of 20×10. Each shape fills the left part of its 8×6 box: 2×6 pixels, and 5×6.
BOXES = [[1, 2, 8, 6], [11, 2, 8, 6]]
PIXELS = [12, 30]
SIZE = [10, 20]
SEGMENTATIONS = {
    "polygons": [[[1, 2, 3, 2, 3, 8, 1, 8]], [[11, 2, 13, 2, 13, 8, 11, 8], [13, 2, 16, 2, 16, 8, 13, 8]]],
    "flat polygons": [[1, 2, 3, 2, 3, 8, 1, 8], [11, 2, 16, 2, 16, 8, 11, 8]],
    "run lengths": [
        {"size": SIZE, "counts": [12, 6, 4, 6, 172]},
        {"size": SIZE, "counts": [112, 6, 4, 6, 4, 6, 4, 6, 4, 6, 42]},
    ],
    "packed run lengths": [{"size": SIZE, "counts": "<640X5"}, {"size": SIZE, "counts": "`3640000000V1"}],
}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).write_text(json.dumps(content))
    return name


def rows(**columns):
    return [
        {"image_id": 7, "category_id": 1, "bbox": box} | {key: column[index] for key, column in columns.items()}
        for index, box in enumerate(BOXES)
    ]


def dataset(annotations):
    images = [{"id": 7, "file_name": "a.jpg", "width": 20, "height": 10}]
    return write("gt.json", {"images": images, "categories": [{"id": 1, "name": "cat"}], "annotations": annotations})


def results(**columns):
    return write("pred.json", rows(score=[0.9, 0.8], **columns))


def map_of(first, second, dtype):
    values = np.zeros(SIZE, dtype)
    values[2:8, 1:3] = first
    values[2:8, 11:16] = second
    Path("maps").mkdir()
    return values


def pixels(report, side):
    instances = getattr(report.matches, side)
    return instances.pixels[instances.geometry.bounds()[:, 0].argsort()].tolist()


@pytest.mark.parametrize("form", SEGMENTATIONS)
@pytest.mark.parametrize(
    ("protocol", "gt_pixels", "pred_pixels"), [("pixel", PIXELS, PIXELS), ("coco", [13, 31], [48, 48])]
)
def test_segmentations_and_areas(form, protocol, gt_pixels, pred_pixels):
    columns = {"segmentation": SEGMENTATIONS[form], "area": [13, 31]}
    report = evaluate_detection_files(dataset(rows(**columns)), results(**columns), protocol=protocol)
    assert pixels(report, "gt") == gt_pixels
    assert pixels(report, "pred") == pred_pixels
    assert report.summary["map"] == pytest.approx(1)


@pytest.mark.parametrize(("size_by", "expected"), [("area", [13, 31]), ("box", [48, 48])])
def test_size_by(size_by, expected):
    gt = dataset(rows(segmentation=SEGMENTATIONS["polygons"], area=[13, 31]))
    assert pixels(evaluate_detection_files(gt, results(), size_by=size_by), "gt") == expected


def test_only_text_states_the_area_of_a_prediction():
    gt = dataset(rows())
    Path("pred.csv").write_text("image,class,score,left,top,w,h,area\na,cat,0.9,1,2,8,6,12")
    assert pixels(evaluate_detection_files(gt, "pred.csv"), "pred") == [12]
    content = json.loads(Path(gt).read_text()) | {"annotations": rows(score=[0.9, 0.8], area=PIXELS)}
    assert pixels(evaluate_detection_files(gt, write("pred.json", content)), "pred") == [48, 48]


@pytest.mark.parametrize("form", SEGMENTATIONS)
def test_a_result_without_a_box_takes_its_masks(form):
    pred = results(segmentation=SEGMENTATIONS[form], bbox=[[], []])
    report = evaluate_detection_files(dataset(rows()), pred, protocol="coco")
    assert sorted(report.matches.pred.geometry.bounds().tolist()) == [[1, 2, 3, 8], [11, 2, 16, 8]]
    assert pixels(report, "pred") == PIXELS


def test_a_predicted_mask_is_misplaced_only_if_it_avoids_its_box():
    whole_image = [{"size": SIZE, "counts": [0] + [1, 4] * 40}] * 2  # every fifth row
    boxes = [[1, 2, 4, 4], [11, 2, 4, 4]]
    report = evaluate_detection_files(dataset(rows(bbox=boxes)), results(segmentation=whole_image, bbox=boxes))
    assert pixels(report, "pred") == [40, 40]
    with pytest.raises(InputError, match="predictions lie outside their box"):
        evaluate_detection_files(dataset(rows()), results(segmentation=SEGMENTATIONS["polygons"][::-1]))


def test_coco_panoptic():
    ids = [0x030201, 0x070707]  # the second is grey, and is still read as R + 256 G + 65536 B
    values = map_of(*ids, np.uint32)
    Image.fromarray(np.dstack([values >> shift for shift in (0, 8, 16)]).astype(np.uint8)).save("maps/other.png")
    segments = rows(id=ids, iscrowd=[0, 1], area=[13, 31])
    gt = dataset([{"image_id": 7, "file_name": "other.png", "segments_info": segments[::-1]}])
    report = evaluate_detection_files(gt, results(), maps="maps")
    assert pixels(report, "gt") == PIXELS
    assert report.levels()[-1]["objects"] == 1
    assert pixels(evaluate_detection_files(gt, results()), "gt") == [13, 31]


def test_16_bit_maps_with_cityscapes_names():
    Image.fromarray(map_of(26001, 26000, np.uint16)).save("maps/ulm_1_gtFine_instanceIds.png")
    lines = ["image,class,id,left,top,w,h", "ulm_1_leftImg8bit,26,26001,1,2,8,6", "ulm_1_leftImg8bit,26,26000,11,2,8,6"]
    Path("gt.csv").write_text("\n".join(lines))
    assert pixels(evaluate_detection_files("gt.csv", write("pred.json", []), maps="maps"), "gt") == PIXELS


@pytest.mark.parametrize(("values", "map_values"), [((1, 2), None), ((8, 8), "class")])
def test_palette_maps_of_objects_and_of_classes(values, map_values):
    image = Image.fromarray(map_of(*values, np.uint8))
    image.putpalette(list(range(100, 127)))
    image.save("maps/a.png")
    xml = samples.voc([("cat", x, y, x + width, y + height) for x, y, width, height in BOXES])
    Path("a.xml").write_text(xml.replace(">200<", ">20<").replace(">100<", ">10<"))
    gt = Source("a.xml", names={8: "cat"})
    report = evaluate_detection_files(gt, write("pred.json", []), maps="maps", map_values=map_values)
    assert pixels(report, "gt") == PIXELS
