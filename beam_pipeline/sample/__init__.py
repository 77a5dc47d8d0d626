"""Defines `Sample` and `Box`, which hold what is known about an image before it is decoded.

The other modules of this package hold what several stages share, such as geometry and hashing.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple


class Reject(NamedTuple):
    """An image that cannot be stored: its id, a short reason code and a detail for the user."""

    id: str
    reason: str
    detail: str


class RejectedError(Exception):
    """One image cannot be stored. The image is listed as rejected, and the run goes on."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail


class Box(NamedTuple):
    """One annotated object in an image, as a named tuple.

    It holds the values as the annotation gives them. Repairs, such as clipping a box to the image,
    happen later, when the image's true size is known.

    Attributes:
        label: The name of the object's class.
        box: The left, top, right and bottom coordinates.
        relative: True if the box, the mask's polygons and the keypoints are in fractions of the
            image, as in YOLO. False if they are in pixels, as in COCO.
        area: The object's area in pixels, or None to use the area of the box.
        crowd: COCO's flag for a box that covers many objects.
        difficult: VOC's flag for an object that is hard to recognize.
        mask: The object's mask in an internal text form, or "" if it has none. Treat it as opaque.
        keypoints: A flat tuple with x, y and a visibility of 0, 1 or 2 for each keypoint.

    Example:
        >>> from beam_pipeline import Box
        >>> cat = Box("cat", (10, 20, 110, 70))
        >>> cat.width, cat.height
        (100, 50)
        >>> Box("dog", (0.25, 0.25, 0.75, 0.75), relative=True).width
        0.5
    """

    label: str
    # Whole numbers are named so that msgspec does not make floats of them, which changes digests.
    box: tuple[int | float, ...]
    relative: bool = False
    area: int | float | None = None
    crowd: bool = False
    difficult: bool = False
    # The module `sample.masks` writes and reads this text.
    mask: str = ""
    keypoints: tuple[int | float, ...] = ()

    @property
    def width(self) -> float:
        """Returns the box's width, in the same units as `box`."""
        return abs(self.box[2] - self.box[0])

    @property
    def height(self) -> float:
        """Returns the box's height, in the same units as `box`."""
        return abs(self.box[3] - self.box[1])


class DeclaredSize(NamedTuple):
    """The image size that an annotation states, which may differ from the true size."""

    width: int
    height: int
    # Whether boxes are rescaled if the image turns out to have another size.
    binding: bool = True


class Blob(NamedTuple):
    """A file's address, size in bytes and version, as they were when the file was listed."""

    uri: str
    size: int
    version: str


@dataclass(slots=True)
class Sample:
    """One image's address, or its bytes, and its annotations.

    `ReadSamples` emits samples, and `WriteDataset` takes them. In between, your own Beam transforms
    can filter them, change them with `dataclasses.replace`, or create new ones. The function of the
    option `reader` yields samples too. All fields after `labels` are keyword-only.

    Attributes:
        id: A name that is unique in the data set, such as "cats/001.jpg".
        uri: The image's absolute path or bucket address. For an image inside an archive or another
            container, only Shardwright can open it. A `reader` may give a path that is relative
            to the input.
        split: "train", "validation", "test", or a fold such as "fold0". With None, the option
            `splits` decides.
        labels: The names of the image's classes. A single label still needs a tuple.
        data: The bytes of an image file, such as a PNG, for an image that has no file of its own.
            `uri` may then be left out. `ReadSamples` never sets this field.
        size: The file's size in bytes, from the listing.
        version: The file's version, from the listing. If it is empty, the file is looked up before
            it is encoded. Replacing `uri` with `dataclasses.replace` resets `size` and `version`.
        group: Samples with the same value stay in one split or fold, such as a patient's.
        source_id: The input's own number for the image, such as COCO's image id.
        problem: A reason and a detail if the image must be rejected, and otherwise None.
        objects: A `Box` for each annotated object.
        declared: The image size that the annotation states, if it states one.
        captions: The image's captions.
        class_mask: The file of the image's per-pixel class mask, if it has one. Give its path,
            or the bytes of a PNG.
        columns: A (name, text) pair for each column to store. You may give a dict.

    Example:
        >>> import dataclasses
        >>> from beam_pipeline import Box, Sample
        >>> sample = Sample("cats/1.jpg", "/data/cats/1.jpg", labels=("cats",))
        >>> face = Box("face", (8, 8, 40, 40))
        >>> edited = dataclasses.replace(sample, split="test", objects=(face,))
        >>> edited.split, edited.labels, edited.objects[0].width
        ('test', ('cats',), 32)
    """

    id: str
    uri: str = ""
    split: str | None = None
    labels: tuple[str, ...] = ()
    _: dataclasses.KW_ONLY
    data: bytes | None = dataclasses.field(default=None, repr=False)
    size: int = 0
    version: str = ""
    group: str | None = None
    source_id: int | None = None
    problem: tuple[str, str] | None = None
    objects: tuple[Box, ...] = ()
    declared: DeclaredSize | None = None
    captions: tuple[str, ...] = ()
    class_mask: Blob | None = None
    columns: tuple[tuple[str, str], ...] = ()
    # The `uri` that `size` and `version` describe. `dataclasses.replace` copies this field, which
    # lets the new sample notice that its `uri` was replaced.
    _listed: str = dataclasses.field(default="", repr=False, compare=False)

    def __post_init__(self) -> None:
        if self._listed and self._listed != self.uri:
            self.size = 0
            self.version = ""
        self._listed = self.uri


# Builds a Box from all of its fields in order. Unlike `Box._make`, it runs no Python code, which
# matters for a million boxes.
as_box = functools.partial(tuple.__new__, Box)
