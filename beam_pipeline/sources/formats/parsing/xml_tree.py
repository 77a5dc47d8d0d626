"""Parses XML into elements that know their line numbers. Entities are refused, for safety."""

import re
from xml.etree.ElementTree import Element, TreeBuilder
from xml.etree.ElementTree import ParseError as XmlError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.sources.formats.parsing.fields import ParseError

_MAX_DEPTH = 32


class _Builder(TreeBuilder):
    """A tree builder that records each element's line, and drops the case and namespace of tags."""

    def __init__(self) -> None:
        super().__init__()
        self.parser = DefusedXMLParser(target=self)
        self._depth = 0

    @property
    def line(self) -> int:
        return self.parser.parser.CurrentLineNumber

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ParseError(f"its elements are nested over {_MAX_DEPTH} deep")
        plain_tag = tag.rpartition("}")[2].lower()
        return super().start(plain_tag, attributes | {"line": str(self.line)})

    def end(self, tag: str, /) -> Element:
        self._depth -= 1
        plain_tag = tag.rpartition("}")[2].lower()
        return super().end(plain_tag)


def declared_encoding(data: bytes) -> str | None:
    """Returns the encoding that an XML file declares, or None if it declares none that fits.

    The declaration may be wrong, because an editor may have saved the file in another encoding.
    """
    declaration = re.match(rb"""<\?xml[^>]{,80}encoding=["']([-\w]+)""", data)
    if not declaration:
        return None
    encoding = declaration[1].decode().lower()
    # Any bytes can be decoded in the ISO and Windows encodings, so decoding would prove nothing.
    if encoding.startswith(("iso", "win")) and text.encoding_of(data) == "utf-8":
        return None
    try:
        data.decode(encoding)
    except (LookupError, UnicodeError):
        return None
    return encoding


def parse(content: str, path: str) -> Element:
    """Returns the root element of an XML text.

    Tags are in lower case and have no namespace, and every element has an extra attribute `line`.
    Raises DataError, naming `path` and the line, if the XML is invalid, too deep or has an entity.
    """
    builder = _Builder()
    try:
        builder.parser.feed(content.lstrip())
        return builder.parser.close()
    except DefusedXmlException:
        cause = "it declares an XML entity, and entities are not expanded"
        fix = "Replace the entity with its text."
        raise ParseError(cause, fix).at(path, builder.line) from None
    except XmlError as error:
        reason = str(error).partition(":")[0]
        line, _ = error.position
        raise ParseError(f"it is not valid XML ({reason})").at(path, line) from None
    except ParseError as error:
        raise error.at(path, builder.line) from None
