"""Reads a few stored images of a data set by id, and lays pairs of them over each other."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from PIL import Image

from beam_pipeline import storage
from beam_pipeline.curation import alignment
from beam_pipeline.dataset import manifest, manifest_files, published
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.sample import tables

_PAIRS_AT_ONCE = 128


class ImageLocation(NamedTuple):
    """Where an image's record lies."""

    folder: str
    shard: str
    offset: int
    length: int

    def thumbnail(self) -> alignment.AlignableImage:
        """Returns the image as `alignment` needs it. Raises DataError if the record is damaged."""
        path = storage.join(self.folder, self.shard)
        record = published.read_record(path, self.offset, self.length)
        image: Image.Image = Image.open(io.BytesIO(record.image))
        image.draft("RGB", (3 * alignment.SIDE, 3 * alignment.SIDE))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return alignment.AlignableImage.of(image.convert("RGB"))


def locate(folder: str, stats: Stats, ids: Sequence[str]) -> dict[str, ImageLocation]:
    """Returns where each of these written images lies, at the data set's first size."""
    images: dict[str, ImageLocation] = {}
    if not ids:
        return images
    for rows in manifest_files.read_manifest(folder, stats, ["id", "status", "records"]):
        is_wanted = manifest.is_written(rows) & tables.is_in(rows["id"], ids)
        for row in tables.dicts(rows.select(["id", "records"]).filter(is_wanted)):
            place = row["records"][0]
            images[row["id"]] = ImageLocation(
                folder=folder, shard=place["shard"], offset=place["offset"], length=place["length"]
            )
    return images


def overlays(pairs: Sequence[Sequence[ImageLocation]]) -> Iterator[alignment.Overlay]:
    """Yields for each pair of stored images how they differ once they are aligned."""
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        batch = pairs[start : start + _PAIRS_AT_ONCE]
        images = sorted({image for pair in batch for image in pair})
        read = storage.parallel_map(ImageLocation.thumbnail, images)
        thumbnails = dict(zip(images, read, strict=True))
        for first, second in batch:
            yield alignment.overlay(thumbnails[first], thumbnails[second])
