"""What a source knows about one image, before any pixel is read."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple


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
    # From `masks`.
    mask: str = ""
    # x, y, visibility, x, ...
    keypoints: tuple[float, ...] = ()

    @property
    def width(self) -> float:
        return abs(self.box[2] - self.box[0])

    @property
    def height(self) -> float:
        return abs(self.box[3] - self.box[1])


class DeclaredSize(NamedTuple):
    width: int
    height: int
    # Whether boxes are rescaled if the image turns out to have another size.
    binding: bool = True


class Blob(NamedTuple):
    """A file, as a listing saw it."""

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
    # From the listing. A sample without a version is looked up before it is encoded.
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
    # The file that `size` and `version` are of. `dataclasses.replace` hands it on.
    _listed: str = dataclasses.field(default="", repr=False, compare=False)

    def __post_init__(self) -> None:
        if self._listed and self._listed != self.uri:
            self.size, self.version = 0, ""
        self._listed = self.uri


# `Box._make`, less a call to Python code for each of a million boxes.
as_box = functools.partial(tuple.__new__, Box)
