"""Loads a pretrained network: a Keras application, a keras-hub preset or a file."""

import contextlib
import difflib
import io
import logging
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np

from beam_pipeline.config.training import BackboneOptions
from beam_pipeline.errors import DataError, ShardwrightError, UsageError
from beam_pipeline.sample.geometry import Size
from beam_pipeline.training import backend
from beam_pipeline.training.model_folder import FORMAT_VERSION, load_keras_file
from beam_pipeline.training.weights import RANDOM, is_path, local_path

_log = logging.getLogger(__name__)


class PixelScaling(NamedTuple):
    """The input that a network expects: `pixel * scale + offset`, for pixels from 0 to 255."""

    scale: Any
    offset: Any
    blue_first: bool = False


_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225])
# The limit for batch normalization in a network that starts from random weights. MobileNet's 0.999
# would leave the statistics at their initial values for thousands of steps.
_MAX_MOMENTUM = 0.9
# The choices of --pixel_range.
_RANGES = {
    "0..255": PixelScaling(1.0, 0.0),
    "0..1": PixelScaling(1 / 255, 0.0),
    "-1..1": PixelScaling(1 / 127.5, -1.0),
    "imagenet": PixelScaling(
        (1 / 255 / _IMAGENET_DEVIATION).tolist(), (-_IMAGENET_MEAN / _IMAGENET_DEVIATION).tolist()
    ),
    "caffe": PixelScaling(1.0, [-103.939, -116.779, -123.68], blue_first=True),
}
# The first pattern that matches a Keras application's name gives its range. The last matches all.
_APPLICATION_RANGES = {
    "EfficientNet|ConvNeXt|MobileNetV3": "0..255",
    "DenseNet": "imagenet",
    r"VGG|ResNet\d+$": "caffe",
    "": "-1..1",
}


@dataclass(frozen=True)
class Backbone:
    """A network that extracts features, with the preprocessing that it needs.

    Calling the backbone on uint8 images preprocesses them and runs the network.
    """

    name: str
    # It takes RGB images that are already scaled as `pixels` says.
    model: keras.Model
    pixels: PixelScaling
    pretrained: bool
    # Whether `_add_rescaling` added the layer that Keras gives EfficientNet only when it downloads
    # the weights itself.
    is_rescaled: bool = False

    def preprocess(self, images: Any) -> Any:
        """Returns uint8 RGB images in the values and the channel order that the network expects.

        It uses only Keras's own layers, so that a saved model loads without this package.
        """
        if self.pixels.blue_first:
            images = keras.ops.flip(images, axis=-1)
        return keras.layers.Rescaling(self.pixels.scale, self.pixels.offset)(images)

    def __call__(self, images: Any) -> Any:
        """Returns the network's output for a batch of uint8 RGB images."""
        return self.model(self.preprocess(images))


def pooled(features: Any) -> Any:
    """Returns the mean over a feature map's positions or a transformer's tokens.

    Features of any other rank are returned as they are.
    """
    rank = len(features.shape)
    if rank == 3:
        return keras.layers.GlobalAveragePooling1D()(features)
    if rank == 4:
        return keras.layers.GlobalAveragePooling2D()(features)
    return features


def batch_normalizations(model: keras.Layer) -> list[keras.Layer]:
    """Returns a model's batch normalization layers, including those nested in other layers.

    `model.layers` leaves the nested ones out.
    """
    kind = keras.layers.BatchNormalization
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


