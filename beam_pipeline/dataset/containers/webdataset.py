"""The WebDataset container: a tar in which each record is a few members with the same stem.

A record's first member is its image, and its last member is its .json.

The tar format has checksums only for its headers. So the CRC-32C of each member's data is put in
the last 12 bytes of its header, which the format leaves unused and other readers ignore.
"""

import base64
import functools
import io
import json
import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c

from beam_pipeline.dataset import example, keys, layout
from beam_pipeline.dataset.containers import Framing, RecordKinds, ShardFormat, card, rows
from beam_pipeline.dataset.framing import FramingError
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample.schema import Schema

# A header is one block long, and a member's data is padded to whole blocks.
_BLOCK = tarfile.BLOCKSIZE
_IMAGE_EXTENSIONS = {"jpeg": "jpg", "png": "png"}
_CLASS_MASK_EXTENSION = "seg.png"

# The fields of a member's header.
_NAME_FIELD = slice(0, 100)
_SIZE_FIELD = slice(124, 135)
_TYPE_OFFSET = 156
_MAGIC_FIELD = slice(257, 262)
_DATA_CHECKSUM_FIELD = slice(500, 512)
# The contents of that last field in an older shard.
_NO_CHECKSUM = bytes(12)

# The mode 644, followed by the user id and the group id, which are both 0.
_MODE_AND_OWNER = b"0000644\0" + b"0000000\0" * 2
# The bytes from the type field up to the data's checksum, which are the same in every header.
_FIXED_FIELDS = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)[
    _TYPE_OFFSET : _DATA_CHECKSUM_FIELD.start
]
# A header's own checksum is the sum of all its bytes, in which that field counts as eight spaces.
_FIXED_SUM = sum(_FIXED_FIELDS) + sum(b" " * 8)

_class_numbers = functools.lru_cache(maxsize=2)(rows.class_numbers)


def _serialize(features: example.Features, schema: Schema) -> bytes:
    """Returns the tar members of one record."""
    classes = _class_numbers(schema.classes) if keys.OBJECT_TEXT in features else {}
    # Passing through an Example rounds the floats to 32 bits, as in every other container.
    rounded = example.parse(example.serialize(features))
    row = rows.to_row(rounded, classes, schema.multi_label)
    image_extension = _IMAGE_EXTENSIONS[str(features[keys.FORMAT])]
    members = {image_extension: row.pop("image")}

    # Readers expect every record to have the same members. So -1 stands for no label, and an empty
    # file for no caption.
    if not schema.multi_label:
        if row["label"] is not None:
            members["cls"] = b"%d" % row["label"]
        elif schema.classes and not schema.object_ids:
            members["cls"] = b"-1"
    if schema.captions:
        members["txt"] = rows.first_caption(row).encode()
    class_mask = row.pop("class_mask")
    if class_mask:
        members[_CLASS_MASK_EXTENSION] = class_mask
    members["json"] = _json_member(row, schema)

    stem = f"{row['source_id']:0>9}"
    return b"".join(
        _member(f"{stem}.{extension}".encode(), data) for extension, data in members.items()
    )


def _json_member(row: rows.Row, schema: Schema) -> bytes:
    """Returns a row as JSON, after deleting the fields that the data set or the row lacks."""
    objects = row["objects"]
    if schema.masks:
        objects["mask"] = [base64.b64encode(png).decode() for png in objects["mask"]]
    else:
        del objects["mask"]
    if not schema.keypoints:
        del objects["keypoints"]
    if not schema.object_ids:
        del row["objects"]
    if not row["columns"]:
        del row["columns"]
    if not row["captions"]:
        del row["captions"]
    if row["label"] is None:
        del row["label"], row["label_name"]
    return json.dumps(row).encode()


def _member(name: bytes, data: bytes) -> bytes:
    """Returns the bytes of one tar member: its header, its data and the padding to a full block."""
    header = _header(name, len(data), _data_checksum(data))
    padding = bytes(-len(data) % _BLOCK)
    return b"".join((header, data, padding))


def _data_checksum(data: bytes) -> bytes:
    return b"crc:%08x" % google_crc32c.value(data)


def _header(name: bytes, size: int, data_checksum: bytes) -> bytes:
    """Returns a header with no owner and no date, much faster than `TarInfo.tobuf` would."""
    padded_name = name.ljust(_NAME_FIELD.stop, b"\0")
    size_and_date = b"%011o\0%011o\0" % (size, 0)
    numeric_fields = _MODE_AND_OWNER + size_and_date
    header_sum = sum(name) + sum(numeric_fields) + _FIXED_SUM + sum(data_checksum)
    header_checksum = b"%06o\0 " % header_sum
    return b"".join((padded_name, numeric_fields, header_checksum, _FIXED_FIELDS, data_checksum))


def _name(header: bytes) -> bytes:
    """Returns the member's name from a tar header."""
    return header[_NAME_FIELD].rstrip(b"\0")


def _extension(name: bytes) -> str:
    """Returns everything after the first dot of a member's name."""
    return name.partition(b".")[2].decode(errors="replace")


