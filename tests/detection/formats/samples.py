"""One small set in every format. Images are 200×100; `b` has no objects."""

import json

TRUTH = {"a": [("cat", 10, 10, 50, 40), ("big dog", 100, 20, 180.5, 90)], "b": [], "c": [("cat", 20, 20, 26, 26)]}
FOUND = {
    "a": [("cat", 0.9, 11, 10, 50, 40), ("big dog", 0.45, 100, 20, 130, 90)],
    "b": [("cat", 0.95, 150, 50, 190, 90)],
    "c": [("cat", 0.3, 20, 20, 26, 26.5)],
}
NAMES = ["big dog", "cat"]


def coco_truth():
    rows = [(index, *row) for index, rows in enumerate(TRUTH.values()) for row in rows]
    return {
        "images": [
            {"id": index, "file_name": f"{name}.jpg", "width": 200, "height": 100} for index, name in enumerate(TRUTH)
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": i, "category_id": NAMES.index(n), "bbox": [x, y, r - x, b - y]} for i, n, x, y, r, b in rows
        ],
    }


def coco_results(image_id=lambda index, name: index, first=0):
    rows = [(image_id(index, name), *row) for index, (name, rows) in enumerate(FOUND.items()) for row in rows]
    return [
        {"image_id": i, "category_id": NAMES.index(n) + first, "score": s, "bbox": [x, y, r - x, b - y]}
        for i, n, s, x, y, r, b in rows
    ]


def voc(rows):
    def thing(name, *box):
        sides = "".join(
            f"<{tag}>{side}</{tag}>" for tag, side in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        )
        part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
        return f"<object>{part}<name>{name}</name><difficult>0</difficult><bndbox>{sides}</bndbox></object>\n"

    things = "".join(thing(*row) for row in rows)
    return f"<annotation><size><width>200</width><height>100</height></size>\n{things}</annotation>"


def yolo(rows):
    def line(name, *numbers):
        *score, x, y, r, b = numbers
        return " ".join(
            map(str, [NAMES.index(name), (x + r) / 400, (y + b) / 200, (r - x) / 200, (b - y) / 100, *score])
        )

    return "".join(line(*row) + "\n" for row in rows)


def text(rows, separator=" "):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def write_all(folder):
    files = {
        "truth.json": json.dumps(coco_truth(), indent=1),
        "found.json": json.dumps(coco_results()),
        "ultralytics.json": json.dumps(coco_results(lambda index, name: name, first=1)),
        "names.txt": "\n".join(NAMES),
        "data.yaml": "nc: 2\nnames:\n  0: big dog\n  1: cat\n",
        "sizes.csv": "image,width,height\n" + text([(name, 200, 100) for name in TRUTH], ","),
        "found.csv": "image,class,score,x1,y1,x2,y2\n"
        + text([(name, *row) for name in FOUND for row in FOUND[name]], ","),
    }
    for name in TRUTH:
        files |= {
            f"voc/{name}.xml": voc(TRUTH[name]),
            f"text/{name}.txt": text(TRUTH[name]),
            f"text_found/{name}.txt": text(FOUND[name]),
        }
        files |= {f"yolo_found/{name}.txt": yolo(FOUND[name])} | (
            {f"yolo/{name}.txt": yolo(TRUTH[name])} if TRUTH[name] else {}
        )
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    return folder
