"""The same data gives the same numbers and the same checks as tensors, as files, and from a model."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as codec

from aircraft_torch import (
    InputError,
    PixelLevelMAP,
    SemanticMapDataset,
    Source,
    evaluate_detection_files,
    evaluate_detector,
)
from tests.cases import filled, numbers, one_image, tensors

SIDE = 128
CLASSES = 4


def make_case(images=12):
    """Each image has two objects, which a good detector finds with boxes a little off."""
    rng = np.random.default_rng(0)
    preds, targets = [], []
    for index in range(images):
        corner = rng.uniform(2, 20, (2, 2)) + np.array([[0, 60], [64, 0]])
        boxes = np.hstack([corner, corner + rng.uniform(12, 40, (2, 2))])
        labels = [index % CLASSES, (index + 1) % CLASSES]
        targets.append({"boxes": boxes.tolist(), "labels": labels})
        preds.append({"boxes": (boxes + 0.5).tolist(), "labels": labels, "scores": rng.random(2).tolist()})
    return preds, targets


def draw_masks(boxes, side=SIDE):
    """The middle of each box, on a canvas of some side."""
    masks = torch.zeros(len(boxes), side, side, dtype=torch.bool)
    for mask, box in zip(masks, boxes, strict=True):
        x1, y1, x2, y2 = (round(end * side / SIDE) for end in box)
        mask[y1:y2, x1 + 1 : x2 - 1] = True
    return masks


def as_tensors(preds, targets, folder, **options):
    metric = filled(preds, targets, **options)
    metric.compute()
    return metric.report()


class Scripted(torch.nn.Module):
    def __init__(self, preds):
        super().__init__()
        self.preds = iter(preds)
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, images):
        (images[0] * self.weight).sum()
        return tensors([next(self.preds) for _ in images], self.weight.device)


def from_a_model(preds, targets, folder, **options):
    samples = [(torch.zeros(3, SIDE, SIDE), target) for target in tensors(targets)]
    return evaluate_detector(Scripted(preds), samples, progress=False, **options)


def write_files(preds, targets, folder, stated_size=False):
    def rows(images):
        for image_id, image in enumerate(images):
            for index, (x1, y1, x2, y2) in enumerate(image["boxes"]):
                row = {"image_id": image_id, "category_id": image["labels"][index], "bbox": [x1, y1, x2 - x1, y2 - y1]}
                row |= {key.rstrip("s"): image[key][index] for key in ("scores", "area") if key in image}
                if "masks" in image:
                    rle = codec.encode(np.asfortranarray(image["masks"][index].numpy().astype(np.uint8)))
                    row["segmentation"] = {"size": rle["size"], "counts": rle["counts"].decode()}
                yield row

    size = {"width": SIDE, "height": SIDE} if stated_size else {}
    truth = {
        "images": [{"id": index, "file_name": f"i{index}.png", **size} for index in range(len(targets))],
        "annotations": list(rows(targets)),
    }
    (folder / "truth.json").write_text(json.dumps(truth))
    (folder / "found.json").write_text(json.dumps(list(rows(preds))))
    for name in ("images", "maps"):
        (folder / name).mkdir(exist_ok=True)
    for index, target in enumerate(targets):
        Image.new("RGB", (SIDE, SIDE)).save(folder / "images" / f"i{index}.png")
        if "semantic_map" in target:
            Image.fromarray(target["semantic_map"].numpy()).save(folder / "maps" / f"i{index}.png")
    return folder / "maps" if "semantic_map" in targets[0] else None


def as_files(preds, targets, folder, **options):
    maps = write_files(preds, targets, folder)
    return evaluate_detection_files(folder / "truth.json", folder / "found.json", maps=maps, **options)


def from_a_model_on_files(preds, targets, folder, **options):
    maps = write_files(preds, targets, folder)
    dataset = SemanticMapDataset(folder / "images", folder / "truth.json", maps)
    return evaluate_detector(Scripted(preds), dataset, progress=False, **options)


ROUTES = [as_tensors, from_a_model, as_files, from_a_model_on_files]
routes = pytest.mark.parametrize("route", ROUTES)


def with_masks(side):
    return lambda image: {"masks": draw_masks(image["boxes"], side)}


def with_map(side):
    values = torch.tensor([1, 2], dtype=torch.uint8)[:, None, None]
    return lambda image: {"semantic_map": (draw_masks(image["boxes"], side) * values).amax(0)}


def changed(images, change):
    return [image | change(image) for image in images]


@pytest.mark.parametrize("protocol", ["pixel", "coco"])
@pytest.mark.parametrize("sizes", [lambda _: {}, lambda _: {"area": [60, 130]}, with_masks(SIDE), with_map(SIDE)])
def test_every_route_gives_the_same_report(sizes, protocol, tmp_path):
    preds, targets = make_case()
    reports = [
        route([*preds[:-1], one_image([], [])], changed(targets, sizes), tmp_path, protocol=protocol)
        for route in ROUTES
    ]
    for report in reports:
        assert report.to_dict() == reports[0].to_dict()
        assert (
            report.describe_scored() == "Scored 12 images with 24 objects and 22 predictions. Left out of mAP: nothing."
        )
        assert report.compare(reports[0], 5)[-1]["difference"] == 0
        assert pickle.loads(pickle.dumps(report)).answer() == reports[0].answer()
        assert len(report.image_names[:2]) == 2


def test_reports_compare_across_devices_and_precisions(cuda, tmp_path):
    preds, targets = make_case()
    on_gpu = filled(preds, targets, cuda, torch.float32).report()
    from_files = as_files(preds, targets, tmp_path)
    assert on_gpu.compare(from_files, 5)[-1]["difference"] == from_files.compare(on_gpu, 5)[-1]["difference"] == 0


WRONG_SIZES = {
    "masks of a quarter": with_masks(SIDE // 4),
    "masks of 28×28": with_masks(28),
    "masks of three quarters": with_masks(3 * SIDE // 4),
    "masks half as large again": with_masks(3 * SIDE // 2),
    "maps of half": with_map(SIDE // 2),
    "areas of zero": lambda _: {"area": [0, 0]},
    "areas within 0…1": lambda _: {"area": [0.02, 0.6]},
}


@routes
@pytest.mark.parametrize("mistake", WRONG_SIZES)
def test_ground_truth_sizes_at_another_scale_are_an_error(mistake, route, tmp_path):
    preds, targets = make_case()
    with pytest.raises(InputError, match=r"outside their box|but its image is 128×128|placeholder|far more than its"):
        route(preds, changed(targets, WRONG_SIZES[mistake]), tmp_path)


MISREAD = {
    "within 0…1": lambda image: {"boxes": (np.array(image["boxes"]) / SIDE).tolist()},
    "'0' as '2'": lambda image: {"labels": [label + 2 for label in image["labels"]]},
    "numbered differently": lambda image: {"labels": [[0, 1, 3, 2][label] for label in image["labels"]]},
    "fit the objects only as xyxy|far outside": lambda image: {
        "boxes": [[x1, y1, x1 + x2, y1 + y2] for x1, y1, x2, y2 in image["boxes"]]
    },
    "predictions lie outside their box": with_masks(28),
}


@routes
@pytest.mark.parametrize("message", MISREAD)
def test_predictions_that_look_misread_are_an_error_unless_trusted(message, route, tmp_path):
    preds, targets = make_case()
    preds = changed(preds, MISREAD[message])
    with pytest.raises(InputError, match=message):
        route(preds, targets, tmp_path)
    assert route(preds, targets, tmp_path, trust=True).to_dict()["predictions"] == 24


@routes
def test_classes_that_count_from_one_are_recognised_in_files_and_an_error_elsewhere(route, tmp_path):
    preds, targets = make_case()
    shifted = changed(preds, lambda image: {"labels": [label + 1 for label in image["labels"]]})
    if route is as_files:
        assert route(shifted, targets, tmp_path).summary["map"] == as_tensors(preds, targets, tmp_path).summary["map"]
    else:
        with pytest.raises(InputError, match="'0' as '1'"):
            route(shifted, targets, tmp_path)


@routes
@pytest.mark.parametrize("protocol", ["coco", "aitod"])
@pytest.mark.filterwarnings("ignore:the ground truth's area")
def test_cocos_protocols_use_a_wrong_area_and_say_so(protocol, route, tmp_path):
    preds, targets = make_case()
    report = route(preds, changed(targets, lambda _: {"area": [1e6, 1e6]}), tmp_path, protocol=protocol)
    assert report.levels()[-2]["objects"] == 24
    assert "Warning: the ground truth's area cannot be right for 24 of 24 objects" in str(report)
    assert "Warning: the ground truth's area" in report.answer()
    assert "1,000,000 pixels for a" in report.to_dict()["warnings"][0]


def test_compute_warns_of_a_wrong_area():
    preds, targets = make_case()
    with pytest.warns(UserWarning, match="area cannot be right"):
        filled(preds, changed(targets, lambda _: {"area": [0, 0]}), protocol="coco").compute()


@pytest.mark.parametrize("classes", [2, 10, 100])
@pytest.mark.parametrize("skill", ["random classes", "one class for all", "random boxes"])
def test_a_model_early_in_training_is_scored(skill, classes):
    rng = np.random.default_rng(0)
    preds, targets = make_case(100)
    targets = changed(targets, lambda _: {"labels": rng.integers(classes, size=2).tolist()})
    guesses = {
        "random classes": lambda _: {"labels": rng.integers(classes, size=2).tolist()},
        "one class for all": lambda _: {"labels": [1, 1]},
        "random boxes": lambda _: {"boxes": np.sort(rng.uniform(0, SIDE, (2, 2, 2)), axis=1).reshape(2, 4).tolist()},
    }
    assert numbers(filled(changed(preds, guesses[skill]), targets, batch=100))["map"] < 0.5


@pytest.mark.parametrize(
    "masks", [torch.full((2, SIDE, SIDE), 0.4), torch.rand(2, SIDE, SIDE, generator=torch.Generator().manual_seed(0))]
)
def test_an_untrained_mask_head_is_scored(masks):
    box = [20.0, 20, 100, 100]
    assert numbers(filled([one_image([box] * 2, [0.9, 0.8], masks=masks)] * 6, [one_image([box])] * 6))["map"] == 1


def test_a_head_that_gives_every_box_a_rare_class_is_scored():
    preds, targets = make_case(50)
    labels = iter(([0] * 16 + [1] * 3 + [2]) * 5)
    targets = changed(targets, lambda _: {"labels": [next(labels), next(labels)]})
    assert numbers(filled(changed(preds, lambda _: {"labels": [2, 2]}), targets))["map"] < 0.1


def test_a_box_that_the_edge_of_the_image_cuts_is_scored():
    mask = torch.zeros(64, 64, dtype=torch.uint8)
    mask[10:50, 50:] = 1
    box = [[50.0, 10, 90, 50]]
    for sizes in ({"masks": mask[None]}, {"semantic_map": mask}):
        assert numbers(filled([one_image(box, [1.0])], [one_image(box) | sizes]))["map_256_1024"] == 1


def test_a_map_of_classes_at_twice_the_size_is_an_error():
    values = torch.zeros(200, 200, dtype=torch.uint8)
    values[20:120, 20:120] = values[20:120, 130:190] = 7
    truth = one_image([[10.0, 10, 60, 60], [65.0, 10, 95, 60]], object_ids=[7, 7], semantic_map=values)
    with pytest.raises(InputError, match="outside their box"):
        filled([one_image([], [])], [truth]).compute()


def test_thin_objects_with_exact_masks_are_scored(device):
    box = [[0.0, 0, 200, 200]]
    wire = torch.eye(200, dtype=torch.uint8, device=device)
    for key, value in (("masks", wire[None]), ("semantic_map", wire)):
        assert (
            numbers(filled([one_image(box, [1.0])] * 9, [one_image(box) | {key: value}] * 9, device))["map_64_256"] == 1
        )


def test_the_output_says_what_was_left_out():
    box, crowd, hard = [0.0, 0, 20, 20], [100.0, 0, 200, 100], [300.0, 0, 320, 20]
    found = one_image([box, crowd, hard, box, box], [0.9, 0.8, 0.7, 0.6, 0.5]) | {"labels": [0, 0, 0, 0, 7]}
    truth = one_image([box, crowd, hard], iscrowd=[0, 1, 0], difficult=[0, 0, 1], image_id=3)
    assert filled([found] * 2, [truth] * 2, max_detections=3).report().describe_scored() == (
        "Scored 1 image with 1 object and 5 predictions. Left out of mAP: 1 repeated image, 1 crowd region, "
        "1 difficult object, 2 predictions on crowd or difficult objects, 1 prediction beyond the limit per image, "
        "1 prediction of classes without objects."
    )


def test_predictions_of_classes_that_the_dataset_lacks_are_counted(tmp_path):
    preds, targets = make_case()
    report = from_a_model(preds, targets, tmp_path, class_names=list("abcd"), model_classes=list("abcx"))
    assert report.left_out() == {"predictions_of_classes_that_the_dataset_lacks": 6}


def named_files(preds, targets, folder, **options):
    """The files route for a dataset of the classes a to d, and a model that also knows x."""
    write_files(preds, targets, folder, stated_size=True)
    truth = json.loads((folder / "truth.json").read_text())
    truth["categories"] = [{"id": label, "name": name} for label, name in enumerate("abcd")]
    (folder / "truth.json").write_text(json.dumps(truth))
    found = Source(folder / "found.json", names=list("abcdx"), first_class=0)
    return evaluate_detection_files(folder / "truth.json", found, **options)


@pytest.mark.parametrize("scales", [None, [1]])
@pytest.mark.parametrize("on_files", [False, True])
@pytest.mark.parametrize("options", [{}, {"iou_type": "segm"}, {"classes": ["a", "b"]}, {"protocol": "coco"}])
def test_a_class_that_the_dataset_lacks_explains_errors_as_from_files(options, on_files, scales, device, tmp_path):
    preds, targets = make_case()
    for image in (0, 4):
        preds[image]["labels"] = [4, 1]  # an a is taken for an x
    if "iou_type" in options:
        preds, targets = (changed(side, with_masks(SIDE)) for side in (preds, targets))
    expected = named_files(preds, targets, tmp_path, **options)
    model_options = {"model_classes": list("abcdx"), "scales": scales, "device": device, **options}
    if on_files:
        dataset = SemanticMapDataset(tmp_path / "images", tmp_path / "truth.json")
        report = evaluate_detector(Scripted(preds), dataset, progress=False, **model_options)
    else:
        report = from_a_model(preds, targets, tmp_path, class_names=list("abcd"), **model_options)

    assert (report.errors()[-1]["missed_wrong_class"], report.errors()[-1]["missed_unseen"]) == (2, 0)
    assert {"true_class": "a", "predicted_class": "x", "count": 2} in report.confusion(0).rows
    assert report.describe_scored() == expected.describe_scored()
    assert report.to_dict()["summary"] == expected.to_dict()["summary"]
    names = ["errors", "causes", "gains", "confusion"]
    assert repr(report.tables(names, score=0)) == repr(expected.tables(names, score=0))


def test_a_class_that_the_dataset_lacks_takes_no_place_from_a_scored_prediction(tmp_path):
    first, second = [0.0, 0, 20, 20], [50.0, 50, 70, 70]
    found = one_image([first, second], [0.9, 0.5]) | {"labels": [1, 0]}
    truth = one_image([first, second]) | {"labels": [0, 0]}
    options = {"protocol": "lvis", "max_detections": 1, "class_names": ["a"], "model_classes": ["a", "x"]}
    report = from_a_model([found], [truth], tmp_path, **options)
    errors = report.errors()[-1]
    assert report.levels()[-1]["tp"] == 1
    assert (errors["fn"], errors["missed_wrong_class"], errors["missed_max_detections"]) == (1, 1, 0)
    assert [row["predicted_class"] for row in report.confusion(0)] == ["a", "x"]


def test_a_wrong_target_label_is_not_taken_for_one_of_the_models_other_classes(tmp_path):
    preds, targets = make_case()
    with pytest.raises(InputError, match="ground-truth label is 3, out of the range"):
        from_a_model(preds, targets, tmp_path, class_names=list("abc"), model_classes=list("abcx"))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_model_classes_with_narrow_labels_and_no_masks(dtype):
    boxes = torch.tensor([[0.0, 0, 20, 20]] * 2)
    pred = {"boxes": boxes, "scores": torch.ones(2), "labels": torch.ones(2, dtype=dtype), "masks": None}
    samples = [(torch.zeros(3, 32, 32), {"boxes": boxes[:1], "labels": torch.tensor([0])})]
    report = evaluate_detector(lambda _: [pred], samples, model_classes=["a", "b"], class_names=["a", "b"])
    assert report.summary["map"] == 0


def test_a_model_is_moved_to_the_device_and_back(cuda, tmp_path):
    preds, targets = make_case()
    model = Scripted(preds)
    samples = [(torch.zeros(3, SIDE, SIDE), target) for target in tensors(targets)]
    assert evaluate_detector(model, samples, device=cuda, progress=False).summary["map"] == 1
    assert model.weight.is_cpu


def test_compute_on_cpu_launches_nothing_on_the_gpu_but_the_result(pretend_cuda):
    metric = PixelLevelMAP(compute_on_cpu=True).to("cuda")
    metric.update(*(tensors(side, "cuda") for side in make_case()))
    pretend_cuda.reset()
    result = metric.compute()["map"]
    assert (pretend_cuda.launches, result.device.type, result.item()) == (1, "cuda", 1)
