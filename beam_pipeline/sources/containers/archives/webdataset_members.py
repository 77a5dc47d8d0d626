"""Groups the members of a WebDataset whose names have several dots, as in `000.input.jpg`.

In WebDataset, a sample's key ends at the first dot, and the rest names a field. Everywhere else an
annotation file shares its image's whole stem. So the annotations of each sample get the stem of its
image here, and its other images are left out. An ordinary name such as `cat.12.jpg` has no field.

Authors also choose their own endings, as in `000.img`. Such an image is recognised by its content,
and is read as `000.img.jpg`.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from beam_pipeline import stops
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.errors import DataError
from beam_pipeline.sample import Blob, image_formats
from beam_pipeline.sources import rows
from beam_pipeline.sources.listing.inventory import CAPTION_KINDS, OTHER, kind_of

MEMBERS_TO_LOOK_AT = 2000
# The reason for which a member is ignored.
OTHER_FIELD = "other field of a sample"
_STOP_NAME = "every_image"
_MOST_WAYS = 10
_FILES_TO_SNIFF = 3
# The extension for each of Pillow's formats that is not simply its name.
_EXTENSIONS = {"JPEG": "jpg", "JPEG2000": "jp2"}
# A member's kind is either this, or the extension of an annotation file.
_IMAGE = "image"
# The flag that chooses among several members of each kind.
_FLAGS = {
    _IMAGE: "image_column",
    ".cls": "label_column",
    ".json": "label_column",
    **dict.fromkeys(CAPTION_KINDS, "caption_column"),
}
# A field starts with a letter. The `.rf.` and the hash in Roboflow's names are not a field.
_FIELD = re.compile(r"(?i)(?!rf\.)[a-z][\w.-]*")
_MASK = "masks?|seg|segmentation|semantic|instances?|panoptic|labels?|annotation"
# The field of an image that is not a photo but a map of one, such as its mask or its depth.
_MAP = re.compile(rf"(?i)(.*[._-])?({_MASK}|depth|disparity|normals|normal_map|flow)([_-]?map)?")


class _Name(NamedTuple):
    """The parts of a member's path.

    For `a/000.input.jpg`, these are `a/000`, `input`, `.jpg` and "image".
    """

    key: str
    field: str
    extension: str
    kind: str

    @property
    def ending(self) -> str:
        """Returns all that follows the key, such as `input.jpg`."""
        return f"{self.field}{self.extension}".lstrip(".")


def _parse_name(path: str) -> _Name | None:
    """Returns the parts of a member's path, or None if it is neither image nor annotation."""
    folder, name = posixpath.split(path)
    stem, extension = posixpath.splitext(name)
    kind = _IMAGE if image_formats.has_image_name(name) else extension.lower()
    # `000.jpg.json` has the same field as `000.jpg`.
    key, _, field = rows.stem(stem).partition(".")
    if kind not in _FLAGS or not key:
        return None
    return _Name(posixpath.join(folder, key), field, extension, kind)


def _member_in_flag(value: str | None) -> _Name | None:
    """Returns the parts of the member that a flag's value names, or None if it names a column."""
    # A bare word such as `caption` or `text` is a usual name for a column.
    if value != "txt" and f".{value}" in CAPTION_KINDS:
        return None
    return _parse_name(f"key.{value}")


def _split_key(path: str) -> tuple[str, str]:
    """Returns a member's path up to the first dot of its name, and the ending after that dot."""
    folder, name = posixpath.split(path)
    key, _, ending = name.partition(".")
    return posixpath.join(folder, key), ending


def _common_endings(paths: list[str]) -> set[str]:
    """Returns the endings that most samples have."""
    keys_and_endings = set(map(_split_key, paths))
    sample_count = len({key for key, _ in keys_and_endings})
    counts = Counter(ending for _, ending in keys_and_endings if ending)
    return {ending for ending, count in counts.items() if 2 * count > sample_count}


def find_image_endings(files: list[Blob], head_of: Callable[[Blob], bytes]) -> dict[str, str]:
    """Maps each ending such as `img`, whose members are images, to their format's extension.

    `files` are a tar's first members, and `head_of` reads the start of one. The result is empty
    unless the samples have several members, of which none has the name of an image.
    """
    endings = _common_endings([file.uri for file in files])
    if len(endings) < 2 or any(kind_of(f"key.{ending}") == _IMAGE for ending in endings):
        return {}
    extensions = {}
    for ending in sorted(endings):
        if kind_of(f"key.{ending}") != OTHER:
            continue
        examples = [file for file in files if _split_key(file.uri)[1] == ending]
        formats = (image_formats.format_of(head_of(file)) for file in examples[:_FILES_TO_SNIFF])
        image_format = next(filter(None, formats), None)
        if image_format:
            extensions[ending] = _EXTENSIONS.get(image_format, image_format.lower())
    return extensions