def load_backbone(
    options: BackboneOptions, size: Size, run_version: int = FORMAT_VERSION
) -> Backbone:
    """Returns the backbone that `--backbone` and `--weights` name, for images of the given size.

    `run_version` is the format version with which the training run began. A run that began in
    version 1 gets the same network as then, without EfficientNet's added rescaling.
    """
    name = options.backbone
    assert name
    with (
        tempfile.TemporaryDirectory() as scratch,
        _explaining_load_errors(options, size),
        _compiling_quickly(options),
    ):
        weights = options.weights
        if weights and weights != RANDOM:
            weights = local_path(weights, os.path.join(scratch, "weights"))
        application = _application_named(name)
        if application:
            model, pixels = _load_application(application, weights, size)
        elif is_path(name):
            model, pixels = _load_from_path(local_path(name, scratch), weights, size, name)
        else:
            model, pixels = _load_preset(name, weights, size)
    if options.pixel_range:
        pixels = _RANGES[options.pixel_range]
    if not pixels:
        raise UsageError(
            f"{name} does not say what pixel values it expects.\n"
            f"Pass --pixel_range with one of {', '.join(_RANGES)}."
        )
    if weights == RANDOM:
        for layer in batch_normalizations(model):
            layer.momentum = min(layer.momentum, _MAX_MOMENTUM)
        return Backbone(name, model, pixels, pretrained=False)

    # Keras has already added the rescaling if it downloaded the weights, or saved the whole model.
    is_set_up_by_keras = not weights and (application or name.endswith(".keras"))
    if not is_set_up_by_keras and run_version > 1 and re.fullmatch(r"efficientnetb\d", model.name):
        return Backbone(name, _add_rescaling(model), pixels, pretrained=True, is_rescaled=True)
    return Backbone(name, model, pixels, pretrained=True)


def _add_rescaling(model: keras.Model) -> keras.Model:
    """Returns an EfficientNet with a `Rescaling` layer after its `Normalization`.

    EfficientNet's weight files hold standard deviations where that layer takes variances, and the
    added layer corrects for this.
    """

    def call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        output = layer(*arguments, **keywords)
        if isinstance(layer, keras.layers.Normalization):
            return keras.layers.Rescaling((_IMAGENET_DEVIATION**-0.5).tolist())(output)
        return output

    return keras.models.clone_model(model, clone_function=lambda layer: layer, call_function=call)


@contextlib.contextmanager
def _compiling_quickly(options: BackboneOptions) -> Iterator[None]:
    """Turns off JAX's compiler optimizations within the `with` block, to load a backbone sooner.

    Building a network compiles a random initializer for each shape of weights, and runs it about
    once. Optimizing those programs would take most of the time that loading a backbone takes.
    """
    # Random weights stay in the network, and must keep their exact values for a given seed.
    if keras.backend.backend() != "jax" or options.weights == RANDOM:
        yield
        return
    import jax

    setting = "jax_disable_most_optimizations"
    before = jax.config.read(setting)
    jax.config.update(setting, True)
    try:
        yield
    finally:
        jax.config.update(setting, before)


@contextlib.contextmanager
def _explaining_load_errors(options: BackboneOptions, size: Size) -> Iterator[None]:
    """Turns any other library's error within the block into a `DataError` about the backbone."""
    try:
        yield
    except ShardwrightError:
        raise
    except Exception as error:  # Keras raises a bare Exception when a download fails.
        cause = " ".join(str(error).split())[:300]
        if re.search("(?i)requires (the )?`?tensorflow", str(error)):
            backend.require(f"The backbone {options.backbone}", ["tensorflow"])
            raise UsageError(
                f"The backbone {options.backbone} needs TensorFlow: {cause}\n"
                "Pass --backend tensorflow."
            ) from None
        weights = f" with --weights {options.weights}" if options.weights else ""
        raise DataError(
            f"Cannot load the backbone {options.backbone}{weights} for {size} images: {cause}\n"
            "Check the name, the size and the file. Without internet access, download the weights "
            "elsewhere and pass their path."
        ) from None


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_]", "", name).lower()


def _applications() -> dict[str, str]:
    """Returns the names of the Keras applications, keyed by their normalized form."""
    return {_normalize_name(name): name for name in dir(keras.applications) if name[0].isupper()}


def _application_named(name: str) -> str | None:
    return _applications().get(_normalize_name(name))


def _application_pixels(name: str) -> PixelScaling:
    matches = (key for pattern, key in _APPLICATION_RANGES.items() if re.match(pattern, name))
    return _RANGES[next(matches)]


