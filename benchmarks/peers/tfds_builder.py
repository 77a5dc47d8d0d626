"""A TFDS generator-based builder."""

import io
import sys
from collections.abc import Iterator
from typing import Any

import pillow_kernel
import tensorflow_datasets as tfds

SOURCE, TARGET, FORMAT = sys.argv[1:]


class ImageFiles(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> tfds.core.DatasetInfo:
        features = {"image": tfds.features.Image(), "name": tfds.features.Text()}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[Any]:
        for path in pillow_kernel.photos(SOURCE):
            yield path, {"image": io.BytesIO(pillow_kernel.resized(path, FORMAT)), "name": path}


tfds.core.utils.gcs_utils._is_gcs_disabled = True
settings = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=4)
ImageFiles(data_dir=TARGET).download_and_prepare(download_config=settings)
