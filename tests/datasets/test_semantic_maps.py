import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from aircraft_torch import InputError, SemanticMapDataset, count_pixels, evaluate_detection_files, evaluate_detector
from aircraft_torch.datasets.demo import draw_scenes


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = draw_scenes(tmp_path_factory.mktemp("scenes") / "drawn", 6)
    return folder / "images", folder / "labels", folder / "maps"


def boxes_of_map(target):
    return masks_to_boxes(target["semantic_map"] == target["object_ids"][:, None, None]) + torch.tensor([0, 0, 1, 1])


def test_drawn_maps_are_exact_and_follow_a_flip_and_a_resize(scenes):
    plain, moved = (
        SemanticMapDataset(*scenes),
        SemanticMapDataset(*scenes, v2.Compose([v2.RandomHorizontalFlip(1), v2.Resize(512)])),
    )
    for (_, before), (image, after) in zip(plain, moved, strict=True):
        assert torch.equal(boxes_of_map(before), before["boxes"])
        assert torch.equal(boxes_of_map(after), after["boxes"])
        assert after["semantic_map"].shape == image.size[::-1]
        counts = [count_pixels(target["semantic_map"], target["object_ids"]) for target in (before, after)]
        assert torch.equal(4 * counts[0], counts[1])


def everything(inputs):
    return [inputs[1][key] for key in ("labels", "object_ids")]


@pytest.mark.parametrize(
    "after",
    [
        [],
        [v2.SanitizeBoundingBoxes()],
        [v2.ToPureTensor()],
        [v2.SanitizeBoundingBoxes(), v2.ToPureTensor()],
        [v2.SanitizeBoundingBoxes(labels_getter=everything)],
        [v2.SanitizeBoundingBoxes(), v2.SanitizeBoundingBoxes(9)],
    ],
)
@pytest.mark.parametrize("height", [5, 6, 7, 120])  # some equal to the number of objects
def test_ids_stay_with_the_boxes_that_survive_a_crop(scenes, after, height):
    torch.manual_seed(0)
    dataset, kept = SemanticMapDataset(*scenes, v2.Compose([v2.ToImage(), v2.RandomCrop((height, 150)), *after])), 0
    for index in list(range(6)) * 6:
        _, target = dataset[index]
        assert target["semantic_map"].shape == (height, 150)
        assert {len(target[key]) for key in ("labels", "object_ids", "iscrowd", "difficult")} == {len(target["boxes"])}
        for (x1, y1, x2, y2), id_ in zip(target["boxes"].int().tolist(), target["object_ids"], strict=True):
            own = target["semantic_map"] == id_
            assert (x2 - x1) * (y2 - y1) > 0
            assert own[y1:y2, x1:x2].sum() == own.sum()
            kept += 1
    assert kept < 6 * sum(len(target["boxes"]) for _, target in SemanticMapDataset(*scenes))
    assert kept or (len(after) == 2 and height < 9)


def test_a_transform_can_read_and_replace_the_labels(scenes):
    def shift_labels(image, target):
        assert target["labels"].tolist() == [0] * len(target["boxes"])
        shifted = target["labels"] + 1
        assert type(shifted) is torch.Tensor
        return image, target | {"labels": shifted}

    labels = SemanticMapDataset(*scenes, shift_labels)[0][1]["labels"]
    assert labels.unique().tolist() == [1]
    assert type(SemanticMapDataset(*scenes, v2.SanitizeBoundingBoxes())[0][1]["labels"]) is torch.Tensor


class Oracle(torch.nn.Module):
    """Finds the objects that are at least 20 pixels wide, and gives them one label."""

    def __init__(self, dataset, label=0):
        super().__init__()
        self.register_buffer("label", torch.tensor(label))
        self.targets = iter([target for _, target in dataset])

    def forward(self, images):
        assert not self.training
        assert all(
            image.dtype == torch.float32 and image.max() <= 1 and image.device == self.label.device for image in images
        )
        found = [next(self.targets)["boxes"].to(self.label.device) for _ in images]
        found = [boxes[boxes[:, 2] - boxes[:, 0] >= 20] for boxes in found]
        return [{"boxes": boxes, "scores": boxes[:, 2], "labels": self.label.repeat(len(boxes))} for boxes in found]


def test_evaluate_detector_equals_the_files_route(scenes, device, tmp_path):
    dataset = SemanticMapDataset(*scenes)
    model = Oracle(dataset, label=5).to(device)
    report = evaluate_detector(model, dataset, model_classes={1: "person", 5: "Airplane"})
    assert model.training
    rows = [
        f"{name},airplane,{box[2]},{','.join(map(str, box))}"
        for name, (_, t) in zip(dataset.names, dataset, strict=True)
        for box in t["boxes"].tolist()
        if box[2] - box[0] >= 20
    ]
    (tmp_path / "found.csv").write_text("\n".join(["image,class,score,x1,y1,x2,y2", *rows]))
    assert (
        report.to_dict()
        == evaluate_detection_files(scenes[1], tmp_path / "found.csv", images=scenes[0], maps=scenes[2]).to_dict()
    )
    assert report.summary["map_0_64"] < report.summary["map_256_1024"] == 1
    assert report.worst_images()[0]["image"].startswith("synthetic_")


def test_a_label_outside_the_class_list_is_an_error(scenes):
    dataset = SemanticMapDataset(*scenes)
    with pytest.raises(InputError, match="label is 1"):
        evaluate_detector(Oracle(dataset, label=1), dataset)


def test_yolo_labels_see_an_image_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.zeros((40, 100, 3), np.uint8)).save(tmp_path / "a.jpg", exif=exif)
    (tmp_path / "a.txt").write_text("0 0.5 0.5 1 0.5")
    image, target = SemanticMapDataset(tmp_path, tmp_path)[0]
    assert (image.size, target["boxes"].tolist()) == ((40, 100), [[0, 25, 40, 75]])
