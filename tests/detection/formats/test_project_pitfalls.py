"""Projects, runs and tables that could be misread without any sign of it."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from aircraft_torch import InputError, Source, evaluate_detection_files
from tests.detection.formats import generated_projects as projects
from tests.detection.formats.generated_projects import NAMES, SPLITS, counts, detect, expected_counts, write

ROOT = Path("set")
VAL = SPLITS["val"]
EXPECTED = expected_counts("val")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_split(folder, objects):
    projects.write_images(folder / "images", objects)
    projects.write_yolo(folder / "labels", objects)


def project(val="val/images", **others):
    write_split(ROOT / "val", VAL)
    return projects.write_data_yaml(ROOT, {"val": val, **others})


def run(objects=VAL, saves=("json",)):
    return projects.write_run(Path("run"), detect(objects), saves)


def compress(file):
    Path(f"{file}.gz").write_bytes(gzip.compress(file.read_bytes()))
    file.unlink()


def large_objects(seed):
    """One object in each image, which overlaps that of most other images by more than half."""
    margins = np.random.default_rng(seed).integers(1, 18, (20, 4)).tolist()
    return {f"{n}": [(0, 2 * a, b, 200 - 2 * c, 100 - d)] for n, (a, b, c, d) in enumerate(margins)}


@pytest.mark.parametrize("split", ["val", "test"])
def test_large_objects_in_splits_with_the_same_names(split):
    objects = {"val": large_objects(0), "test": large_objects(1)}
    for name, own in objects.items():
        write_split(ROOT / name, own)
    data = projects.write_data_yaml(ROOT, {"val": "val/images", "test": "test/images"})
    predictions = Source(run(objects[split]), first_class=1)
    assert f"'{split}', whose objects" in evaluate_detection_files(data, predictions).remarks[0]
    listed = write(Path("only.txt"), "set/test/images/3.jpg")
    for only in (ROOT / "test/images", listed):
        assert "'test', which holds the images" in evaluate_detection_files(data, predictions, only=only).remarks[0]
    with pytest.raises(InputError, match="fit several of the splits"):
        evaluate_detection_files(data, run(large_objects(2)))


def test_a_split_without_labels_that_has_the_same_names():
    write_split(ROOT / "val", large_objects(0))
    projects.write_images(ROOT / "test/images", large_objects(1))
    data = projects.write_data_yaml(ROOT, {"val": "val/images", "test": "test/images"})
    assert counts(evaluate_detection_files(data, run(large_objects(0)))) == (19, 0, 1)
    with pytest.raises(InputError, match="holds no labels"):
        evaluate_detection_files(data, "run", only=ROOT / "test/images")
    with pytest.raises(InputError, match=r"may be for the split 'test'.*holds no labels"):
        evaluate_detection_files(data, run(large_objects(1)))


def test_compressed_labels_and_predictions():
    data = project()
    compress(ROOT / "val/labels/va_1.txt")
    compress(run() / "predictions.json")
    assert counts(evaluate_detection_files(data, "run")) == EXPECTED
    write(ROOT / "val/labels/va_1.txt", "")
    with pytest.raises(InputError, match="would both be read"):
        evaluate_detection_files(data, "run")


def test_images_without_labels_and_labels_without_images_are_counted():
    data = project()
    (ROOT / "val/labels/va_1.txt").rename(ROOT / "val/labels/other.txt")
    remarks = " ".join(evaluate_detection_files(data, run()).remarks)
    assert "no label file, and so no objects: 2 of 6, such as va_1." in remarks
    assert "no image, and are not read: 1, such as" in remarks


def test_an_entry_without_labels_or_with_missing_images_is_an_error():
    projects.write_images(ROOT / "more/images", ["extra"])
    with pytest.raises(InputError, match=r"more.labels holds no labels"):
        evaluate_detection_files(project("[val/images, more/images]"), run())
    write(ROOT / "val.txt", "".join(f"./val/images/{name}.jpg\n" for name in [*VAL, "gone"]))
    with pytest.raises(InputError, match=r"do not exist: 1 of 7, such as .*gone"):
        evaluate_detection_files(project("val.txt"), run())


def test_roboflows_entry_means_the_folder_beside_the_file_if_there_is_one():
    write_split(Path("valid"), {name: rows[:1] for name, rows in VAL.items()})
    write_split(ROOT / "valid", VAL)
    data = projects.write_data_yaml(ROOT, {"val": "../valid/images"})
    assert counts(evaluate_detection_files(data, run())) == EXPECTED
    shutil.rmtree(ROOT / "valid")
    assert counts(evaluate_detection_files(data, run()))[0] == 5


def from_the_working_folder():
    project()
    return projects.write_data_yaml(Path("configs"), {"val": "./set/val/images"})


def cvat_export():
    projects.yolo_root(ROOT)
    write(ROOT / "Validation.txt", "".join(f"data/images/val/{name}.jpg\n" for name in VAL))
    return projects.write_data_yaml(ROOT, {"Validation": "Validation.txt"}, ".")


def darknet_export():
    projects.write_images(ROOT / "valid", VAL)
    projects.write_yolo(ROOT / "valid", VAL)
    write(ROOT / "valid/_darknet.labels", "\n".join(NAMES))
    return ROOT


def pose_project():
    data = project(kpt_shape="[2, 3]")
    for file in ROOT.glob("val/labels/*"):
        file.write_text(file.read_text().replace("\n", " 0.1 0.1 2 0 0 0\n"))
    return data


@pytest.mark.parametrize("layout", [from_the_working_folder, cvat_export, darknet_export, pose_project])
def test_other_layouts(layout):
    assert counts(evaluate_detection_files(layout(), run())) == EXPECTED


def test_images_with_two_suffixes():
    objects = {f"{name}.png": rows for name, rows in VAL.items()}
    write_split(ROOT, objects)
    assert counts(evaluate_detection_files(projects.write_data_yaml(ROOT, {"val": "images"}), run(objects))) == EXPECTED


def run_with_rows(change):
    for file in (run(saves=["text"]) / "labels").iterdir():
        rows = [change(line.split(), str(n)) for n, line in enumerate(file.read_text().splitlines(), 1)]
        file.write_text("\n".join(map(" ".join, rows)))
    return "run"


def test_other_columns_in_a_folder_called_labels():
    data = project()
    with pytest.raises(InputError, match="--prediction-columns"):
        evaluate_detection_files(data, run_with_rows(lambda row, _: [row[0], row[5], *row[1:5]]))
    assert counts(evaluate_detection_files(data, run_with_rows(lambda row, track: [*row, track]))) == EXPECTED
    with pytest.raises(InputError, match="like a tracker's ids"):
        evaluate_detection_files(data, run_with_rows(lambda row, track: [*row[:5], track]))


@pytest.mark.parametrize("options", [{"format": "yolo"}, {"columns": "class cxn cyn wn hn score"}])
def test_options_for_text_choose_the_text_files_beside_a_json_file(options):
    projects.write_yolo(Path("flat"), detect(VAL))
    write(Path("flat/predictions.json"), "[]")
    assert counts(evaluate_detection_files(project(), Source("flat", **options))) == EXPECTED


def table(header, row, objects=VAL, end=""):
    lines = [row.format(name, NAMES[label], *rest) for name, rows in objects.items() for label, *rest in rows]
    return write(Path("table.csv"), "\n".join([header, *lines, end]))


def found_table():
    return table("image,labels,scores,x0,y0,x1,y1", "{},{},{},{},{},{},{}", detect(VAL)).rename("found.csv")


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,class,x0,y0,x1,y1", "{},{},{},{},{},{}"),
        ("image,class,x0,y0,x1,y1,width,height", "{},{},{},{},{},{},200,100"),
        ("image,class,x0,y0,width,height", "{},{},{},{},20,24"),
    ],
)
def test_corners_that_count_from_zero(header, row):
    found = found_table()
    assert counts(evaluate_detection_files(table(header, row, end="va_5,No finding,,,,"), found)) == EXPECTED
    with pytest.raises(InputError, match="is not a plain number"):
        evaluate_detection_files(table(header, row, end="va_5,ship,,,,,,"), found)


def test_makesense_columns():
    found = found_table()
    header = "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name"
    assert counts(evaluate_detection_files(table(header, "{1},{2},{3},20,24,{0}", end=",,,,,va_5"), found)) == EXPECTED


@pytest.mark.parametrize("box", ["xmin,ymin,x_end,y_end,width,height", "x1,y1,x2,y2,x3,y3"])
def test_a_header_with_a_corner_that_is_not_understood(box):
    with pytest.raises(InputError, match=r"--truth-columns.*--truth-format dota"):
        evaluate_detection_files(table(f"image,class,{box}", "{},{},{},{},{},{},200,100"), [])


def test_class_names_in_digits_that_cannot_be_numbers():
    write_split(ROOT, VAL)
    data = projects.write_data_yaml(ROOT, {"val": "images"}, names="names: ['10', '2', '5']")
    found = found_table()
    found.write_text(found.read_text().replace("plane", "10").replace("ship", "2").replace("tank", "5"))
    assert counts(evaluate_detection_files(data, found)) == EXPECTED


@pytest.mark.parametrize("iou_type", ["bbox", "rotated"])
@pytest.mark.parametrize("swapped", [(2, 1, 0, 3), (2, 3, 0, 1)])
def test_an_inverted_prediction_on_the_missed_object_matches_nothing(iou_type, swapped):
    label, *box = VAL["va_0"][-1]
    inverted = ",".join(["va_0.jpg", *(str(box[place]) for place in swapped), NAMES[label], "0.99"])
    retinanet = table("", "{0}.jpg,{3},{4},{5},{6},{1},{2}", detect(VAL), inverted)
    report = evaluate_detection_files(project(), retinanet, iou_type=iou_type)
    assert counts(report) == (14, 2, 1)
    assert "1 predicted box is inverted" in json.dumps(report.to_dict()["warnings"])


@pytest.mark.parametrize("first_class", [None, 0])
def test_visdrone_results_that_count_from_zero(first_class):
    projects.visdrone_root(ROOT)
    found = {name: [(row[0] - 1, *row[1:]) for row in rows] for name, rows in detect(VAL).items()}
    projects.write_visdrone(Path("results"), found)
    assert counts(evaluate_detection_files(ROOT, Source("results", first_class=first_class))) == EXPECTED


@pytest.mark.parametrize("option", ["only", "classes"])
def test_subsets_from_numbers_of_any_type(option):
    def score(value):
        results = projects.coco_results(detect(VAL))
        return counts(evaluate_detection_files(projects.coco_dataset(VAL), results, **{option: value}))

    for value in (2, np.int64(2), [2.0], np.array([2.0]), torch.tensor(2), torch.tensor([[2]])):
        assert score(value) == {"only": (3, 0, 0), "classes": (5, 0, 0)}[option]
    for value in (True, [True, False], np.ones(6, bool), torch.ones(6, dtype=torch.bool), [2.5], [np.nan], [None]):
        with pytest.raises(InputError, match="names or whole numbers"):
            score(value)


def test_a_label_that_is_a_broken_link_is_no_image_without_objects():
    data = project()
    label = ROOT / "val/labels/va_1.txt"
    label.unlink()
    label.symlink_to("moved.txt")
    with pytest.raises(InputError, match=r"va_1\.txt is a link that leads nowhere"):
        evaluate_detection_files(data, run())


def test_a_path_that_starts_with_two_slashes():
    report = evaluate_detection_files(f"/{project().absolute()}", run())
    assert sorted(report.image_names) == sorted(VAL)
