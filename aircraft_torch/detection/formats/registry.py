"""The file formats, and which of them a file or folder has. `--help` reads this, so it imports no reader."""

import re
from collections import defaultdict
from itertools import compress, filterfalse, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from aircraft_torch.detection.formats.source import Source
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import GZIP, read_start, split_name, without_gzip
from aircraft_torch.utils.folders import FileList, files_in

CLASS_LIST = "classes.txt"  # labelImg writes it into the folder of labels
JSON_LINES = (".jsonl", ".ndjson")
# The starts of the names of result files, which the class follows. Some tools put a random word after "comp4".
DOTA_RESULTS_PREFIX = r"[Tt]ask[12]_"
VOC_RESULTS_PREFIX = r"(?:comp[0-9]+(?:[-_][0-9a-f-]+)?_)?det_(?:[0-9]{4}_)?[^_]+_"

_SAMPLED_FILES = 5
_TEXT = (".txt", ".csv", ".tsv")
_NUMBER = rb"[-+]?[0-9.][-+0-9.eE]*"
_DOTA_START = rb"\A(?:['\"]?(?:imagesource|gsd|acquisition dates?)['\"]?:|(?:%b[ \t,;]+){8}[^-+0-9.,;\s])" % _NUMBER
_VISDRONE_START = rb"\A(?:%b *[,;] *){5}(?:1[01]|[0-9])(?:\.0*)?(?: *[,;] *(?:-1|[012])(?:\.0*)?){2}[ ,;]*(?:[\r\n]|\Z)"
_YOLO_POINTS_START = rb"\A[0-9]+(?: +(?:-?0|1)(?:\.[0-9]*)?){6}\s"
# A value of 2 or more after the first cell. YOLO's files have none, whatever their names are.
_PIXELS = rb"[ \t,;](?:[2-9]|[1-9][0-9]+)[.,;\s]|[eE]\+0*[1-9]"
# An object with one of LabelMe's keys and none of COCO's. The encoded image may come first, and fill the sample.
_LABELME_START = rb'(?s)\A\{(?!.*"(?:images|annotations|categories)"\s*:).*"(?:shapes|imagePath|imageData)"\s*:'
_LABEL_STUDIO_START = rb'(?s)\A\[.*"(?:annotations|completions|predictions)"\s*:.*"(?:result|total_annotations)"\s*:'
_VIA_START = rb'(?s)\A\{\s*"_via_|\A\{.*"filename"\s*:.*"regions"\s*:'


class Format(NamedTuple):
    """How a format is recognised and read."""

    reader: str  # a module in `readers` that defines `read(request: ReadRequest) -> Records`
    suffixes: tuple[str, ...]
    reads_folders: bool = True
    # These tell apart formats that share a suffix. Both are regular expressions.
    signature: bytes = b""  # found in the first 4 kB of one of the first files that are not empty
    prefix: str = ""  # starts the names of the files
    companions: tuple[str, ...] = ()  # the names of other files that its tool keeps in the same folder

    def recognises(self, files: FileList, suffixes: list[str]) -> bool:
        """Whether the files that have its suffixes look like this format. `suffixes` holds that of each file."""
        if not self.signature:
            return True
        has_prefix = re.compile(self.prefix).match
        with_suffix = compress(files.names, map(set(self.suffixes).__contains__, suffixes))
        own = (files.folder / name for name in with_suffix if has_prefix(_own_name(name)))
        starts = list(islice(filter(None, map(read_start, own)), _SAMPLED_FILES))
        if not starts and self.prefix:  # empty files can only go by their names
            return all(has_prefix(_own_name(name)) for name in files.names)
        return any(re.search(self.signature, start) for start in starts)


