"""The quick readers of text, JSON and XML change no result and no message, whatever is wrong with a file."""

import json
import random
import re

import pytest

from aircraft_torch import InputError, Source
from aircraft_torch.detection.formats.read import read_records
from aircraft_torch.detection.formats.readers import coco, coco_table, rows, text, voc
from aircraft_torch.detection.formats.readers.xml_layouts import LayoutCache
from aircraft_torch.utils import plain_rows, text_table

FAULTS = [*' \t,;|"#\n\r\xa0\x1a', "", "# ", "\n\n", "nan", "-1", "1.7", "0,5", "1_0", "yes", "a b", " difficult"]
FOLDER = ("labels/a.txt", "labels/b.txt", "labels/night/a.txt")
# The files, their header and row, the side, and the columns that the user names.
FORMS = {
    "yolo": (FOLDER, "", "1 0.5 0.4 0.2 0.1", "truth", None),
    "yolo results": (FOLDER, "", "1 0.5 0.4 0.2 0.1 0.9", "prediction", None),
    "yolo-obb": (FOLDER, "", "1 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5", "truth", None),
    "yolo-seg": (FOLDER, "", "1 0.1 0.1 0.5 0.1 0.5 0.5\n2 0.1 0.1 0.5 0.1 0.6 0.3 0.5 0.5 0.1 0.5", "truth", None),
    "dota": (FOLDER, "", "1 2 30 2 30 40 1 40 jet 1", "truth", None),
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
    arrays = {"image": records.image, "label": records.label, "boxes": records.boxes + 0.0, **records.columns}
    places = [records.where(row) for row in range(len(records.image))]
    values = {name: array.tolist() for name, array in arrays.items()}
    if records.conventions.name == "coco results":  # the order of their images has no meaning
        values.pop("box_from_mask", None)
        return repr(([records.images[code] for code in values.pop("image")], records.classes, values, places))
    values["segmentations"] = [*map(bytes, records.segmentations or ())]
    return repr((records.conventions, records.images, records.classes, records.normalised, values, places))


def with_fault(content, fault, rng):
    """Put a fault before, after or in place of one word or sign."""
    start, stop = rng.choice([token.span() for token in re.finditer(rb"[\w.]+|\W", content)])
    start, stop = rng.choice([(start, start), (start, stop), (stop, stop)])
    return content[:start] + fault + content[stop:]


@pytest.mark.parametrize("form", FORMS)
def test_files_with_a_fault_are_read_as_without_arrow(tmp_path, monkeypatch, form):
    names, header, row, side, columns = FORMS[form]
    source = Source(tmp_path / names[0].split("/")[0], columns=columns)
    rng = random.Random(0)
    for fault in FAULTS * 4:
        monkeypatch.setattr(rows, "_BLOCK_BYTES", rng.choice([1, 100, 10_000]))
        monkeypatch.setattr(text_table, "_BLOCK_ROWS", rng.choice([7, 100]))
        texts = {name: header + f"{row}\n" * (60 if len(names) == 1 else 4) for name in names}
        name = rng.choice(names)
        cells = [cell.span() for cell in re.finditer(r"[\w.]+", texts[name])]
        start, stop = rng.choice([rng.choice(cells), rng.choice(cells[:8]), cells[-1]])
        texts[name] = texts[name][: rng.choice([start, stop])] + fault + texts[name][stop:]
        for name, content in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode())

        found = outcome(source, side)
        with monkeypatch.context() as patch:
            for module in (rows, plain_rows):
                patch.setattr(module, "parse_plain", lambda *arguments: None)
            assert found == outcome(source, side), texts


@pytest.mark.parametrize("row", ["1 0.5 0.4 0.2 0.1\n", "1 0.5 0.4 0.2 0.1 \r\n", "  1  0.5  4e-1  .2  0.1\n"])
def test_usual_rows_need_no_table_for_each_file(tmp_path, monkeypatch, row):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + 3 * row.encode())
    (tmp_path / "b.txt").write_bytes(b"")
    (tmp_path / "c.txt").write_bytes(row.encode().rstrip())
    monkeypatch.setattr(text, "TextTable", None)
    records = read_records(Source(tmp_path), "truth")
    assert records.boxes.tolist() == [[0.5, 0.4, 0.2, 0.1]] * 4
    assert records.image.tolist() == [0, 0, 0, 2]


