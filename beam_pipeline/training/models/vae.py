"""Trains a variational autoencoder (VAE), and predicts with it."""

import io
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops
from PIL import Image, ImageDraw

from beam_pipeline.config.training import PredictOptions, VaeOptions
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.sample.resampling import to_image
from beam_pipeline.training import model_folder
from beam_pipeline.training.data.reader import Reader
from beam_pipeline.training.devices.base import Batch, infer_batches
from beam_pipeline.training.loop.epochs import Validate
from beam_pipeline.training.loop.fit import fit
from beam_pipeline.training.loop.run import TrainingRun, start
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.inference import InferenceRun, start_inference

_LEARNING_RATE = 2e-3
# The encoder halves an image until its longer side is at most this.
_SMALLEST_SIDE = 6
# The number of filters doubles with each halving, from the first width up to the maximum.
_FIRST_WIDTH = 16
_MAX_WIDTH = 128
_MAX_LOG_VARIANCE = 8
# The number of columns in `samples.png`.
_IMAGES_PER_ROW = 12


def train(options: VaeOptions) -> dict[str, Any]:
    """Trains a VAE, writes its model folder with `samples.png`, and returns its metrics."""
    with start(options, "vae") as run:
        details = {"latent_size": options.latent_size}
        card = run.card(channels=run.stats.channels, classes=[], details=details)
        batches = run.training_data(fields=["image"])
        images = keras.Input((card.height, card.width, card.channels), dtype="uint8", name="image")
        encoder = _build_encoder(card, options.latent_size)
        logits_model = _build_logits_model(card, options.latent_size)
        decoder = _build_decoder(logits_model)
        mean, log_variance = encoder(images)
        losses = _losses(images, mean, log_variance, logits_model)
        model = keras.Model(images, losses)
        saved = keras.Model(images, decoder(mean), name="vae")
        scorer = keras.Model(images, losses | {"picture": saved.output})
        metrics = fit(
            run,
            model,
            card,
            batches,
            lambda terms, _: _objective(terms, options.kl_weight),
            _validator(run, scorer),
            learning_rate=_LEARNING_RATE,
            saved=saved,
        )
        _save_samples(run, saved, decoder)
        return metrics


def _layer_widths(card: ModelCard) -> list[int]:
    """Returns a list of the numbers of filters in the encoder's convolutions."""
    halvings = max(1, math.ceil(math.log2(max(card.size) / _SMALLEST_SIDE)))
    return [min(_MAX_WIDTH, _FIRST_WIDTH * 2**level) for level in range(halvings)]


def _build_encoder(card: ModelCard, latent_size: int) -> keras.Model:
    """Returns a model from uint8 images to the mean and the log variance of their codes."""
    images = keras.Input((card.height, card.width, card.channels), dtype="uint8")
    maps = layers.Rescaling(1 / 127.5, -1)(images)
    for width in _layer_widths(card):
        maps = layers.Conv2D(width, 4, strides=2, padding="same", activation="silu")(maps)
    flat = layers.Flatten()(maps)
    mean = layers.Dense(latent_size, dtype="float32")(flat)
    # A wide posterior at the start would drown the code in noise.
    log_variance = layers.Dense(
        latent_size,
        dtype="float32",
        kernel_initializer="zeros",
        bias_initializer=keras.initializers.Constant(-4),
    )(flat)
    log_variance = ops.minimum(log_variance, _MAX_LOG_VARIANCE)
    return keras.Model(images, [mean, log_variance], name="encoder")


def _build_logits_model(card: ModelCard, latent_size: int) -> keras.Model:
    """Returns a model from codes to a logit for each pixel and channel."""
    *widths, deepest = _layer_widths(card)
    growth = 2 ** (len(widths) + 1)
    rows = math.ceil(card.height / growth)
    columns = math.ceil(card.width / growth)
    codes = keras.Input((latent_size,))
    maps = layers.Dense(rows * columns * deepest, activation="silu")(codes)
    maps = layers.Reshape((rows, columns, deepest))(maps)
    for width in reversed(widths):
        maps = layers.Conv2DTranspose(width, 4, strides=2, padding="same", activation="silu")(maps)
    last_layer = layers.Conv2DTranspose(
        card.channels, 4, strides=2, padding="same", dtype="float32"
    )
    maps = last_layer(maps)
    excess = ((0, rows * growth - card.height), (0, columns * growth - card.width))
    return keras.Model(codes, layers.Cropping2D(excess, dtype="float32")(maps), name="logits")


def _build_decoder(logits_model: keras.Model) -> keras.Model:
    """Returns a model from codes to pixels of 0 to 255, which shares the logits model's weights."""
    codes = keras.Input(logits_model.input.shape[1:])
    return keras.Model(codes, ops.sigmoid(logits_model(codes)) * 255, name="decoder")


def _losses(images: Any, mean: Any, log_variance: Any, logits_model: keras.Model) -> dict[str, Any]:
    """Returns each image's reconstruction loss and KL divergence, in nats for the whole image.

    Outside training there is no noise, so the code is the mean.
    """
    noise = layers.GaussianNoise(1.0, dtype="float32")(mean * 0)
    logits = logits_model(mean + ops.exp(log_variance / 2) * noise)
    pixels = ops.cast(images, "float32") / 255
    divergence = (ops.square(mean) + ops.exp(log_variance) - log_variance - 1) / 2
    return {
        "reconstruction": ops.sum(ops.softplus(logits) - pixels * logits, axis=(1, 2, 3)),
        "kl": ops.sum(divergence, axis=1),
    }


