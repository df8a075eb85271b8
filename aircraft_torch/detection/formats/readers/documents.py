"""Parse a whole JSON or XML file, with errors that name it."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec

from aircraft_torch.errors import InputError, LimitError
from aircraft_torch.utils.files import read_bytes


@contextmanager
def json_errors(path: Path, format_name: str) -> Iterator[None]:
    """Inside this block, msgspec's errors become errors about a file. `format_name` is such as "COCO's format"."""
    try:
        yield
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not in {format_name}: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid JSON in UTF-8, which has no NaN or Infinity: {error}") from None
    except RecursionError:
        raise LimitError(f"{path} is nested too deeply to be in {format_name}") from None


def parse_json(path: Path, schema: Any, format_name: str) -> Any:
    """A value of the type `schema`. Numbers may be written as strings."""
    content = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    with json_errors(path, format_name):
        return msgspec.json.decode(content, type=schema, strict=False)


def parse_xml(path: Path, limit: int) -> ElementTree.Element:
    """The root element. All tags are in lower case and without their namespace."""
    content = read_bytes(path, limit)
    try:
        return xml_root(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{path} is not valid XML: {error}") from None


def xml_root(content: bytes | str) -> ElementTree.Element:
    """`parse_xml` for a document in memory, with the parser's own errors."""
    root = ElementTree.fromstring(content)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def to_number(text: str, name: str, where: str) -> float:
    """The number in an XML element or attribute."""
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{where}: {name} must be a number with a decimal point, not {text.strip()[:80]!r}") from None
