"""Lists of class names: one a line, or Ultralytics' `data.yaml`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from aircraft_torch.errors import InputError, LimitError
from aircraft_torch.utils.files import MAX_SMALL_FILE_BYTES, PathLike, read_text


def read_class_names(names: PathLike | Sequence[str] | Mapping[int, str]) -> dict[int, str]:
    """Number -> name. A list is numbered from 0."""
    if isinstance(names, str | os.PathLike):
        path = Path(names)
        return _from_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else _from_lines(path)
    return {
        int(number): str(name) for number, name in (names.items() if isinstance(names, Mapping) else enumerate(names))
    }


def _from_lines(path: Path) -> dict[int, str]:
    names = [line.strip() for line in read_text(path, MAX_SMALL_FILE_BYTES).rstrip().split("\n")]
    if "" in names:
        raise InputError(
            f"{path}, line {names.index('') + 1}: a blank line may or may not stand for a class: remove it or name it"
        )
    return dict(enumerate(names))


def _from_yaml(path: Path) -> dict[int, str]:
    try:  # this loader leaves every value a string, so a class called "no" keeps its name
        content = yaml.load(read_text(path, MAX_SMALL_FILE_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise LimitError(f"{path} is nested too deeply to be a class list") from None
    names = content.get("names") if isinstance(content, dict) else None
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names) if isinstance(names, list) else ())
    if not pairs or not all(str(n).isdecimal() and len(str(n)) < 19 and isinstance(name, str) for n, name in pairs):
        raise InputError(f"{path} needs `names`: a list of class names, or a mapping from numbers to them")
    return dict(sorted((int(number), name) for number, name in pairs))
