"""Finds the original files of a data set's images, and their annotations, for `--from_sources`.

Objects and class masks are read from the input again. Those in the records may be cropped away or
too coarse for the original, and would not give the same records back.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pycocotools import mask as coco_mask

from beam_pipeline import storage
from beam_pipeline.config.convert import Config
from beam_pipeline.config.inherited import with_options_of_base
from beam_pipeline.config.tools import ExtractOptions
from beam_pipeline.config.views import EncodeOptions, FetchOptions
from beam_pipeline.dataset import keys
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding import fetch
from beam_pipeline.encoding.annotations import class_masks
from beam_pipeline.encoding.annotations.masks import as_png, draw, fit_to_image
from beam_pipeline.errors import DataError, NotFoundError, UsageError
from beam_pipeline.sample import Box, Reject, RejectedError, Sample, frames, masks, tables
from beam_pipeline.sample.frames import Frame
from beam_pipeline.sample.geometry import Size, fit_geometry, oriented_size
from beam_pipeline.sample.schema import Schema
from beam_pipeline.storage import members
from beam_pipeline.tools.extract.images import ExtractedImage

# Reads the input of a conversion, and returns its rows with any class edits applied.
ReadInput = Callable[[Config], pa.Table]

# The manifest's columns that `Originals` needs of each image.
COLUMNS = (
    *("id", "source", "source_version", "source_bytes", "source_orientation"),
    *("source_width", "source_height", "sha256", "annotations_digest", "mask_digest"),
)


def check_are_known(options: ExtractOptions, stats: Stats) -> None:
    """Raises an error unless a manifest records where each image's original file is."""
    if not stats.manifest:
        raise DataError(
            f"{options.folder} has no manifest, so its source files are not known.\n"
            f"`shardwright update {options.folder} --output NEW` adds one."
        )
    if "shardwright" in stats.input_format:
        raise UsageError(
            f"{options.folder} was converted from another data set, and only that one knows the "
            "original files.\nExtract that data set, or drop --from_sources."
        )


class Originals:
    """The source files of some images, which must be as they were when they were converted.

    `rows` has the `COLUMNS` of all images that will be asked for. Archives that cannot seek are
    unpacked into `unpack_folder`. The constructor raises a `DataError` if the input has lost any of
    the images, or if their annotations have changed.
    """

    def __init__(
        self,
        options: ExtractOptions,
        stats: Stats,
        rows: pa.Table,
        read_input: ReadInput,
        unpack_folder: str,
    ) -> None:
        self._folder = options.folder
        given = {"output": options.folder, "reader": options.reader, "transform": None}
        config = Config(**with_options_of_base(given, stats, options.folder))
        config = config.for_plan(unpack_folder, is_preview=False)
        self._fetch_options = config.view(FetchOptions)
        self._mask_options = config.view(EncodeOptions)
        self._schema = Schema(
            tuple(stats.classes), stats.multi_label, "", False, tuple(stats.object_ids)
        )
        # The input's rows for the images. Without them, the manifest says where the files are.
        self._input_rows: pa.Table | None = None
        if not _manifest_is_enough(rows, stats):
            _check_reader_is_given(options, stats)
            self._input_rows = self._matching_rows(rows, read_input(config))

    def _matching_rows(self, rows: pa.Table, input_rows: pa.Table) -> pa.Table:
        """Returns the input's rows for the images, after checking that none has changed."""
        found = tables.take(input_rows, tables.find(rows["id"], input_rows["id"]))
        is_gone = ~tables.is_known(found["id"])
        # A class mask's version is a part of this digest, so its bytes are compared later.
        is_edited = ~tables.are_equal(rows["annotations_digest"], found["annotations_digest"])
        is_edited &= ~tables.is_known(rows["mask_digest"])
        if is_gone.any():
            raise self._changed(rows["id"].filter(is_gone)[0].as_py(), "is no longer there")
        if is_edited.any():
            raise self._changed(rows["id"].filter(is_edited)[0].as_py(), "has other annotations")
        return found

    def _changed(self, image_id: str, what: str) -> DataError:
        return DataError(
            f"The input of {self._folder} has changed: {image_id} {what}.\nRestore it, or run "
            f"`shardwright update {self._folder}` first. Without --from_sources, the stored "
            "images are extracted."
        )

    def samples(self, rows: pa.Table, start: int) -> Sequence[Sample]:
        """Returns the samples of a slice of the constructor's rows, which begins at `start`."""
        if self._input_rows is not None:
            return to_samples(self._input_rows.slice(start, len(rows)))
        located = tables.dicts(rows.select(["id", "source", "source_bytes"]))
        return [Sample(row["id"], row["source"], size=row["source_bytes"]) for row in located]

    def replace(self, image: ExtractedImage, sample: Sample, row: dict[str, Any]) -> ExtractedImage:
        """Returns a stored image with the original's file, size, objects and class mask."""
        try:
            files = fetch.fetch(sample, self._fetch_options)
        except NotFoundError:
            raise self._changed(image.id, f"is no longer at {sample.uri}") from None
        if isinstance(files, Reject):
            raise self._changed(image.id, f"cannot be read ({files.detail})")
        if files.sha256 != row["sha256"]:
            raise self._changed(image.id, f"has other content at {sample.uri}")
        if row["mask_digest"] and row["mask_digest"] != fetch.mask_digest(sample, files.class_mask):
            raise self._changed(image.id, "has other annotations")

        size = Size(row["source_width"], row["source_height"])
        orientation = row["source_orientation"] or 1
        try:
            objects, class_mask = self._annotations(sample, files.class_mask, size, orientation)
        except RejectedError as error:
            raise self._changed(image.id, f"has a bad mask ({error.detail})") from None
        return image._replace(data=files.image, size=size, objects=objects, class_mask=class_mask)

    def _annotations(
        self, sample: Sample, mask_data: bytes, size: Size, orientation: int
    ) -> tuple[tuple[Box, ...], bytes]:
        """Returns a sample's objects on the upright image, and its class mask as a PNG of ids."""
        segments = None
        class_mask = b""
        if sample.class_mask:
            if masks.is_panoptic(sample.objects):
                segments = class_masks.decode_segments(
                    sample.class_mask, mask_data, self._mask_options
                )
                ids = class_masks.ids_from_segments(segments, sample.objects, self._schema)
            else:
                ids = class_masks.decode_ids(sample.class_mask, mask_data, self._mask_options)
            turn = class_masks.find_orientation(ids, size, orientation, Counter())
            own_size = oriented_size(Size(ids.shape[1], ids.shape[0]), turn)
            class_mask = as_png(fit_to_image(ids, turn, fit_geometry(own_size, None, "")))
        frame, _ = frames.frame_of(sample, size, orientation)
        objects = (_upright(instance, frame, size, segments) for instance in sample.objects)
        return tuple(objects), class_mask


