"""How to read each of the sample files, and what all of them should give."""

from pathlib import Path

TRUTHS = {
    "truth.json": "",
    "voc": "",
    "yolo": "--truth-names data.yaml --sizes sizes.csv",
    "text": "--truth-columns class,x1,y1,x2,y2 --sizes sizes.csv",
}
PREDICTIONS = {
    "ultralytics.json": "--prediction-names names.txt --prediction-first-class 1",
    "yolo_found": "--prediction-names names.txt --prediction-format yolo",
    "text_found": "--prediction-columns class,score,x1,y1,x2,y2",
    "found.csv": "",
}
EXPECTED = {"big dog": (1, 0, 1, 1, 0), "cat": (2, 2, 1, 0, 2 / 3)}


def by_class(result):
    return {
        row["name"].lower(): tuple(row[key] for key in ("objects", "tp", "fp", "fn", "map"))
        for row in result["classes"]
    }


def rewrite(name, change):
    for file in Path(name).iterdir() if Path(name).is_dir() else [Path(name)]:
        file.write_bytes(change(file.read_text()).encode())