def _lacks_checksums(header: bytes) -> bool:
    return header[_DATA_CHECKSUM_FIELD] == _NO_CHECKSUM


def _read_members(stream: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Yields the name and the data of each member, after checking its header and its data."""
    while header := stream.read(_BLOCK):
        name = _name(header)
        checksum = header[_DATA_CHECKSUM_FIELD]
        try:
            size = int(header[_SIZE_FIELD], 8)
        except ValueError:
            size = -1
        if size < 0 or header != _header(name, size, checksum):
            raise FramingError("has a damaged tar header")
        padding_size = -size % _BLOCK
        data = stream.read(size)
        padding = stream.read(padding_size)
        if len(data) + len(padding) != size + padding_size:
            raise FramingError("is cut short")
        if checksum not in (_NO_CHECKSUM, _data_checksum(data)):
            raise FramingError("does not match its checksum")
        yield name, data


def _add_checksums(stream: IO[bytes]) -> Iterator[bytes]:
    return (_member(name, data) for name, data in _read_members(stream))


def _read_payloads(stream: IO[bytes]) -> Iterator[bytes]:
    """Yields a payload for each record of a tar stream, rebuilt from that record's members.

    Raises `FramingError` if a record is invalid or cut short.
    """
    members: dict[str, bytes] = {}
    for name, data in _read_members(stream):
        members[_extension(name)] = data
        if "json" in members:  # That is a record's last member.
            try:
                payload = _to_payload(members)
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
                raise FramingError("is not a valid WebDataset record") from None
            members = {}
            yield payload
    if members:
        raise FramingError("is cut short")


def _to_payload(members: dict[str, bytes]) -> bytes:
    """Returns a serialized Example from the data of a record's members, keyed by extension."""
    row = json.loads(members["json"])
    image_format = "jpeg" if "jpg" in members else "png"
    row["image"] = members[_IMAGE_EXTENSIONS[image_format]]
    row["class_mask"] = members.get(_CLASS_MASK_EXTENSION)
    if "mask" in row.get("objects", ()):
        row["objects"]["mask"] = list(map(base64.b64decode, row["objects"]["mask"]))
    return example.serialize(rows.to_features(row, image_format))


def _single_payload(serialized: Any) -> bytes:
    payloads = list(_read_payloads(io.BytesIO(serialized)))
    if len(payloads) != 1:
        raise FramingError("has the wrong length")
    return payloads[0]


def _seek_to_record(stream: IO[bytes], offset: int) -> None:
    """Moves the stream to the first header of an image member from `offset` on."""
    to_block_boundary = -offset % _BLOCK
    stream.seek(offset + to_block_boundary)
    while block := stream.read(_BLOCK):
        is_header = block[_MAGIC_FIELD] == b"ustar"
        if is_header and _extension(_name(block)) in _IMAGE_EXTENSIONS.values():
            stream.seek(-len(block), io.SEEK_CUR)
            return


def _side_files(stats: Stats) -> dict[str, str]:
    """Returns the data set card, and an `_info.json` beside the shards of each size."""
    kinds = RecordKinds.of(stats)
    files = _card(stats, kinds)
    if not kinds.is_older:
        shard_layout = layout.ShardLayout(stats.layout, tuple(stats.sizes))
        for size in stats.sizes:
            files[posixpath.join(shard_layout.folder(size), "_info.json")] = _info(stats, size)
    return files


def _info(stats: Stats, size: str) -> str:
    """Returns the JSON from which timm takes the shards and the length of each split."""
    splits = {}
    for name, split in stats.splits.items():
        shards = stats.shards_of(name, size)
        splits[name] = {
            "name": name,
            "num_samples": split.count,
            "filenames": [posixpath.basename(shard.path) for shard in shards],
            "shard_lengths": [shard.count for shard in shards],
        }
    return json.dumps({"splits": splits}, indent=1)


def _card(stats: Stats, kinds: RecordKinds) -> dict[str, str]:
    """Returns the data set card, which declares one column for each member's extension."""
    json_types = rows.column_types(kinds)
    types = {_IMAGE_EXTENSIONS[stats.image_format]: json_types.pop("image")}
    if not stats.multi_label:
        if "label" in json_types:
            types["cls"] = json_types["label"]
        elif stats.classes and not stats.object_ids:
            types["cls"] = rows.ClassLabel(tuple(rows.class_numbers(stats.classes)))
    if "captions" in json_types:
        types["txt"] = "string"
    if "class_mask" in json_types:
        types[_CLASS_MASK_EXTENSION] = json_types.pop("class_mask")
    if "mask" in json_types.get("objects", ()):
        json_types["objects"]["mask"] = ["string"]  # The .json holds each mask in Base64.
    types |= {"json": json_types, "__key__": "string", "__url__": "string"}
    return card.side_files(stats, types)


FORMAT = ShardFormat(
    framing=Framing(
        serialize_record=_serialize,
        payload=_single_payload,
        payloads=_read_payloads,
        find=_seek_to_record,
    ),
    side_files=_side_files,
    lacks_checksums=_lacks_checksums,
    add_checksums=_add_checksums,
    # Two empty blocks end a tar.
    trailer=bytes(2 * _BLOCK),
)
