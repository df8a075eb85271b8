"""Well-formed files that could be read in two ways."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.detection.formats import samples
from tests.detection.formats.expectations import EXPECTED, by_class, rewrite


def test_ids_that_could_be_file_names(run):
    for name, number in zip("abc", (1, 2, 0), strict=True):
        rewrite("truth.json", lambda text, name=name, number=number: text.replace(f"{name}.jpg", f"00{number}.jpg"))
    assert "--images-by" in run(fails=True)
    assert by_class(run(more="--images-by id")) == EXPECTED
    Path("found.json").write_text(json.dumps(samples.coco_results(lambda index, _: (index + 1) % 3)))
    assert by_class(run(more="--images-by name --prediction-first-class same")) == EXPECTED


@pytest.mark.parametrize("project", ["pets", "cat"])
def test_roboflows_category_for_the_project_is_no_class(project, run):
    truth = samples.coco_truth()
    for row, key in [
        *((row, "id") for row in truth["categories"]),
        *((row, "category_id") for row in truth["annotations"]),
    ]:
        row[key] += 1
        row["supercategory"] = project
    truth["categories"].append({"id": 0, "name": project, "supercategory": "none"})
    Path("truth.json").write_text(json.dumps(truth))
    Path("zero.json").write_text(json.dumps(samples.coco_results(lambda _, name: name)))
    assert by_class(run(predictions="zero.json", more="--prediction-first-class 0")) == EXPECTED
    assert by_class(run(predictions="found.csv")) == EXPECTED


def test_voc_names_that_are_digits(run):
    for name in ("voc", "found.csv"):
        rewrite(name, lambda text: text.replace("big dog", "1").replace("cat", "0"))
    Path("names.txt").write_text("1\n0\n")
    assert by_class(run("voc", "yolo_found", "--truth-names names.txt"))["0"] == EXPECTED["cat"]
    assert "name of one class and the number of another" in run(
        "voc", "found.csv", "--prediction-names names.txt", fails=True
    )


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("image,label,score,x1,y1,x2,y2,pred_label", "'label' and 'pred_label' could each be the class"),
        ("image,class,score,x,y,width,height", "--prediction-columns"),
        (
            "image,class,score,left,top,bbox_width,bbox_height,width,height",
            "'bbox_width' and 'width'|'bbox_height' and 'height'",
        ),
        ("frame,class,score,x1,y1,x2,y2", "no column is known to name the image"),
    ],
)
def test_headers_that_could_mean_two_things(header, message, run):
    rewrite("found.csv", lambda text: re.sub(r"^.*", header, text))
    assert re.search(message, run(predictions="found.csv", fails=True))


def test_a_vague_header_with_the_option(run):
    rows = [
        (name, label, score, x, y, r - x, b - y)
        for name, some in samples.FOUND.items()
        for label, score, x, y, r, b in some
    ]
    Path("found.csv").write_text("image,class,score,x,y,width,height\n" + samples.text(rows, ","))
    assert by_class(run(predictions="found.csv", more="--prediction-columns image,class,score,x,y,w,h")) == EXPECTED
    assert "its header says" in run(
        predictions="found.csv", more="--prediction-columns image,score,class,x,y,w,h", fails=True
    )


def test_a_table_with_an_empty_image_and_a_name_like_a_comment(run):
    rows = [(name, *row) for name, some in samples.TRUTH.items() for row in some or [[""] * 5]]
    Path("truth.csv").write_text("image_path,class,xmin,ymin,xmax,ymax\n" + samples.text(rows, ","))
    for name in ("truth.csv", "found.csv"):
        rewrite(name, lambda text: text.replace("\nc,", "\n#2.jpg,"))
    assert by_class(run("truth.csv", "found.csv")) == EXPECTED


def test_images_of_one_name_in_two_folders(run, maps):
    maps()
    rewrite(
        "found.csv", lambda text: text.replace("\na,", "\n/data/day/1.jpg,").replace("\nc,", "\n/data/night/1.jpg,")
    )
    rewrite("truth.json", lambda text: text.replace("a.jpg", "day/1.jpg"))
    assert "cannot both be day/1.jpg" in run(predictions="found.csv", fails=True)
    rewrite("truth.json", lambda text: text.replace("c.jpg", "night/1.jpg"))
    Path("maps/1.png").write_bytes(Path("maps/a.png").read_bytes())
    assert "no map for image day/1.jpg" in run(predictions="found.csv", more="--maps maps", fails=True)
    for name, folder in (("a", "day"), ("c", "night")):
        Path(f"maps/{folder}").mkdir()
        Path(f"maps/{name}.png").rename(f"maps/{folder}/1.png")
    assert by_class(run(predictions="found.csv", more="--maps maps")) == EXPECTED


def test_maps_whose_values_are_other_objects(run, maps):
    maps(lambda values: Image.fromarray(np.array([0, 2, 1], np.uint8)[values]))
    assert "lie outside their box" in run(more="--maps maps", fails=True)
    assert "class+1" in run(more="--maps maps --map-values class", fails=True)
    result = run(more="--maps maps --map-values class+1 --levels 6 7 40 41 80 81")
    assert [level["objects"] for level in result["levels"]] == [0, 1, 0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "truth.json",
            lambda data: data | {"annotations": [row | {"area": 0} for row in data["annotations"]]},
            "placeholder",
        ),
        (
            "found.json",
            lambda rows: [row | {"bbox": [side / 400 for side in row["bbox"]]} for row in rows],
            "within 0…1",
        ),
        (
            "found.json",
            lambda rows: [row | {"bbox": [150, 50, 190, 90]} for row in rows] * 5,
            "far outside their image",
        ),
    ],
)
def test_results_that_look_like_a_misreading(name, change, message, run):
    rewrite(name, lambda text: json.dumps(change(json.loads(text))))
    assert message in run(fails=True)
    assert run(more="--trust")["images"] == 3


def test_normalised_corners_are_not_taken_for_yolo(run):
    rewrite("yolo", lambda _: "1 0.05 0.1 0.25 0.4\n0 0.5 0.2 0.9 0.9")
    assert "--truth-columns" in run("yolo", "found.csv", fails=True)


def test_a_class_under_two_names_is_pointed_out(run, cli):
    rewrite("found.csv", lambda text: text.replace("big dog", "hound"))
    assert "only predicted: hound. Never predicted: big dog." in cli(
        "map", "--truth", "voc", "--predictions", "found.csv"
    )


def test_only_a_class_whose_name_is_digits_is_predicted(run):
    rewrite("voc", lambda text: text.replace("cat", "737"))
    Path("found.csv").write_text("image,class,score,x1n,y1n,wn,hn\na,737,0.9,0.05,0.1,0.2,0.3\n")
    assert by_class(run("voc", "found.csv"))["737"] == (2, 1, 0, 1, 0.5)