# The keys are the values of --truth-format and --prediction-format. The first format that recognises a file reads it,
# so "yolo" takes all other text. Formats that share a reader are told apart by their rows, or by `Source.format`.
FORMATS = {
    "labelme": Format("labelme", (".json",), signature=_LABELME_START, companions=("labels.txt",)),
    "label-studio": Format("label_studio", (".json",), reads_folders=False, signature=_LABEL_STUDIO_START),
    "via": Format("via", (".json",), reads_folders=False, signature=_VIA_START),
    "coco": Format("coco", (".json", *JSON_LINES), reads_folders=False),
    "cvat": Format("cvat", (".xml",), signature=rb"<annotations[\s>]"),
    "voc": Format("voc", (".xml",)),
    "voc-results": Format("class_files", (".txt",), signature=_PIXELS, prefix=VOC_RESULTS_PREFIX),
    "dota-results": Format("class_files", (".txt",), signature=_PIXELS, prefix=DOTA_RESULTS_PREFIX),
    "dota": Format("dota", (".txt",), signature=_DOTA_START),
    "visdrone": Format("visdrone", (".txt",), signature=_VISDRONE_START % _NUMBER),
    "yolo-obb": Format("yolo_shapes", (".txt",), signature=_YOLO_POINTS_START),
    "yolo-seg": Format("yolo_shapes", (".txt",), signature=_YOLO_POINTS_START),
    "yolo": Format("text", _TEXT),
    "text": Format("text", _TEXT),
}
_RESULTS_OF = {"voc": "voc-results", "dota": "dota-results"}  # what a benchmark's name means for predictions


def choose_format(source: Source, side: str, among: FileList | None = None) -> tuple[Format, FileList]:
    """The format of a source, and the files to read. Of a folder, only the files in `among` count, if it is given."""
    path = Path(source.path)
    if source.format not in (None, *FORMATS):
        raise InputError(f"--{side}-format must be one of {', '.join(FORMATS)}, not {source.format!r}")
    name = _RESULTS_OF.get(source.format or "", source.format) if side == "prediction" else source.format
    default = FORMATS[name or "text"]
    if source.columns and default.signature:
        raise InputError(f"the format {source.format} has fixed columns: leave out --{side}-columns or --{side}-format")
    is_folder = path.is_dir()
    candidates = [default] if name or (source.columns and is_folder) else list(FORMATS.values())
    files = FileList.of_file(path)
    if is_folder:
        candidates = [format_ for format_ in candidates if format_.reads_folders]
        files = _files_in_folder(path, candidates) if among is None else among
        _check_compressed_copies(files)
    suffixes = [split_name(file_name)[1] for file_name in files.names]
    if source.columns and not name:  # stated columns overrule what the rows look like
        candidates = [format_ for format_ in candidates if not format_.signature]
    elif not name:
        candidates = [format_ for format_ in candidates if format_.recognises(files, suffixes)]

    companions = {name + ending for format_ in candidates for name in format_.companions for ending in ("", GZIP)}
    format_of = {suffix: format_ for format_ in reversed(candidates) for suffix in format_.suffixes}
    if not is_folder:
        return format_of.get(suffixes[0], default), files
    names_of: dict[Format, list[str]] = defaultdict(list)
    for file_name, suffix in zip(files.names, suffixes, strict=True):
        # A folder of labels may hold JSON of other kinds, such as the settings of a run.
        if suffix in format_of and not (companions and _own_name(file_name) in companions):
            names_of[format_of[suffix]].append(file_name)
    if not names_of:
        raise InputError(f"{path} holds no files of boxes: pass a JSON file, or the folder of XML or text files")
    if len(names_of) > 1:
        examples = " and ".join(str(files.folder / names[0]) for names in names_of.values())
        raise InputError(f"{path} holds files of several formats, such as {examples}: choose with --{side}-format")
    format_, names = names_of.popitem()
    return format_, files.with_names(names)


def _own_name(name: str) -> str:
    return name.rpartition("/")[2]


def _files_in_folder(folder: Path, formats: list[Format]) -> FileList:
    """The files that have a suffix of one of the formats, compressed or not."""
    suffixes = tuple(suffix + ending for format_ in formats for suffix in format_.suffixes for ending in ("", GZIP))
    return without_class_lists(files_in(folder, suffixes))


def _is_class_list(name: str) -> bool:
    """Whether a file is the class list of its folder, compressed or not."""
    return CLASS_LIST in name and without_gzip(Path(name)).name == CLASS_LIST


def without_class_lists(files: FileList) -> FileList:
    """The other files."""
    return files.with_names(filterfalse(_is_class_list, files.names))


def _check_compressed_copies(files: FileList) -> None:
    for name, following in pairwise(files.names):
        if following.startswith(name) and following.removeprefix(name).lower() == GZIP:
            raise InputError(
                f"{files.folder / name} and {files.folder / following} would both be read: remove one of them"
            )
