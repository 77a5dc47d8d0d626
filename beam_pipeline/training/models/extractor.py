"""Turns a backbone into the model that `features` and `attach --backbone` run."""

import hashlib
import math
from typing import Any

import keras
import numpy as np

from beam_pipeline.config.features import ExtractorOptions
from beam_pipeline.errors import DataError, UsageError
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training.devices.connection import connect
from beam_pipeline.training.models.backbones import Backbone, load_backbone, pooled


class Extractor:
    """A backbone on all of this host's devices, as a `LoadedModel` with one output.

    Attributes:
        shape: The shape of one image's features.
    """

    def __init__(self, options: ExtractorOptions, name: str, size: Size) -> None:
        """Loads the backbone for images of this size. `name` is the name of the output."""
        self._options = options
        self._name = name
        with connect(options) as devices:
            keras.utils.set_random_seed(0)
            backbone = load_backbone(options, size)
            model = _build_model(backbone, size, options.pooling)
            self.settings = _settings(options, backbone, size)
            self._infer = devices.compiled(model)
        self.batch_size = options.batch_size * devices.replicas
        self.shape = list(model.output_shape[1:])

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns the features of a batch's images, in the dtype in which they are stored."""
        images = batch["image"]
        count = len(images)
        if count < self.batch_size:
            # Any other number of rows would be compiled anew, and may not suit the devices.
            images = np.pad(images, [(0, self.batch_size - count), (0, 0), (0, 0), (0, 0)])
        features = self._infer(images)[:count]
        self._check_dtype_holds(features)
        return {self._name: features.astype(self._options.dtype)}

    def _check_dtype_holds(self, features: np.ndarray) -> None:
        """Raises `DataError` if a feature is NaN, or is too large for the stored dtype."""
        largest = float(np.abs(features).max())
        limit = float(np.finfo(self._options.dtype).max)
        if math.isnan(largest) or largest > limit:
            fix = "Pass --dtype float32." if math.isfinite(largest) else "Check its weights."
            raise DataError(
                f"{self._options.backbone} gives a feature of {largest:g}, which "
                f"{self._options.dtype} cannot hold.\n{fix}"
            )


def _build_model(backbone: Backbone, size: Size, pooling: str) -> keras.Model:
    """Returns a model from uint8 images to the backbone's features, pooled if `pooling` is "avg".

    Raises `UsageError` if the backbone does not give one array of a fixed shape.
    """
    images = keras.Input((size.height, size.width, 3), dtype="uint8")
    features = backbone(images)
    if not isinstance(features, keras.KerasTensor) or None in features.shape[1:]:
        raise UsageError(
            f"--backbone {backbone.name} does not give one array of a fixed shape.\n"
            "Name another, or pass a .keras model that ends in the layer you want."
        )
    if pooling == "avg":
        features = pooled(features)
    return keras.Model(images, features)


def _settings(options: ExtractorOptions, backbone: Backbone, size: Size) -> dict[str, Any]:
    """Returns everything that the features' values depend on, apart from the images."""
    weights = hashlib.sha256()
    for variable in backbone.model.weights:
        weights.update(variable.numpy().tobytes())
    settings = options.model_dump(include={"backbone", "pooling", "dtype"})
    if backbone.is_rescaled:
        settings["rescaled"] = True
    return settings | {
        "weights_sha256": weights.hexdigest(),
        "pixels": backbone.pixels._asdict(),
        "image_size": str(size),
        "precision": keras.config.dtype_policy().compute_dtype,
    }
