"""Find the predictions in the folder of an Ultralytics run."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from aircraft_torch.detection.formats.projects.yolo_labels import text_files_in
from aircraft_torch.detection.formats.readers.yolo_shapes import is_inside_image
from aircraft_torch.detection.formats.source import Source
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import read_bytes, read_start
from aircraft_torch.utils.folders import FileList, list_folder

# A class, fractions, and perhaps the id that a tracker adds.
_YOLO_ROW = re.compile(rb"[0-9]+(?: +-?(?:[01](?:\.[0-9]*)?|[0-9]+(?:\.[0-9]*)?e-[0-9]+)){4,}(?: +[0-9]+)?")
_SCORED_BOX = 6  # values in a row
_SAMPLED_FILES = 50
_SAMPLED_ROWS = 20  # of each file
_RESULT_ENDINGS = ("predictions.json", "predictions.json.gz")
_RUN_FILES = ("args.yaml", "confusion_matrix.png", "val_batch0_pred.jpg")


def find_predictions(source: Source) -> tuple[Source, list[str]]:
    """The file or folder to read, and a remark if it was found inside the given folder."""
    if source.is_in_memory or not Path(source.path).is_dir():
        return source, []
    folder = Path(source.path)
    # YOLOv5 puts the name of the weights first.
    json_files = sorted(folder / name for name in list_folder(folder).files if name.endswith(_RESULT_ENDINGS))
    labels = folder / "labels"
    text_files = text_files_in(labels)
    if _describes_text(source) and not text_files:
        json_files = []
    if json_files and not (text_files and _prefers_text(source, text_files)):
        if len(json_files) > 1:
            raise InputError(f"{json_files[0]} and {json_files[1]} both hold predictions: pass one as --predictions")
        others = f", and not from the text files in {labels}" if text_files else ""
        return replace(source, path=json_files[0]), [f"Read the predictions from {json_files[0]}{others}."]
    if text_files and (json_files or len(text_files) == len(text_files_in(folder))):
        others = f", and not from {json_files[0]}" if json_files else ""
        return _as_yolo(replace(source, path=labels), text_files), [f"Read the predictions from {labels}{others}."]
    text_files = text_files_in(folder)
    is_run = any((folder / name).exists() for name in _RUN_FILES)
    if not text_files and (is_run or not any(path.is_file() for path in folder.rglob("*"))):
        raise InputError(
            f"{folder} holds no predictions. Ultralytics saves them if it validates with save_json=True, "
            "or with save_txt=True and save_conf=True"
        )
    return _as_yolo(source, text_files), []


def _describes_text(source: Source) -> bool:
    return source.columns is not None or source.format not in (None, "coco")


def _prefers_text(source: Source, files: FileList) -> bool:
    """The JSON file always has scores, and has a segmentation model's own boxes and masks. But it drops folders."""
    if source.format is not None or source.columns is not None:
        return _describes_text(source)
    has_subfolders = any("/" in name for name in files.names)
    return (has_subfolders or source.first_class in (0, "same")) and _has_scores(_sample_yolo_rows(files))


def _sample_yolo_rows(files: FileList) -> list[list[bytes]]:
    """The cells of the first rows of the first files, or nothing if the first row is not like YOLO's."""
    rows: list[bytes] = []
    for file in islice(filter(read_start, files), _SAMPLED_FILES):
        if not rows and not _YOLO_ROW.match(read_start(file)):  # files of other formats may be large
            return []
        rows += [row.strip() for row in read_bytes(file).strip().splitlines()[:_SAMPLED_ROWS]]
    if not rows or not _YOLO_ROW.fullmatch(rows[0]):
        return []
    return [row.split() for row in rows if _YOLO_ROW.fullmatch(row)]


def _has_scores(rows: list[list[bytes]]) -> bool:
    """Whether the rows end in a score, after a class and pairs of coordinates."""
    return bool(rows) and len(rows[0]) % 2 == 0


def _as_yolo(source: Source, files: FileList) -> Source:
    """In a folder called `labels`, the rows are taken for Ultralytics' own unless their values speak against it."""
    may_be_yolo = source.columns is None and (source.format is None or source.format.startswith("yolo"))
    rows = _sample_yolo_rows(files) if may_be_yolo else []
    if not rows:
        return source
    boxes = np.array([list(map(float, row[1:5])) for row in rows if len(row) <= _SCORED_BOX + 1]).reshape(-1, 4)
    # Ultralytics clips its boxes to the image. Columns in another order put many of them outside it.
    are_clipped = max(map(len, rows)) > _SCORED_BOX + 1 or (~is_inside_image(boxes)).sum() <= len(boxes) / 20
    if source.format is None and Path(source.path).name == "labels" and are_clipped:
        source = replace(source, format="yolo")

    tracked = [row for row in rows if row[-1].isdigit() and (int(row[-1]) > 1 or len(row) == _SCORED_BOX + 1)]
    if tracked and source.format == "yolo" and all(len(row) == _SCORED_BOX + 1 for row in tracked):
        return replace(source, columns="class cxn cyn wn hn score -")
    if tracked:
        raise InputError(
            f"{source.path}: the rows end in whole numbers, like a tracker's ids: predict with save_conf=True and "
            "without tracking, or pass --prediction-columns if the rows hold a box and a score"
        )
    if not _has_scores(rows):
        raise InputError(
            f"{source.path} holds no scores: Ultralytics writes them with save_conf=True "
            "(or are the ground truth and the predictions swapped?)"
        )
    return source
