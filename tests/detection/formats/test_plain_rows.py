"""Arrow's parser changes no result and no message, whatever is wrong with a file."""

import random
import re

import pytest

from aircraft_torch import InputError, Source
from aircraft_torch.detection.formats.read import read_records
from aircraft_torch.detection.formats.readers import rows
from aircraft_torch.utils import plain_rows

FAULTS = [*' \t,;|"#\n\r\xa0\x1a', "", "# ", "\n\n", "nan", "-1", "1.7", "0,5", "1_0", "yes", "a b", " difficult"]
FOLDER = ("labels/a.txt", "labels/b.txt", "labels/night/a.txt")
# The files, their header and row, the side, and the columns that the user names.
FORMS = {
    "yolo": (FOLDER, "", "1 0.5 0.4 0.2 0.1", "truth", None),
    "yolo results": (FOLDER, "", "1 0.5 0.4 0.2 0.1 0.9", "prediction", None),
    "yolo-obb": (FOLDER, "", "1 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5", "truth", None),
    "flags": (FOLDER, "", "1 2 30 40 jet 0", "truth", "x1 y1 x2 y2 class crowd"),
    "skipped column": (FOLDER, "", "jet 1 2 30 40 old", "truth", "class x1 y1 x2 y2 -"),
    "visdrone": (FOLDER, "", "1,2,30,40,1,3,0,0", "truth", None),
    "class files": (["labels/comp4_det_test_jet.txt"], "", "a 0.9 1 2 30 40", "prediction", None),
    "table": (["a.csv"], "file,width,height,xmin,ymin,xmax,ymax,class\n", "a.jpg,64,48,1,2,30,40, jet", "truth", None),
    "two classes": (["a.csv"], "image;x1;y1;x2;y2;class;name;conf\n", "a;1;2;30;40;3;jet;0.9", "prediction", None),
}


def outcome(source, side):
    try:
        records = read_records(source, side)
    except InputError as error:
        return str(error)
    arrays = {"image": records.image, "label": records.label, "boxes": records.boxes, **records.columns}
    places = [records.where(row) for row in range(len(records.image))]
    values = {name: array.tolist() for name, array in arrays.items()}
    return repr((records.conventions, records.images, records.classes, records.normalised, values, places))


@pytest.mark.parametrize("form", FORMS)
def test_files_with_a_fault_are_read_as_without_arrow(tmp_path, monkeypatch, form):
    names, header, row, side, columns = FORMS[form]
    source = Source(tmp_path / names[0].split("/")[0], columns=columns)
    rng = random.Random(0)
    for fault in FAULTS * 4:
        texts = {name: header + f"{row}\n" * (60 if len(names) == 1 else 4) for name in names}
        name = rng.choice(names)
        cells = [cell.span() for cell in re.finditer(r"[\w.]+", texts[name])]
        start, stop = rng.choice([rng.choice(cells), rng.choice(cells[:8]), cells[-1]])
        texts[name] = texts[name][: rng.choice([start, stop])] + fault + texts[name][stop:]
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())

        found = outcome(source, side)
        with monkeypatch.context() as patch:
            for module in (rows, plain_rows):
                patch.setattr(module, "parse_plain", lambda *arguments: None)
            assert found == outcome(source, side), texts
