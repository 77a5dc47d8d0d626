"""Defines what is extracted of one image, whether it comes from a record or from the input."""

from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from beam_pipeline.dataset import keys
from beam_pipeline.dataset.record import Record
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.annotations.masks import draw, fit_to_image
from beam_pipeline.encoding.image.encode import open_stored
from beam_pipeline.sample import Box, masks, tables
from beam_pipeline.sample.frames import Frame
from beam_pipeline.sample.geometry import Size, fit_geometry
from beam_pipeline.sources.layout.columns.objects import stored_objects


class ExtractedImage(NamedTuple):
    """An image's file, its annotations, and its values in the manifest."""

    id: str
    # The split or the fold.
    split: str
    source_id: int | None
    group: str | None
    # The value of each kept column, as text. It is empty where the image has none.
    cells: list[str]
    # The bytes of the file.
    data: bytes
    # The size of the upright image, to which the objects refer.
    size: Size
    labels: list[str]
    captions: list[str]
    objects: tuple[Box, ...]
    # A PNG of class ids, or nothing.
    class_mask: bytes


def from_record(
    record: Record, row: dict[str, Any], column_names: list[str], stats: Stats, has_shapes: bool
) -> ExtractedImage:
    """Returns the stored image of a record. `row` is its manifest row, with the kept columns.

    Without `has_shapes`, the objects are left out, which saves decoding their masks.
    """
    cells = ["" if row[name] is None else str(row[name]) for name in column_names]
    return ExtractedImage(
        id=record.id,
        split=row["split"],
        source_id=int(row["source_id"]) if row["source_id"] else None,
        group=row.get("group"),
        cells=cells,
        data=record.image,
        size=Size(*open_stored(record.image).size),
        labels=[tables.as_text(label) for label in record.labels(stats)],
        captions=record.texts(keys.CAPTION),
        objects=stored_objects(record.features, ("masks", "keypoints")) if has_shapes else (),
        class_mask=b"".join(record.values(keys.CLASS_MASK)),
    )


def segmentation_of(instance: Box) -> list[list[float]] | dict[str, Any]:
    """Returns an object's mask as COCO's compressed run lengths, or as polygons in its units."""
    shape = masks.parse_mask(instance.mask)
    if isinstance(shape, list):
        return [list(map(float, polygon)) for polygon in shape]
    return run_lengths(shape["counts"], Size(*shape["size"]))


def run_lengths(counts: str | list[int], size: Size) -> dict[str, Any]:
    """Returns COCO's compressed run lengths for runs in either form."""
    segmentation = {"size": [size.height, size.width], "counts": counts}
    if not isinstance(counts, str):
        compressed = coco_mask.frPyObjects(segmentation, size.height, size.width)
        segmentation["counts"] = compressed["counts"].decode()
    return segmentation


def draw_whole(mask: str, size: Size) -> np.ndarray:
    """Draws an object's mask at the image's full size, with 1 on the object and 0 elsewhere.

    If the mask consists of polygons, their points must be in pixels.
    """
    return fit_to_image(draw(mask, Frame(size), relative=False), 1, fit_geometry(size, None, ""))


def all_keypoints(instance: Box, stats: Stats) -> list[tuple[float, float, int]]:
    """Returns an object's x, y and visibility for each of the data set's keypoints."""
    points = [(0.0, 0.0, 0)] * len(stats.keypoint_names)
    for index in range(len(instance.keypoints) // 3):
        x, y, visibility = instance.keypoints[3 * index : 3 * index + 3]
        if visibility:
            points[index] = (x, y, int(visibility))
    return points
