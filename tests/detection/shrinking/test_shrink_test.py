"""`evaluate_detector(scales=...)`, on every kind of dataset."""

import json
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

from aircraft_torch import FGVCAircraft, InputError, SemanticMapDataset, evaluate_detector
from aircraft_torch.detection.geometry.registry import SHAPE_FORMATS
from aircraft_torch.detection.shrinking.images import shrink_image
from tests.detection.shrinking.scenes import HEIGHT, WIDTH, find_bright, mask_of, rectangles, samples, write_files

evaluate = partial(evaluate_detector, progress=False)
BOXES = rectangles(5)
AREAS = np.array([(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in BOXES])
# At a scale of 0.3, 121×75 pixels become 36×22, with their corner at (42, 26).
RATIO = np.array([36 / WIDTH, 22 / HEIGHT])
CORNER = np.array([42, 26])


def moved(points):
    return (np.reshape(points, (len(points), -1, 2)) * RATIO + CORNER).reshape(len(points), -1)


def always(**pred):
    pred = {"boxes": torch.zeros(0, 4), **pred}
    count = len(pred["boxes"])
    return lambda images: [{"labels": torch.ones(count).long(), "scores": torch.ones(count), **pred}] * len(images)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slabs")
    write_files(BOXES, folder)
    return folder


def from_files(folder, iou_type="bbox", maps=None, transforms=None):
    return SemanticMapDataset(
        folder / "images", folder / "truth.json", maps and folder / maps, transforms, iou_type=iou_type
    )


def coco(folder, iou_type):
    return CocoDetection(folder / "images", folder / "truth.json")


def wrapped_coco(folder, iou_type):
    return wrap_dataset_for_transforms_v2(coco(folder, iou_type), target_keys=["boxes", "labels", "masks"])


DATASETS = {
    "files": from_files,
    "maps": partial(from_files, maps="maps"),
    "transformed": partial(from_files, transforms=v2.ToImage()),
    "transformed maps": partial(from_files, maps="maps", transforms=v2.ToImage()),
    "subset": lambda folder, iou_type: Subset(from_files(folder, iou_type), [4, 2, 0, 1, 2, 3]),  # one comes twice
    "coco": coco,
    "wrapped coco": wrapped_coco,
    "list": lambda *_: samples(BOXES, masks=lambda box: mask_of(box)[None]),
}


@pytest.mark.parametrize("limit", [60, 300])
def test_it_finds_the_limit_of_a_detector_among_large_objects(limit):
    dataset = samples(rectangles(40))
    detector = partial(find_bright, min_pixels=limit)
    assert evaluate(detector, dataset).smallest_size()[0]["verdict"] == "holds at every size"
    row = evaluate(detector, dataset, scales=[1, 0.5, 0.35, 0.25, 0.17, 0.12]).smallest_size()[0]
    assert row["verdict"] == "reached"
    assert row["pixels"] == pytest.approx(limit, rel=0.05)
    assert (row["low_pixels"] or 0) <= limit <= row["sure_pixels"] <= 1.25 * limit


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("kind", DATASETS)
def test_the_ground_truth_follows(kind, iou_type, folder):
    dataset = DATASETS[kind](folder, iou_type)
    options = {"iou_type": iou_type, "iou_thresholds": 0.8, "batch_size": 2}
    report = evaluate(find_bright, dataset, scales=[0.3, 1], **options)
    gt = report.matches.gt
    assert gt.pixels.tolist() == pytest.approx([*AREAS * RATIO.prod(), *AREAS], rel=1e-12)
    tolerance = 0.6 if iou_type == "segm" else 1e-9  # a mask has whole pixels
    assert gt.geometry.bounds().numpy() == pytest.approx(np.vstack([moved(BOXES), BOXES]), abs=tolerance)
    assert [report.levels()[-1][key] for key in ("tp", "fp", "fn")] == [10, 0, 0]

    plain = evaluate(find_bright, dataset, **options)
    at_full_size = evaluate(find_bright, dataset, scales=[1], **options)
    np.testing.assert_equal(at_full_size.to_dict() | {"remarks": plain.remarks}, plain.to_dict())
    assert report.image_names == [f"{name} at scale {scale}" for scale in (0.3, 1) for name in plain.image_names]


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_on_a_device(iou_type, device):
    dataset = samples(BOXES, semantic_map=lambda box: mask_of(box).byte(), ignored_regions=lambda _: [[90, 9, 99, 19]])
    report = evaluate(find_bright, dataset, scales=[1, 0.3], iou_type=iou_type, device=device)
    assert report.levels()[-1]["tp"] == 10


@pytest.mark.parametrize("key", ["area", "mask_area"])
def test_stated_sizes_follow(key):
    report = evaluate(always(), samples(BOXES[:1], **{key: lambda _: [500]}), scales=[0.3])
    assert report.matches.gt.pixels.item() == pytest.approx(500 * RATIO.prod())


@pytest.mark.parametrize(
    ("box_format", "row"),
    [
        ("xywh", [40, 20, 30, 16]),
        ("cxcywh", [40, 20, 30, 16]),
        ("cxcywhr", [60, 40, 50, 10, 30]),
        ("xywhr", [40, 40, 50, 10, 30]),
        ("xyxyxyxy", [10, 30, 50, 10, 90, 35, 45, 60]),
    ],
)
def test_every_box_format_follows(box_format, row):
    def outline(shapes):
        return shapes.outline(0)[:, 0].flatten()[None].numpy()

    boxes = torch.tensor([row], dtype=torch.float64)
    dataset = [(torch.zeros(3, HEIGHT, WIDTH), {"boxes": boxes, "labels": [1]})]
    report = evaluate(always(boxes=boxes), dataset, scales=[0.3, 1], box_format=box_format)
    original = SHAPE_FORMATS[box_format].build(boxes)
    assert outline(report.matches.gt.geometry) == pytest.approx(moved(outline(original)))
    assert report.matches.gt.pixels[0].item() == pytest.approx(original.area().item() * RATIO.prod())
    assert report.matches.is_false_negative[0].tolist() == [True, False]


def test_crowds_and_ignored_regions_follow():
    crowd = [60, 0, 120, 30]
    region = [60, 40, 120, 75]
    target = {"boxes": [[5, 5, 40, 40], crowd], "labels": [1, 1], "iscrowd": [0, 1], "ignored_regions": [region]}
    detector = always(boxes=torch.from_numpy(moved([[70, 5, 90, 25], [70, 50, 100, 70]])))
    report = evaluate(detector, [(torch.zeros(3, HEIGHT, WIDTH), target)], scales=[0.3])
    assert report.left_out() == {
        "predictions_in_ignored_regions": 1,
        "crowd_regions": 1,
        "predictions_on_crowd_or_difficult_objects": 1,
    }


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_a_thin_object_keeps_its_size_and_its_course(iou_type):
    diagonal = torch.eye(64, dtype=torch.uint8)
    target = {"boxes": [[0, 0, 64, 64]], "labels": [1], "semantic_map": diagonal}
    gt = evaluate(always(), [(torch.zeros(3, 64, 64), target)], scales=[0.125], iou_type=iou_type).matches.gt
    assert gt.pixels.tolist() == [1]  # in a box of 64, which at full size would pass for a placeholder
    assert gt.geometry.bounds().tolist() == [[28, 28, 36, 36]]


def test_the_image_is_antialiased_on_the_colour_of_its_border():
    image = torch.tensor([-2.0, 0.25, 3])[:, None, None].repeat(1, 64, 64)
    image[:, 8:56, 8:56] = torch.arange(48) % 3 == 0  # stripes, which sampling would turn into a coarser pattern
    shrunk = shrink_image(image, 0.25)
    assert shrunk.shape == image.shape
    assert shrunk[:, 0, 0].tolist() == [-2, 0.25, 3]
    assert (shrunk[:, 27:37, 27:37] - 1 / 3).abs().max() < 0.05


def test_each_image_is_loaded_once_even_if_the_model_overwrites_it():
    loaded = []

    class Counting(list):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    def overwriting(images):
        preds = find_bright(images)
        for image in images:
            image.zero_()
        return preds

    assert evaluate(overwriting, Counting(samples(BOXES)), scales=[1, 0.5]).summary["map"] == 1
    assert loaded == [0, 1, 2, 3, 4]


def test_sizes_that_only_a_worker_process_reads(folder, tmp_path):
    truth = json.loads((folder / "truth.json").read_text())
    truth["images"] = [{"id": image["id"], "file_name": image["file_name"]} for image in truth["images"]]
    truth["annotations"] = [row | {"segmentation": []} for row in truth["annotations"]]
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    dataset = SemanticMapDataset(folder / "images", tmp_path / "truth.json")
    assert evaluate(find_bright, dataset, scales=[0.3], num_workers=1).summary["map"] == 1


def test_the_report_knows_the_scales(folder):
    report = pickle.loads(pickle.dumps(evaluate(find_bright, from_files(folder), scales=np.array([1, 0.3]))))
    assert report.matches.source_image.tolist() == [0, 1, 2, 3, 4] * 2
    assert {scale: part.levels()[-1]["tp"] for scale, part in report.by("scale").items()} == {"1": 5, "0.3": 5}
    assert "5 source images" in report.remarks[-1]
    assert "a scale of 1, 0.3" in report.remarks[-1]
    assert report.pictures(2).getbbox() == tuple(BOXES[2])
    assert report.pictures(7).size == (WIDTH, HEIGHT)
    assert report.pictures(7).getbbox() == pytest.approx(moved(BOXES)[2], abs=1.5)


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("images", [0, 2])
def test_a_set_without_objects(images, iou_type):
    dataset = [(torch.zeros(3, 8, 8), {"boxes": [], "labels": []})] * images
    assert evaluate(always(), dataset, scales=[1, 0.01], iou_type=iou_type).to_dict()["images"] == 2 * images


@pytest.mark.parametrize("scales", [0.5, [], "1", [1, None], [True], [0], [-1], [2], [float("nan")], [1, 0.5, 1.0]])
def test_bad_scales_are_refused(scales):
    with pytest.raises(InputError, match="scale"):
        evaluate(always(), samples(BOXES), scales=scales)


@pytest.mark.parametrize("scales", [[0.1, 0.05, 0.02, 1], [0.5, 0.02]])
def test_misread_predictions_are_still_refused(scales):
    def off_by_one(images):
        return [pred | {"labels": pred["labels"] + 1} for pred in find_bright(images, 200)]

    dataset = samples(rectangles(12))
    with pytest.raises(InputError, match="numbered differently"):
        evaluate(off_by_one, dataset, scales=scales)
    assert evaluate(off_by_one, dataset, scales=scales, trust=True).summary["map"] == 0


def test_an_error_names_the_scale():
    def nan_if_small(images):
        return [
            pred | {"scores": pred["scores"] * torch.nan} if pred["masks"].sum() < 999 else pred
            for pred in find_bright(images)
        ]

    with pytest.raises(InputError, match=r"image 0 .* at scale 0\.3: a score is NaN"):
        evaluate(nan_if_small, samples(BOXES), scales=[1, 0.3])


@pytest.mark.parametrize("scales", [None, [1]])
def test_all_variants_as_one_class(demo, scales):
    dataset = Subset(FGVCAircraft(demo, "test", target_keys="all"), [0, 5, 11])
    detector = always(boxes=torch.cat([dataset[0][1]["boxes"]] * 2), labels=torch.tensor([0, 1]))
    report = evaluate(detector, dataset, scales=scales, single_class="airplane", model_classes=["bird", "Airplane"])
    assert report.class_names == {0: "airplane"}
    assert report.left_out() == {"predictions_of_classes_that_the_dataset_lacks": 3}
    assert report.matches.is_true_positive[0, 0]
    assert evaluate(detector, dataset, scales=scales, single_class="airplane").to_dict()["predictions"] == 6


@pytest.mark.parametrize("single_class", [None, "slab"])
@pytest.mark.parametrize("box_format", ["xyxy", "cxcywhr"])
def test_an_object_found_under_a_class_that_the_dataset_lacks_has_the_wrong_class(box_format, single_class):
    box = torch.tensor([[40.0, 20, 80, 55]] if box_format == "xyxy" else [[60.0, 37, 40, 30, 20]])
    dataset = [(torch.zeros(3, HEIGHT, WIDTH), {"boxes": box, "labels": torch.tensor([1])})] * 3
    names = {"class_names": {1: "slab"}, "model_classes": ["slab", "bird"], "single_class": single_class}
    # The detector always gives the full-size box, which is far too large for the shrunk object.
    report = evaluate(always(boxes=box), dataset, scales=[1, 0.2], box_format=box_format, **names)
    assert (report.errors()[-1]["missed_wrong_class"], report.errors()[-1]["missed_unseen"]) == (3, 3)
    assert report.confusion(0)[0] == {"true_class": "slab", "predicted_class": "bird", "count": 3}
    assert report.left_out() == {"predictions_of_classes_that_the_dataset_lacks": 6}
    assert report.by("scale")["1"].errors()[-1]["missed_wrong_class"] == 3
