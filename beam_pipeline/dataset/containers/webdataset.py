"""WebDataset: a tar in which each record is a few members with one stem, the .json last.

A tar has checksums for its headers only. So we put the CRC-32C of each member's data in the last
12 bytes of its header, which the tar format leaves unused and other readers ignore.
"""

import base64
import functools
import io
import json
import tarfile
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c

from beam_pipeline.dataset import example, keys
from beam_pipeline.dataset.containers import Framing, RecordKinds, ShardFormat, card, rows
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample.schema import Schema

_BLOCK = tarfile.BLOCKSIZE
_PICTURES = {"jpeg": "jpg", "png": "png"}
_CLASS_MASK = "seg.png"
# Fields of a member's header.
_NAME, _SIZE, _MAGIC, _DATA_CHECKSUM = (
    slice(0, 100),
    slice(124, 135),
    slice(257, 262),
    slice(500, 512),
)
_NO_CHECKSUM = bytes(12)

_MODE_AND_OWNER = b"0000644\0" + b"0000000\0" * 2
# A header from its type up to the data's checksum. The header's own checksum counts as spaces.
_REST = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)[156 : _DATA_CHECKSUM.start]
_SUM_OF_THE_REST = sum(_REST) + sum(b" " * 8)

_class_numbers = functools.lru_cache(maxsize=2)(rows.class_numbers)


def _frame(features: example.Features, schema: Schema) -> bytes:
    """The values pass through an Example, which rounds them as every container has them."""
    classes = _class_numbers(schema.classes) if keys.OBJECT_TEXT in features else {}
    row = rows.to_row(example.parse(example.serialize(features)), classes, schema.multi_label)
    members = {_PICTURES[str(features[keys.FORMAT])]: row.pop("image")}
    # Readers expect the same members of every record, so -1 stands for no label, and an empty
    # file for no caption.
    if not schema.multi_label and (
        row["label"] is not None or (schema.classes and not schema.object_ids)
    ):
        members["cls"] = b"%d" % (-1 if row["label"] is None else row["label"])
    if schema.captions:
        members["txt"] = row["captions"][0].encode() if row["captions"] else b""
    if mask := row.pop("class_mask"):
        members[_CLASS_MASK] = mask
    row["objects"]["mask"] = [base64.b64encode(png).decode() for png in row["objects"]["mask"]]
    absent = {"mask": not schema.masks, "keypoints": not schema.keypoints}
    row["objects"] = {name: each for name, each in row["objects"].items() if not absent.get(name)}
    wanted = {"objects": schema.object_ids, "columns": row["columns"], "captions": row["captions"]}
    wanted |= dict.fromkeys(("label", "label_name"), row["label"] is not None)
    members["json"] = json.dumps({k: v for k, v in row.items() if wanted.get(k, True)}).encode()
    stem = f"{row['source_id']:0>9}"
    return b"".join(_member(f"{stem}.{kind}".encode(), data) for kind, data in members.items())


def _member(name: bytes, data: bytes) -> bytes:
    header = _header(name, len(data), _checksum(data))
    return b"".join((header, data, bytes(-len(data) % _BLOCK)))


def _checksum(data: bytes) -> bytes:
    return b"crc:%08x" % google_crc32c.value(data)


def _header(name: bytes, size: int, data_checksum: bytes) -> bytes:
    """Returns a header with no owner and no date, much faster than `TarInfo.tobuf` would."""
    start = name.ljust(_NAME.stop, b"\0") + _MODE_AND_OWNER + b"%011o\0%011o\0" % (size, 0)
    total = sum(name) + sum(start[_NAME.stop :]) + _SUM_OF_THE_REST + sum(data_checksum)
    return b"".join((start, b"%06o\0 " % total, _REST, data_checksum))


def _name(header: bytes) -> bytes:
    return header[_NAME].rstrip(b"\0")


def _kind(name: bytes) -> str:
    return name.partition(b".")[2].decode(errors="replace")


def _lacks_checksums(header: bytes) -> bool:
    return header[_DATA_CHECKSUM] == _NO_CHECKSUM


def _members(stream: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yields the name and the data of each member, after checking its header and its data."""
    while header := stream.read(_BLOCK):
        name, digits, checksum = _name(header), header[_SIZE], header[_DATA_CHECKSUM]
        try:
            size = int(digits, 8)
        except ValueError:
            size = -1
        if size < 0 or header != _header(name, size, checksum):
            raise FramingError("has a damaged tar header")
        data = stream.read(size)
        padding = stream.read(-size % _BLOCK)
        if len(data) + len(padding) != size + -size % _BLOCK:
            raise FramingError("is cut short")
        if checksum not in (_NO_CHECKSUM, _checksum(data)):
            raise FramingError("does not match its checksum")
        yield name, data


def _add_checksums(stream: IO[bytes]) -> Iterator[bytes]:
    return (_member(name, data) for name, data in _members(stream))


def _payloads(stream: IO[bytes]) -> Iterator[bytes]:
    members: dict[str, bytes] = {}
    for name, data in _members(stream):
        members[_kind(name)] = data
        if "json" in members:
            try:
                payload = _example(members)
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
                raise FramingError("is no valid record of a tar") from None
            members = {}
            yield payload
    if members:
        raise FramingError("is cut short")


def _example(members: dict[str, bytes]) -> bytes:
    row, image_format = json.loads(members["json"]), "jpeg" if "jpg" in members else "png"
    row |= {"image": members[_PICTURES[image_format]], "class_mask": members.get(_CLASS_MASK)}
    if "mask" in row.get("objects", ()):
        row["objects"]["mask"] = list(map(base64.b64decode, row["objects"]["mask"]))
    return example.serialize(rows.to_features(row, image_format))


def _payload(frame: Any) -> bytes:
    payload, *others = *_payloads(io.BytesIO(frame)), b""
    if len(others) != 1:
        raise FramingError("has the wrong length")
    return payload


def _find(stream: IO[bytes], offset: int) -> None:
    stream.seek(offset + -offset % _BLOCK)
    while header := stream.read(_BLOCK):
        if header[_MAGIC] == b"ustar" and _kind(_name(header)) in _PICTURES.values():
            stream.seek(-len(header), io.SEEK_CUR)
            return


def _side_files(stats: Stats) -> dict[str, str]:
    inner = rows.types(RecordKinds.of(stats))
    types = {_PICTURES[stats.image_format]: inner.pop("image")}
    if not stats.multi_label and ("label" in inner or (stats.classes and not stats.object_ids)):
        types["cls"] = inner.get("label", rows.ClassLabel(tuple(rows.class_numbers(stats.classes))))
    types |= {"txt": "string"} if "captions" in inner else {}
    types |= {_CLASS_MASK: inner.pop("class_mask")} if "class_mask" in inner else {}
    if "mask" in inner.get("objects", ()):
        inner["objects"]["mask"] = ["string"]
    return card.side_files(stats, types | {"json": inner, "__key__": "string", "__url__": "string"})


FORMAT = ShardFormat(
    Framing(_frame, _payload, _payloads, _find),
    _side_files,
    lacks_checksums=_lacks_checksums,
    add_checksums=_add_checksums,
    trailer=bytes(2 * _BLOCK),
)
