"""The file formats, and which of them a file or folder has. `--help` reads this, so it imports no reader."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from aircraft_torch.detection.formats.source import Source
from aircraft_torch.errors import InputError
from aircraft_torch.utils.files import files_in

CLASS_LIST = "classes.txt"  # labelImg writes it into the folder of labels


class Format(NamedTuple):
    """How a format is recognised and read."""

    reader: str  # a module in `readers` that defines `read(request: ReadRequest) -> Records`
    suffixes: tuple[str, ...]
    reads_folders: bool = True
    signature: bytes = b""  # occurs in the first 4 kB of a file, to tell apart formats that share a suffix

    def recognises(self, file: Path) -> bool:
        """Whether a file looks like one of this format."""
        has_suffix = file.suffix.lower() in self.suffixes
        if not has_suffix or not self.signature:
            return has_suffix
        with file.open("rb") as stream:
            return self.signature in stream.read(4096)


# The keys are the values of --truth-format and --prediction-format. The first format that recognises a file reads it.
# "yolo" and "text" share a reader, which asks `Source.format` whether the columns are YOLO's.
FORMATS = {
    "coco": Format("coco", (".json",), reads_folders=False),
    "yolo": Format("text", (".txt", ".csv", ".tsv")),
    "voc": Format("voc", (".xml",)),
    "text": Format("text", (".txt", ".csv", ".tsv")),
}


def choose_format(source: Source, side: str) -> tuple[Format, list[Path]]:
    """The format of a source, and the files to read."""
    path = Path(source.path)
    if source.format not in (None, *FORMATS):
        raise InputError(f"--{side}-format must be one of {', '.join(FORMATS)}, not {source.format!r}")
    default = FORMATS[source.format or "text"]
    candidates = [default] if source.format else list(FORMATS.values())
    if not path.is_dir():
        return next((format_ for format_ in candidates if format_.recognises(path)), default), [path]

    candidates = [format_ for format_ in ([default] if source.columns else candidates) if format_.reads_folders]
    files_of: dict[Format, list[Path]] = defaultdict(list)
    for file in files_in(path, tuple(suffix for format_ in candidates for suffix in format_.suffixes)):
        found = next((format_ for format_ in candidates if format_.recognises(file)), None)
        if found is not None and file.name != CLASS_LIST:
            files_of[found].append(file)
    if not files_of:
        raise InputError(f"{path} holds no files of boxes: pass a JSON file, or the folder of XML or text files")
    if len(files_of) > 1:
        examples = " and ".join(str(files[0]) for files in files_of.values())
        raise InputError(f"{path} holds files of several formats, such as {examples}: choose with --{side}-format")
    return files_of.popitem()
