"""Streams an ISO 20022 message as records that hold only the fields that a reader asks for.

No tree is built, so memory does not grow with the file. Namespaces are ignored: banks misspell
them, and the versions of a message differ only in a few paths, which a `Shape` lists side by side.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from xml.parsers import expat

from reconciliation.readers.archives import MAX_DEPTH, MEBIBYTE
from reconciliation.readers.bank.text import MAX_TEXT, FormatError

MAX_PARTS = 100_000
MAX_HELD = 16_000_000

_VERSION = re.compile(r"(?:camt|pain)\.[0-9]{3}\.[0-9]{3}\.[0-9]{2}")
_DECLARATION = re.compile(r"\A(\s*)<\?xml\s[^>]*\?>")
# XML forbids these, but banks copy them from a payer's text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


@dataclass(frozen=True)
class Shape:
    """What to keep of an element."""

    name: str
    paths: Mapping[str, "str | Shape"]
    """The field or record for each path below it. `A|B` is either, and `A?` may be left out."""
    streamed: bool = False
    """Whether it is yielded when it ends. Otherwise it is kept among its parent's parts."""


class Record(dict[str, str]):
    """An element's fields. Repeats are joined by a space, and `FIELD@` is an amount's currency."""

    __slots__ = ("line", "name", "parent", "parts")

    def __init__(self, name: str, line: int, parent: "Record | None") -> None:
        self.name = name
        self.line = line
        self.parent = self if parent is None else parent
        self.parts: list[Record] = []


class _Node:
    """A place in a message, with the places below it that matter."""

    __slots__ = ("below", "field", "other", "shape")

    def __init__(self, other: "_Node | None" = None) -> None:
        self.below: dict[str, _Node] = {}
        self.other = other or self
        self.field: str | None = None
        self.shape: Shape | None = None


def _grow(node: _Node, steps: list[str], target: str | Shape, ignored: _Node) -> None:
    if steps:
        if steps[0].endswith("?"):
            _grow(node, steps[1:], target, ignored)
        for name in steps[0].removesuffix("?").split("|"):
            _grow(node.below.setdefault(name, _Node(ignored)), steps[1:], target, ignored)
    elif isinstance(target, str):
        node.field = target
    else:
        node.shape = target
        for path, below in target.paths.items():
            _grow(node, path.split("/"), below, ignored)


class Messages:
    """The messages to look for, by their element's name. An envelope may surround them."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._root, ignored = _Node(), _Node()
        for name, shape in shapes.items():
            _grow(self._root, [name], shape, ignored)

    def records(self, text: Iterable[str]) -> Iterator[Record]:
        """Each streamed record as it ends. A message's parent has its `version`, if it is named."""
        # The handlers run for every element of a large file, so their state is in local variables.
        parser = expat.ParserCreate()
        root = node = self._root
        record = Record("document", 1, None)
        above: list[_Node] = []
        characters: list[str] = []
        ended: list[Record] = []
        held = parts = fed = 0

        def refuse(cause: str) -> FormatError:
            return FormatError(parser.CurrentLineNumber, cause)

        def start(name: str, attributes: dict[str, str]) -> None:
            nonlocal node, record, parts
            above.append(node)
            node = node.below.get(name) or node.below.get(name.partition(":")[2], node.other)
            characters.clear()
            if node.shape:
                record = Record(node.shape.name, parser.CurrentLineNumber, record)
                parts += 1
            elif len(above) > MAX_DEPTH:
                raise refuse(f"its XML is nested more than {MAX_DEPTH} deep")
            elif attributes:
                if node.field:
                    record[node.field + "@"] = attributes.get("Ccy", "").strip()[:8]
                elif node is root and (version := _VERSION.search(" ".join(attributes.values()))):
                    record["version"] = version[0]

        def end(_: str) -> None:
            nonlocal node, record, held, parts
            if field := node.field:
                if value := "".join(characters).strip():
                    held += len(value)
                    record[field] = value = f"{record[field]} {value}" if field in record else value
                    if len(value) > MAX_TEXT:
                        raise refuse(f"a field is longer than {MAX_TEXT:,} characters")
                characters.clear()
            elif node.shape:
                done, record = record, record.parent
                if node.shape.streamed:
                    ended.append(done)
                    held = parts = 0
                else:
                    record.parts.append(done)
                    # Without this link there is no cycle, so an entry is freed once it is read.
                    del done.parent
            node = above.pop()

        def refuse_dtd(*_: object) -> None:
            raise refuse("it has a DTD, which no bank writes; entities are not read")

        parser.buffer_text = True
        parser.StartElementHandler = start
        parser.EndElementHandler = end
        parser.CharacterDataHandler = characters.append
        parser.StartDoctypeDeclHandler = refuse_dtd
        try:
            for block in text:
                # The text is decoded already, so the declaration's encoding no longer holds.
                data = _CONTROLS.sub(" ", block if fed else _DECLARATION.sub(r"\1", block)).encode()
                fed += len(data)
                parser.Parse(data)
                # The parser keeps an unfinished tag or comment, and every name that it has seen.
                if max(fed - parser.CurrentByteIndex, sum(map(len, characters))) > MEBIBYTE:
                    raise refuse("a tag or a text is longer than 1 MiB")
                if sum(map(len, parser.intern)) > MAX_TEXT:
                    raise refuse("it has more kinds of element than any bank's message")
                if parts > MAX_PARTS or held > MAX_HELD:
                    raise refuse(
                        f"an entry has more than {MAX_PARTS:,} transactions and charges, "
                        f"or more than {MAX_HELD:,} characters in them"
                    )
                yield from ended
                ended.clear()
        except expat.ExpatError as error:
            cause = f"it is not well-formed XML ({expat.ErrorString(error.code)})"
            raise FormatError(error.lineno, cause) from None
        try:
            parser.Parse(b"", True)
        except expat.ExpatError as error:
            raise FormatError(error.lineno, "the file is cut off: its XML does not end") from None
        yield from ended