def with_image_extension(file: Blob, extensions: dict[str, str]) -> Blob:
    """Returns the member with the extension added that `find_image_endings` gave it, if any."""
    _, ending = _split_key(file.uri)
    if ending not in extensions:
        return file
    return file._replace(uri=f"{file.uri}.{extensions[ending]}")


def without_member_flags(options: SourceOptions) -> SourceOptions:
    """Returns the options without the values that name a member, such as `input.jpg`."""

    def is_column(value: str) -> bool:
        return _member_in_flag(value) is None

    image_column = options.image_column
    if not image_column or not is_column(image_column):
        image_column = None
    return options._replace(
        image_column=image_column,
        label_column=tuple(filter(is_column, options.label_column)),
        caption_column=tuple(filter(is_column, options.caption_column)),
    )


@dataclass(frozen=True)
class MemberFields:
    """The choice of which fields of one tar's samples are read."""

    # For each kind of member, the field that is read.
    chosen: dict[str, str]
    # The kind and the field of the members that are left out.
    left_out: frozenset[tuple[str, str]]
    # The endings, such as `depth.png`, of the images that are left out.
    unread_images: tuple[str, ...]
    # The unknown extensions, without their dots, that most samples have. They may be annotations.
    unknown_endings: frozenset[str]

    def path_for(self, path: str) -> str | None:
        """Returns the path under which a member is read, or None if it is left out."""
        name = _parse_name(path)
        image_field = self.chosen[_IMAGE]
        if not name:
            key, ending = _split_key(path)
            return f"{key}.{image_field}.{ending}" if ending in self.unknown_endings else path
        if (name.kind, name.field) in self.left_out or name.ending in self.unread_images:
            return None
        if name.field == image_field or name.field != self.chosen.get(name.kind):
            return path
        return ".".join(filter(None, (name.key, image_field))) + name.extension


def find_fields(archive: str, paths: list[str], options: SourceOptions) -> MemberFields | None:
    """Chooses the fields to read in a tar whose first members have these paths.

    Returns None if the tar can be read like any other archive. Stops if several fields could be
    the image or the annotation, and no flag chooses between them.
    """
    names = [name for name in map(_parse_name, paths) if name]
    fields = _shared_fields(names)
    images = fields.get(_IMAGE, {})
    photos = [field for field in images if not _MAP.fullmatch(field)]
    if not photos or _STOP_NAME in options.accept:
        return None
    annotated = _annotation_fields(fields)
    # Several images with annotations of their own are read as in any archive.
    if len(photos) > 1 and annotated == set(photos) and not options.image_column:
        return None

    image_field = _field_from_flag(archive, _IMAGE, images, options)
    if image_field is None:
        ways = []
        if annotated <= images.keys():
            ways.append(stops.accepting(_STOP_NAME, "To make each image a sample of its own"))
        photo_endings = {field: images[field] for field in photos}
        image_field = _only_field(archive, _IMAGE, photo_endings, *ways)
    chosen = {_IMAGE: image_field}
    for kind in sorted(fields.keys() - {_IMAGE}):
        field = _choose_annotation_field(archive, kind, fields, image_field, options)
        if field is not None:
            chosen[kind] = field

    left_out = _fields_to_leave_out(fields, chosen, options)
    other_formats = _other_formats(archive, names, image_field, bool(annotated), options)
    unknown_endings = set()
    if image_field:
        for ending in _common_endings(paths):
            if "." not in ending and kind_of(f"key.{ending}") == OTHER:
                unknown_endings.add(ending)
    has_one_field = set(chosen.values()) == {image_field}
    if has_one_field and not (left_out or other_formats or unknown_endings):
        return None
    other_images = [images[field] for kind, field in left_out if kind == _IMAGE]
    return MemberFields(
        chosen=chosen,
        left_out=frozenset(left_out),
        unread_images=tuple(sorted(other_formats + other_images)),
        unknown_endings=frozenset(unknown_endings),
    )


def _fields_to_leave_out(
    fields: dict[str, dict[str, str]], chosen: dict[str, str], options: SourceOptions
) -> set[tuple[str, str]]:
    """Returns the kind and the field of all that is not chosen, except masks for --class_masks."""
    left_out = set()
    for kind in fields:
        for field in fields[kind]:
            is_mask = kind == _IMAGE and re.search(f"(?i){_MASK}", field)
            if field != chosen.get(kind) and not (is_mask and options.class_masks):
                left_out.add((kind, field))
    return left_out


