"""Read many small XML files that have the same tags, while parsing only one of them.

Cutting a file at its angle brackets gives texts and tags in turn. Its *layout* is the tags alone. To learn where a
layout keeps the wanted texts, a copy is parsed in which each text is replaced by its own position:

    the file    <size><width>640</width></size>
    the copy    <size> 1 <width> 2 </width> 3 </size>        so the width is text 2 in every file with these tags

This is only for speed. A file with entities, comments, unusual characters or another encoding is parsed as usual.
"""

import re
from collections.abc import Callable, Sequence
from operator import itemgetter
from xml.etree import ElementTree

from aircraft_torch.detection.formats.readers.documents import xml_root

_MAX_BYTES = 1 << 25  # of all layouts together
_DECLARATION = re.compile(rb"""(?i)<\?xml version=(["'])1\.0\1(?: encoding=(["'])utf-8\2)? ?\?>""")
# The bytes that stand for themselves in a text. The one that starts U+FFFE and U+FFFF, which XML forbids, is not here.
_LITERAL = bytes(set(range(0x20, 0x100)) - set(b"<>&\xef")) + b"\t\n\r"

Picker = Callable[[list[str]], Sequence[str]]


class LayoutCache:
    """Gives what a function finds in the root element of each file.

    The function must return two or more whole texts of elements, chosen by tags alone, with "" for one that is missing.
    """

    def __init__(self, find_texts: Callable[[ElementTree.Element], list[str] | None]) -> None:
        self._find_texts = find_texts
        self._seen: set[int] = set()
        self._pickers: dict[str, Picker | None] = {}
        self._size = 0

    def texts(self, content: bytes) -> Sequence[str] | None:
        """The function's result, or None if the file has to be parsed."""
        if declaration := _DECLARATION.match(content):
            content = content[declaration.end() :]
        brackets = content.translate(None, _LITERAL)
        if brackets != b"<>" * (len(brackets) // 2):
            return None
        try:
            text = content.decode().strip(" \t\r\n")
        except UnicodeDecodeError:
            return None
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        pieces = text.replace(">", "<").split("<")
        if pieces[0] or pieces[-1]:
            return None
        layout = "<".join(pieces[1::2])
        picker = self._pickers.get(layout) or self._learn(layout)
        return picker(pieces) if picker else None

    def _learn(self, layout: str) -> Picker | None:
        """Learning takes longer than parsing, so it waits until a layout comes again."""
        if hash(layout) not in self._seen:
            self._seen.add(hash(layout))
        elif layout not in self._pickers and self._size < _MAX_BYTES:
            self._size += len(layout)
            self._pickers[layout] = self._picker_of(layout.split("<"))
        return self._pickers.get(layout)

    def _picker_of(self, tags: list[str]) -> Picker | None:
        if any(tag.startswith(("!", "?")) for tag in tags):  # such as a comment or CDATA, which may be part of a text
            return None
        copy = f"<{tags[0]}>" + "".join(f" {position} <{tag}>" for position, tag in enumerate(tags[1:], 1))
        try:
            found = self._find_texts(xml_root(copy))
        except ElementTree.ParseError:
            return None
        # Text 0 is the empty one before the root.
        return None if found is None else itemgetter(*(2 * int(text or 0) for text in found))
