"""One interface to every parser: bytes go in, and a result or a clear error must come out."""

import contextlib
import json

from aircraft_torch import (
    DatasetError,
    InputError,
    Source,
    check_dataset,
    evaluate_detection_files,
    evaluate_triplet_file,
)
from aircraft_torch.datasets.annotations import write_annotations
from aircraft_torch.datasets.demo import HIERARCHY
from tests.detection.formats import samples


def detection(truth, predictions, **options):
    def run(folder):
        def source(path, **keys):
            return Source(
                folder / path, **{key: folder / value if key == "names" else value for key, value in keys.items()}
            )

        sizes = {"sizes": folder / "sizes.csv"} if options.get("sizes") else {}
        return evaluate_detection_files(source(**truth), source(**predictions), **sizes).to_dict()

    return run


COCO = {"path": "truth.json"}
TABLE = {"path": "found.csv"}
YOLO = {"path": "yolo", "names": "data.yaml"}

# Name: (the file that is replaced, what reads it).
PARSERS = {
    "coco": ("truth.json", detection(COCO, {"path": "found.json"})),
    "results": ("found.json", detection(COCO, {"path": "found.json"})),
    "masks": ("masks.json", detection(COCO, {"path": "masks.json"})),
    "voc": ("voc/a.xml", detection({"path": "voc"}, TABLE)),
    "yolo": ("yolo_found/a.txt", detection(YOLO, {"path": "yolo_found"}, sizes=True)),
    "text": ("text/a.txt", detection({"path": "text", "columns": "class x1 y1 x2 y2"}, TABLE)),
    "table": ("found.csv", detection(COCO, TABLE)),
    "sizes": ("sizes.csv", detection(YOLO, TABLE, sizes=True)),
    "names": ("data.yaml", detection(YOLO, TABLE, sizes=True)),
    "triplets": ("triplets.csv", lambda folder: evaluate_triplet_file(folder / "triplets.csv", folder).to_dict()),
    "lists": ("images_variant_test.txt", lambda folder: check_dataset(folder, annotations_only=True)),
    "boxes": ("images_box.txt", lambda folder: check_dataset(folder, annotations_only=True)),
}
_SHAPES = [
    [[11, 10, 50, 10, 50, 40]],
    {"size": [100, 200], "counts": [10, 5, 19985]},
    {"size": [100, 200], "counts": ":5a`c0"},
]


class Bench:
    """A folder of sound files, one of which is replaced again and again."""

    def __init__(self, folder, parser):
        self.folder = samples.write_all(folder)
        name, self.read = PARSERS[parser]
        self.is_detection = parser not in ("triplets", "lists", "boxes")
        splits = {
            split: [(f"{first + v:07d}", v) for v in range(12)]
            for split, first in (("train", 20), ("val", 40), ("test", 0))
        }
        write_annotations(
            folder, HIERARCHY, splits, {image: (0, 0, 9, 9) for some in splits.values() for image, _ in some}
        )
        (folder / "triplets.csv").write_text(
            'image;label;score\n0000001;"Prop twin/long";0,5\n2.jpg;Swept twin/short;-1\n'
        )
        masks = [{"image_id": 0, "category_id": 1, "score": 0.5, "segmentation": shape} for shape in _SHAPES]
        (folder / "masks.json").write_text(json.dumps(masks))
        self.file = folder / name
        self.seed = self.file.read_bytes()
        self.read(folder)

    def feed(self, content):
        """The result as JSON, or None after a clear error."""
        self.file.write_bytes(content)
        with contextlib.suppress(InputError, DatasetError):
            return json.dumps(self.read(self.folder), allow_nan=False)
        return None
