"""The ZIP archive of XML parts that most office formats are. All that is unpacked counts towards the limits."""

import posixpath
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from typing import NamedTuple
from urllib.parse import unquote

from lxml import etree

from minicpm_edge.documents.file import File
from minicpm_edge.documents.limits import MAX_MARKUP_BYTES, check_tags, damaged, unpacks_too_far

Element = etree._Element
_MAX_TAGS, _MAX_STREAMED_TAGS, _MAX_STREAMED_BYTES = 2_000_000, 50_000_000, 500_000_000
_CHUNK = 1 << 20
_WITHOUT_TEXT = re.compile(
    r"/(media|embeddings|fonts)/(?!.*\.x?html?$)|^(Pictures|ObjectReplacements)/"
    r"|\.(png|jpe?g|gif|webp|bmp|tiff?|svg|[ew]mf|mp[34]|m4a|[ot]tf|woff2?|bin)$",
    re.IGNORECASE,
)
# The Strict format has other namespaces for the same elements.
_STRICT = (b"purl.oclc.org/ooxml/wordprocessingml/main", b"schemas.openxmlformats.org/wordprocessingml/2006/main")


class Relationship(NamedTuple):
    kind: str  # the last word of its type
    path: str


def zipped(parts: Mapping[str, bytes | str]) -> bytes:
    with zipfile.ZipFile(out := BytesIO(), "w") as archive:
        for path, content in parts.items():
            archive.writestr(path, content)
    return out.getvalue()


def relationship_id(element: Element) -> str:
    return next((str(value) for name, value in element.items() if name.endswith("relationships}id")), "")


class Archive:
    def __init__(self, file: File) -> None:
        self._name, self._zip = file.name, zipfile.ZipFile(BytesIO(file.data))
        self._sizes = {part.filename: part.file_size for part in self._zip.infolist()}
        self._parts: dict[str, bytes] = {}
        self._bytes = self._tags = self._streamed_bytes = self._streamed_tags = 0

    def paths(self, pattern: str) -> list[str]:
        return sorted(filter(re.compile(pattern).fullmatch, self._sizes))

    def __getitem__(self, path: str) -> bytes:
        if path not in self._parts:
            self._bytes += self._sizes[path]
            if self._bytes > MAX_MARKUP_BYTES:
                raise unpacks_too_far(self._name, MAX_MARKUP_BYTES)
            self._parts[path] = content = b"".join(self._chunks(path))
            self._tags += content.count(b"<")
            check_tags(self._tags, self._name, _MAX_TAGS)
        return self._parts[path]

    def __setitem__(self, path: str, content: bytes) -> None:
        self._parts[path] = content

    def _chunks(self, path: str) -> Iterator[bytes]:
        """It unpacks in small steps, because the size that the archive states may be false."""
        with self._zip.open(path) as packed:
            while chunk := packed.read(_CHUNK):
                if b"<!ENTITY" in chunk.replace(b"\0", b"") and path.endswith((".xml", ".rels")):
                    raise damaged(self._name, "it defines XML entities, which could unpack without end")
                yield chunk

    def xml(self, path: str) -> Element:
        """A part that is missing gives an empty element."""
        if path not in self._sizes:
            return etree.Element("missing")
        parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
        return etree.fromstring(self[path].replace(*_STRICT), parser)

    @contextmanager
    def editing(self, path: str) -> Iterator[Element]:
        yield (root := self.xml(path))
        self[path] = etree.tostring(root, encoding="utf-8")

    def stream(self, path: str, *tags: str) -> Iterator[Element]:
        """Each of these elements of a part that is too large to parse whole. It is freed when the next is taken."""
        self._streamed_bytes += self._sizes[path]
        if self._streamed_bytes > _MAX_STREAMED_BYTES:
            raise unpacks_too_far(self._name, _MAX_STREAMED_BYTES)
        self._streamed_tags += sum(chunk.count(b"<") for chunk in self._chunks(path))
        check_tags(self._streamed_tags, self._name, _MAX_STREAMED_TAGS)
        parser, held = etree.XMLPullParser(tag=[f"{{*}}{tag}" for tag in tags], resolve_entities=False), 0
        for chunk in self._chunks(path):
            check_tags(held := held + chunk.count(b"<"), self._name, _MAX_TAGS)
            parser.feed(chunk)
            for _, element in parser.read_events():
                assert isinstance(element, Element)
                yield element
                held = 0
                element.clear()
                while element.getprevious() is not None and (parent := element.getparent()) is not None:
                    del parent[0]
        parser.close()

    def relationships(self, path: str) -> dict[str, Relationship]:
        """The parts that this one refers to, by id."""
        folder, name = posixpath.split(path)
        return {
            each.get("Id", ""): Relationship(
                each.get("Type", "").rpartition("/")[2],
                posixpath.normpath(posixpath.join("/", folder, unquote(each.get("Target", "")))).lstrip("/"),
            )
            for each in self.xml(posixpath.join(folder, "_rels", f"{name}.rels"))
        }

    def related(self, path: str, kind: str) -> str:
        """The part of this kind that another refers to, or else the one with the usual name."""
        found = (each.path for each in self.relationships(path).values() if each.kind == kind)
        return next(found, posixpath.join(posixpath.dirname(path), f"{kind}.xml"))

    def packed(self) -> bytes:
        """The archive as it has been edited, with its pictures and fonts emptied."""
        return zipped({path: b"" if _WITHOUT_TEXT.search(path) else self[path] for path in self._sizes})