RESULTS = {
    "coco": lambda n: {"image_id": n // 3, "category_id": n % 2, "bbox": [n, 0.1, 3e-7, 40.5], "score": n / 7},
    "box last": lambda n: {"score": 1, "category_id": 2**60 + n, "image_id": str(n % 4), "bbox": [1, 2, 3, n]},
    "ultralytics": lambda n: RESULTS["coco"](n) | {"image_id": f"é {n % 2}", "file_name": f"é {n % 3}.jpg"},
}
JSON_STYLES = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t", "ensure_ascii": False}]
JSON_FAULTS = [b"", b" ", b"\n", b'"', b"\\", b"\xff", b"-", b"7", b"7.0", b'"7"', b"1e999", b"NaN", b"null", b"true"]
JSON_FAULTS += [b",", b"{", b"}", b"[]", b"[7]", b"score", b"image_id", b"category_id", b', "area": 4']


@pytest.mark.parametrize("style", JSON_STYLES)
@pytest.mark.parametrize("form", RESULTS)
def test_usual_results_are_read_as_a_table(tmp_path, monkeypatch, form, style):
    results = [RESULTS[form](n) for n in range(30)]
    path = tmp_path / "results.json"
    path.write_text(json.dumps(results, **style) + "\n", encoding="utf-8-sig")
    for block_bytes in [*range(300, 480), 1 << 20]:  # blocks then end at every place in a result
        monkeypatch.setattr(coco_table, "_BLOCK_BYTES", block_bytes)
        table = coco_table.read_result_table(path, None)
        assert table.boxes.tolist() == [result["bbox"] for result in results]
        assert table.score.tolist() == [result["score"] for result in results]
        assert table.values.keys() == results[0].keys() - {"bbox", "score"}
        for key, (values, codes) in table.values.items():
            assert [values[code] for code in codes] == [result[key] for result in results]


@pytest.mark.parametrize("form", RESULTS)
def test_results_with_a_fault_are_read_as_without_the_table(tmp_path, monkeypatch, form):
    path = tmp_path / "results.json"
    rng = random.Random(0)
    for fault in JSON_FAULTS * 10:
        path.write_text(json.dumps([*map(RESULTS[form], range(6))], **rng.choice(JSON_STYLES)), encoding="utf-8")
        clean = outcome(Source(path), "prediction")
        path.write_bytes(with_fault(path.read_bytes(), fault, rng))
        monkeypatch.setattr(coco_table, "_BLOCK_BYTES", rng.choice([50, 300, 10_000]))
        found = outcome(Source(path), "prediction")
        with monkeypatch.context() as patch:
            patch.setattr(coco, "read_result_table", lambda *arguments: None)
            expected = outcome(Source(path), "prediction")
        if re.search(rb"[ \t\[,:]0[0-9]", path.read_bytes()):
            continue  # JSON forbids a leading zero, which the table reads past
        # One punctuation mark in place of another may pass, with the clean file's result.
        assert found == expected or (found == clean and "not valid JSON" in expected), path.read_bytes()


def test_results_whose_keys_change_places_keep_their_meaning(tmp_path):
    box = {"bbox": [1, 2, 3, 4], "score": 0.5}
    results = [{"image_id": 1, "category_id": 2, **box}] * 3 + [{"category_id": 1, "image_id": 2, **box}]
    (tmp_path / "results.json").write_text(json.dumps(results))
    records = read_records(Source(tmp_path / "results.json"), "prediction")
    assert [records.images[code].id for code in records.image] == [1, 1, 1, 2]
    assert records.class_number.tolist() == [2, 2, 2, 1]


ANNOTATION = """<?xml version="1.0" encoding="UTF-8"?>
<annotation verified="yes">
  <size><width>64</width><height>48</height></size>
  <object>
    <name>big jet</name><difficult/>
    <part><name>wing</name><bndbox><xmin>5</xmin><ymin>6</ymin><xmax>7</xmax><ymax>8</ymax></bndbox></part>
    <BndBox><ymax>40</ymax><xmin>{}</xmin><ymin>2</ymin><xmax>30.5</xmax></BndBox>
  </object>
  <object><bndbox><xmin>3</xmin><ymin>4</ymin><xmax>9</xmax><ymax>9</ymax></bndbox><name>é</name></object>
</annotation>
"""
XML_FAULTS = [
    b"",
    b" ",
    b"\r",
    b"\r\n",
    b"\0",
    b"\x0b",
    b"\xff",
    b"\xef\xbf\xbf",
    b"<",
    b">",
    b"/",
    b"&",
    b"&amp;",
    b"]]>",
]
XML_FAULTS += [
    b"x",
    b"1",
    b"name",
    b"latin-1",
    b"<!-- 1 -->",
    b"<![CDATA[1]]>",
    b"<?a?>",
    b"<b/>",
    b"<b>1</b>",
    b' a=">"',
]


def test_annotations_with_the_same_tags_are_parsed_once(tmp_path, monkeypatch):
    for number in range(9):
        (tmp_path / f"{number}.xml").write_bytes(ANNOTATION.format(number).replace("\n", "\r\n").encode())
    parsed = []
    parse_xml = voc.parse_xml
    monkeypatch.setattr(voc, "parse_xml", lambda file, limit: parsed.append(file.name) or parse_xml(file, limit))
    monkeypatch.setattr(voc, "_BATCH_FILES", 4)
    records = read_records(Source(tmp_path), "truth")
    assert parsed == ["0.xml"]
    assert records.boxes.tolist() == [box for number in range(9) for box in ([number, 2, 30.5, 40], [3, 4, 9, 9])]
    assert [records.classes[code] for code in records.label] == ["big jet", "é"] * 9
    assert [image.size for image in records.images] == [(64, 48)] * 9


@pytest.mark.parametrize("faulty", ["d", "cd"])
def test_annotations_with_a_fault_are_read_as_without_layouts(tmp_path, monkeypatch, faulty):
    clean = ANNOTATION.format(1).encode()
    rng = random.Random(0)
    for fault in XML_FAULTS * 15:
        content = with_fault(clean, fault, rng)
        for name in "abcd":
            (tmp_path / f"{name}.xml").write_bytes(content if name in faulty else clean)
        monkeypatch.setattr(voc, "_BATCH_FILES", rng.choice([3, 10]))
        found = outcome(Source(tmp_path), "truth")
        with monkeypatch.context() as patch:
            patch.setattr(LayoutCache, "texts", lambda *arguments: None)
            assert found == outcome(Source(tmp_path), "truth"), content
