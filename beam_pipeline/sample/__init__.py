"""What a source knows about one image, before any pixel is read."""

import dataclasses
import functools
import operator
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple


class Reject(NamedTuple):
    id: str
    reason: str
    detail: str


class RejectedError(Exception):
    """One image cannot be stored. It is listed, and the run goes on."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


class Box(NamedTuple):
    """One object, as its annotation gives it. Repairs wait for the image's true size."""

    label: str
    # Left, top, right, bottom.
    box: tuple[float, ...]
    # Whether box, polygons and keypoints are in fractions of the image, and not in pixels.
    relative: bool = False
    area: float | None = None
    crowd: bool = False
    difficult: bool = False
    # From `annotations.masks`.
    mask: str = ""
    # x, y, visibility, x, ...
    keypoints: tuple[float, ...] = ()


class DeclaredSize(NamedTuple):
    width: int
    height: int
    # Whether boxes are rescaled if the image turns out to have another size.
    binding: bool = True


class Blob(NamedTuple):
    uri: str
    size: int
    version: str


@dataclass(slots=True)
class Sample:
    """One image. `id` is unique in the data set; `uri` is a local path or a gs:// address."""

    id: str
    uri: str
    split: str | None = None
    labels: tuple[str, ...] = ()
    _: dataclasses.KW_ONLY
    # From the listing. A sample without a version is looked up before it is rendered.
    size: int = 0
    version: str = ""
    # Samples of one group stay in one split.
    group: str | None = None
    # The source's own number for the image.
    source_id: int | None = None
    # The reason and the detail, if the source already knows that the image must be rejected.
    problem: tuple[str, str] | None = None
    objects: tuple[Box, ...] = ()
    declared: DeclaredSize | None = None
    captions: tuple[str, ...] = ()
    class_mask: Blob | None = None
    # The name and the text of each kept table column.
    columns: tuple[tuple[str, str], ...] = ()

    @property
    def classes(self) -> tuple[str, ...]:
        """Its labels and the classes of its objects, each once."""
        if not self.objects:
            return self.labels
        return tuple(dict.fromkeys([*self.labels, *(each.label for each in self.objects)]))

    def values(self) -> tuple[Any, ...]:
        """Every field, as plain values: they hash as JSON, and pickle several times faster."""
        return (
            *_plain_fields(self),
            tuple(map(tuple, self.objects)),
            self.declared and tuple(self.declared),
            self.class_mask and tuple(self.class_mask),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return from_values, self.values()


_PLAIN_FIELDS = [
    field.name
    for field in dataclasses.fields(Sample)
    if field.name not in ("objects", "declared", "class_mask")
]
_plain_fields = operator.attrgetter(*_PLAIN_FIELDS)
# `Box._make`, less a call to Python code for each of a million boxes.
as_box = functools.partial(tuple.__new__, Box)


def from_values(*values: Any) -> Sample:
    """The reverse of `Sample.values`. Beam calls it for each sample in each stage."""
    sample = object.__new__(Sample)
    (
        sample.id,
        sample.uri,
        sample.split,
        sample.labels,
        sample.size,
        sample.version,
        sample.group,
        sample.source_id,
        sample.problem,
        sample.captions,
        sample.columns,
        objects,
        declared,
        class_mask,
    ) = values
    sample.objects = objects and tuple(map(as_box, objects))
    sample.declared = declared and DeclaredSize(*declared)
    sample.class_mask = class_mask and Blob(*class_mask)
    return sample


def unpack_samples(batch: bytes) -> list[Sample]:
    """From the pickled `values` of several samples."""
    return [from_values(*values) for values in pickle.loads(batch)]