def _shared_fields(names: list[_Name]) -> dict[str, dict[str, str]]:
    """Returns the fields that the samples share: by kind and field, an example of the ending.

    The result is empty if the dots in the images' names mostly do not mark fields.
    """
    images_of_key = Counter(name.key for name in names if name.kind == _IMAGE)
    sample_count = len(images_of_key)
    names = [name for name in names if name.key in images_of_key]
    counts = Counter((name.kind, name.field) for name in names)
    image_fields = {field for kind, field in counts if kind == _IMAGE}
    # Only WebDataset has a .cls that is not named after an image. Its fields may be numbers.
    is_surely_webdataset = any(
        kind == ".cls" and field not in image_fields for kind, field in counts
    )
    has_other_field = any(field not in image_fields for _, field in counts)

    def is_field(name: _Name) -> bool:
        """Tells whether a name's `field` is a WebDataset field, and not part of a file name."""
        count = counts[name.kind, name.field]
        is_common = 2 * count > sample_count
        if name.kind != _IMAGE and name.field not in image_fields:
            return is_common or count > 1
        if _MAP.fullmatch(name.field):
            return images_of_key[name.key] > 1
        if is_surely_webdataset or not name.field:
            return is_common
        # In a lone `my.cat.jpg`, nothing shows that `cat` is a field.
        has_evidence = sample_count > 1 or has_other_field or any(map(_MAP.fullmatch, image_fields))
        return is_common and has_evidence and _FIELD.fullmatch(name.field) is not None

    fields: dict[str, dict[str, str]] = defaultdict(dict)
    other_images = 0
    for name in names:
        if is_field(name):
            fields[name.kind].setdefault(name.field, name.ending)
        elif name.kind == _IMAGE:
            other_images += 1
    return {} if 2 * other_images > sample_count else dict(fields)


def _other_formats(
    archive: str, names: list[_Name], field: str, is_annotated: bool, options: SourceOptions
) -> list[str]:
    """Returns the endings to leave out where each sample has, say, both a .jpg and a .png."""
    images = [name for name in names if name.kind == _IMAGE and name.field == field]
    sample_count = len({name.key for name in images})
    counts = Counter(name.ending for name in images)
    endings = {ending: ending for ending, count in counts.items() if 2 * count > sample_count}
    if len(endings) < 2 or options.class_masks or not (is_annotated or options.image_column):
        return []
    chosen = options.image_column
    if chosen not in endings:
        chosen = _only_field(archive, _IMAGE, endings)
    return [ending for ending in endings if ending != chosen]


def _annotation_fields(fields: dict[str, dict[str, str]]) -> set[str]:
    """Returns the fields of the annotation files."""
    return {field for kind in fields if kind != _IMAGE for field in fields[kind]}


def _choose_annotation_field(
    archive: str,
    kind: str,
    fields: dict[str, dict[str, str]],
    image_field: str,
    options: SourceOptions,
) -> str | None:
    """Returns the field of this kind of annotation that belongs to the image, or None."""
    from_flag = _field_from_flag(archive, kind, fields[kind], options)
    if from_flag is not None:
        return from_flag
    for field in (image_field, ""):
        if field in fields[kind]:
            return field
    # `000.depth.json` describes `000.depth.png`, and so is no candidate.
    endings = {
        field: ending for field, ending in fields[kind].items() if field not in fields[_IMAGE]
    }
    return _only_field(archive, kind, endings) if endings else None


def _field_from_flag(
    archive: str, kind: str, endings: dict[str, str], options: SourceOptions
) -> str | None:
    """Returns the field of this kind that a flag names, or None if no flag names one."""
    for value in (options.image_column, *options.label_column, *options.caption_column):
        name = _member_in_flag(value)
        if name and name.kind == kind:
            if name.field not in endings:
                raise DataError(
                    f"{archive} has no members that end in {value}.\n"
                    f"Give --{_FLAGS[kind]} one of: {', '.join(endings.values())}."
                )
            return name.field
    return None


def _only_field(archive: str, kind: str, endings: dict[str, str], *other_ways: stops.Way) -> str:
    """Returns the one field of this kind, and stops if there are several."""
    if len(endings) == 1:
        return next(iter(endings))
    choices = sorted(endings.values())[:_MOST_WAYS]
    ways = [stops.Way(f"To read {ending}", {_FLAGS[kind]: ending}) for ending in choices]
    raise stops.stop(
        f"The samples of {archive} have {' and '.join(choices)}, and only one can be read.",
        *ways,
        *other_ways,
    )