def _objective(terms: dict[str, Any], kl_weight: float) -> dict[str, Any]:
    """Returns the weighted sum of the terms as "loss", and each term as "<name>_loss"."""
    loss = terms["reconstruction"] + kl_weight * terms["kl"]
    return {"loss": loss} | {f"{name}_loss": value for name, value in terms.items()}


def _squared_errors(batch: Batch, reconstructions: np.ndarray) -> np.ndarray:
    """Returns each image's mean squared error, with pixels scaled to the range 0 to 1."""
    differences = (reconstructions - batch["image"]) / 255
    return np.square(differences).mean(axis=(1, 2, 3), dtype=np.float64)


def _validator(run: TrainingRun[VaeOptions], scorer: keras.Model) -> Validate:
    """Returns a function that scores the autoencoder on the validation split."""
    batches = run.validation_data(fields=["image"])
    compiled = run.devices.compiled(scorer)
    baseline = _mean_image_error(run, batches)

    def validate() -> dict[str, Any]:
        """Returns the image count, the mean losses, and the MSE of the model and of a baseline."""
        sums = np.zeros(3)
        for batch, outputs in infer_batches(compiled, batches):
            errors = _squared_errors(batch, outputs["picture"])
            terms = [outputs["reconstruction"], outputs["kl"], errors]
            sums += np.sum(terms, axis=1, dtype=np.float64)
        total = np.sum(run.devices.gather([sums.tolist()]), axis=0)
        reconstruction, kl, error = (total / batches.count).tolist()
        return {
            "count": batches.count,
            "loss": reconstruction + run.options.kl_weight * kl,
            "reconstruction_loss": reconstruction,
            "kl_loss": kl,
            "mse": error,
            "mean_image_mse": baseline,
        }

    return validate


def _mean_image_error(run: TrainingRun[VaeOptions], batches: Reader) -> float:
    """Returns the error of always predicting the mean image, as a baseline.

    No model that ignores its input can do better on these images.
    """
    sums = np.zeros((run.size.height, run.size.width, run.stats.channels))
    squares = 0.0
    for batch in batches:
        pixels = batch["image"][batch["valid"]] / 255
        sums += pixels.sum(axis=0)
        squares += np.square(pixels).sum() / sums.size
    mean = np.sum(run.devices.gather([sums.tolist()]), axis=0) / batches.count
    mean_square = sum(run.devices.gather([squares])) / batches.count
    return float(mean_square - np.square(mean).mean())


def _save_samples(
    run: TrainingRun[VaeOptions], autoencoder: keras.Model, decoder: keras.Model
) -> None:
    """Writes `samples.png`: some images, their reconstructions, and images from random codes."""
    devices = run.devices
    batch_per_device = math.ceil(_IMAGES_PER_ROW * devices.hosts / devices.replicas)
    arguments = devices.reader_arguments(batch_per_device)
    # Worker processes would take longer to start than this one batch takes.
    batches = run.validation_data(fields=["image"], workers=0, **arguments)
    batch, reconstructions = next(infer_batches(devices.compiled(autoencoder), batches))
    shape = (arguments["batch_size"], run.options.latent_size)
    codes = np.random.default_rng(run.options.seed).standard_normal(shape, np.float32)
    samples = devices.compiled(decoder)(codes)
    if devices.is_chief:
        rows = {"images": batch["image"], "reconstructions": reconstructions, "samples": samples}
        model_folder.write(run.options.model_dir, model_folder.SAMPLES, _contact_sheet(rows))


def _contact_sheet(rows: dict[str, np.ndarray]) -> bytes:
    """Returns a PNG with a titled row for each entry, on grey so that transparency shows."""
    gap = 4
    title_height = 18
    height, width = rows["samples"].shape[1:3]
    zoom = max(1, 64 // max(height, width))
    cell_size = (width * zoom, height * zoom)
    column_width = width * zoom + gap
    row_height = height * zoom + gap + title_height
    sheet = Image.new("RGB", (_IMAGES_PER_ROW * column_width + gap, len(rows) * row_height), "#ddd")
    for row, (title, images) in enumerate(rows.items()):
        top = row * row_height
        ImageDraw.Draw(sheet).text((gap, top + gap), title, fill="black")
        for column, pixels in enumerate(np.rint(images[:_IMAGES_PER_ROW]).astype(np.uint8)):
            image = to_image(pixels).convert("RGBA").resize(cell_size, Image.Resampling.NEAREST)
            sheet.paste(image, (gap + column * column_width, top + title_height), mask=image)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()


def predict(options: PredictOptions, card: ModelCard, progress: ProgressCounter) -> None:
    """Writes a CSV file with each image's id, reconstruction error and latent code."""

    def rows(run: InferenceRun) -> Iterator[list[str]]:
        """Yields each image's id, its reconstruction error and the numbers of its latent code."""
        for task in run.tasks:
            saved = task.load_model()
            images = keras.Input(saved.input.shape[1:], dtype="uint8")
            code = saved.get_layer("encoder")(images)[0]
            model = keras.Model(images, [code, saved.get_layer("decoder")(code)])
            for batch, (codes, reconstructions) in run.outputs_of(model, task.images):
                numbers = np.column_stack([_squared_errors(batch, reconstructions), codes])
                for name, row in zip(batch["id"], numbers, strict=True):
                    yield [name, *(f"{number:.6g}" for number in row)]

    # The codes of different folds' models have nothing in common, so they cannot share a file.
    model_folder.check_folds_can_be_averaged(options.model_dir, card)
    columns = ["id", "mse", *(f"z{index}" for index in range(card.details["latent_size"]))]
    with start_inference(options, card, progress) as run:
        run.write_rows(columns, rows(run))
