"""XML to elements that know their line. No entity is expanded."""

import contextlib
import re
from xml.etree.ElementTree import Element, TreeBuilder
from xml.etree.ElementTree import ParseError as XmlError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from beam_pipeline.sources.formats.parsing import text
from beam_pipeline.sources.formats.parsing.fields import ParseError

_DEEPEST = 32


class _Builder(TreeBuilder):
    """Records each element's line, and drops the case and the namespace of its tag."""

    def __init__(self) -> None:
        super().__init__()
        self.parser = DefusedXMLParser(target=self)
        self._depth = 0

    @property
    def line(self) -> int:
        return self.parser.parser.CurrentLineNumber

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise ParseError(f"its elements are nested over {_DEEPEST} deep")
        return super().start(tag.rpartition("}")[2].lower(), attributes | {"line": str(self.line)})

    def end(self, tag: str, /) -> Element:
        self._depth -= 1
        return super().end(tag.rpartition("}")[2].lower())


def declared_encoding(data: bytes) -> str | None:
    """The one that an XML file declares, unless an editor has saved it in another since."""
    declared = re.match(rb"""<\?xml[^>]{,80}encoding=["']([-\w]+)""", data)
    name = declared[1].decode().lower() if declared else ""
    # Any bytes pass for these.
    if not name or (name.startswith(("iso", "win")) and text.encoding_of(data) == "utf-8"):
        return None
    with contextlib.suppress(LookupError, UnicodeError):
        data.decode(name)
        return name
    return None


def parse(content: str, path: str) -> Element:
    builder = _Builder()
    try:
        builder.parser.feed(content.lstrip())
        return builder.parser.close()
    except DefusedXmlException:
        parse_error = ParseError(
            "it declares an XML entity, and none is expanded", "Write the text itself."
        )
        raise parse_error.at(path, builder.line) from None
    except XmlError as error:
        parse_error = ParseError(f"it is not valid XML ({str(error).partition(':')[0]})")
        raise parse_error.at(path, error.position[0]) from None
    except ParseError as parse_error:
        raise parse_error.at(path, builder.line) from None