def _load_application(
    name: str, weights: str | None, size: Size
) -> tuple[keras.Model, PixelScaling | None]:
    """Returns a Keras application without its top, and its pixel scaling if that is known.

    Without `weights`, ImageNet's weights are downloaded.
    """
    if not weights:
        _log.info("Fetching the weights of %s; they are downloaded once.", name)
    # Keras prints a bar, and warns that MobileNet's weights were trained at 224 px.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        model = getattr(keras.applications, name)(
            include_top=False,
            weights=None if weights else "imagenet",
            input_shape=(size.height, size.width, 3),
        )
    if weights and weights != RANDOM:
        model.load_weights(weights)
    return model, _application_pixels(name)


def _load_preset(
    name: str, weights: str | None, size: Size
) -> tuple[keras.Model, PixelScaling | None]:
    """Returns a keras-hub preset's backbone, and its pixel scaling or None if it declares none."""
    keras_hub = backend.import_keras_hub("A keras-hub preset")
    if "://" not in name and not os.path.isdir(name):
        _check_built_in(name, list(keras_hub.models.Backbone.presets))
    if not os.path.isdir(name):
        _log.info("Fetching %s; it is downloaded once.", name)
    shape = (size.height, size.width, 3)
    load = keras_hub.models.Backbone.from_preset
    # keras-hub prints a line for each of MobileNet's layers.
    with contextlib.redirect_stdout(io.StringIO()):
        model = load(name, load_weights=not weights, image_shape=shape)
        if isinstance(model, keras_hub.models.EfficientNetBackbone):
            # This backbone has another name for the argument.
            model = load(name, load_weights=not weights, input_shape=shape)
    if weights and weights != RANDOM:
        model.load_weights(weights)
    try:
        converter = keras_hub.layers.ImageConverter.from_preset(name)
    except (ValueError, FileNotFoundError):
        converter = None
    if converter is None:
        return model, None
    scale = 1.0 if converter.scale is None else converter.scale
    offset = 0.0 if converter.offset is None else converter.offset
    return model, PixelScaling(np.asarray(scale).tolist(), np.asarray(offset).tolist())


def _check_built_in(name: str, presets: list[str]) -> None:
    """Raises `UsageError`, with a suggestion, if `name` is not one of keras-hub's `presets`."""
    if name not in presets:
        close = difflib.get_close_matches(name, [*_applications().values(), *presets], n=1)
        fix = f"Did you mean {close[0]}?" if close else "Try EfficientNetB0."
        raise UsageError(
            f"--backbone {name} is not a Keras application, a keras-hub preset or a file.\n{fix}"
        )


def _load_from_path(
    path: str, weights: str | None, size: Size, given_path: str
) -> tuple[keras.Model, PixelScaling | None]:
    """Returns the model at a path, and its pixel scaling or None if that is unknown.

    The path is a preset's folder, a `.keras` model, or a weights file that is named for its
    network.

    `path` is local. `given_path` is the path as the user gave it, for messages.
    """
    if os.path.isdir(path):
        return _load_preset(path, weights, size)
    if weights:
        raise UsageError(f"--backbone {given_path} already holds weights.\nLeave out --weights.")
    if path.endswith(".keras"):
        model = load_keras_file(path)
        application = _application_named_in(model.name)
        pixels = _application_pixels(application) if application else None
        return model, pixels
    application = _application_named_in(os.path.basename(path))
    if application:
        return _load_application(application, path, size)
    raise UsageError(
        f"{given_path} holds weights alone, and its name does not say for which network.\n"
        f"Name that too, as in --backbone EfficientNetB0 --weights {given_path}"
    )


def _application_named_in(text: str) -> str | None:
    """Returns the Keras application with the longest name that occurs in the text, or None."""
    applications = _applications()
    matches = [name for name in applications if name in _normalize_name(text)]
    if not matches:
        return None
    return applications[max(matches, key=len)]