def _manifest_is_enough(rows: pa.Table, stats: Stats) -> bool:
    """Tells whether the images are plain files, still in place, and have no shapes to read."""
    if stats.object_ids or keys.CLASS_MASK in stats.features:
        return False
    if any(members.is_member(version or "") for version in tables.values(rows["source_version"])):
        return False
    return bool(storage.stat(rows["source"][0].as_py()))


def _check_reader_is_given(options: ExtractOptions, stats: Stats) -> None:
    reader = stats.options.get("reader")
    if reader and not options.reader:
        raise UsageError(
            f"{options.folder} was made with --reader {reader}, and Shardwright never runs code "
            "just because a data set names it.\nIf you trust that code, give --reader again."
        )


def _upright(instance: Box, frame: Frame, size: Size, segments: np.ndarray | None) -> Box:
    """Returns an object in the coordinates of the upright image of this size.

    Nearly all objects are given that way, and keep every digit.
    """
    instance = instance._replace(label=tables.as_text(instance.label))
    if instance.mask:
        instance = instance._replace(mask=_upright_mask(instance, frame, size, segments))
    if frame == Frame(size):
        return instance
    keypoints = list(instance.keypoints)
    for start in range(0, len(keypoints), 3):
        x, y = keypoints[start : start + 2]
        keypoints[start : start + 2] = frame.point(x, y, instance.relative)
    area = instance.area
    if area is not None:
        area *= size.width * size.height / (frame.size.width * frame.size.height)
    return instance._replace(
        box=frame.box(instance), relative=True, area=area, keypoints=tuple(keypoints)
    )


def _upright_mask(instance: Box, frame: Frame, size: Size, segments: np.ndarray | None) -> str:
    """Returns an object's mask as it is if it fits the upright image, and else as run lengths."""
    segment = masks.segment_of(instance.mask)
    if segments is not None and segment is not None:
        pixels: Any = segments == segment
    else:
        shape = masks.parse_mask(instance.mask)
        has_right_size = isinstance(shape, list) or Size(*shape["size"]) == size
        if has_right_size and frame == Frame(size):
            return instance.mask
        pixels = draw(instance.mask, frame, instance.relative)
    upright = fit_to_image(pixels, frame.orientation, fit_geometry(size, None, ""))
    return masks.from_runs(size, coco_mask.encode(np.asfortranarray(upright))["counts"].decode())
