"""`shardwright train vae`, and its predictions."""

import io
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from PIL import Image, ImageDraw

from beam_pipeline.config.training import PredictOptions, VaeOptions
from beam_pipeline.progress import ProgressCounter
from beam_pipeline.sample.resampling import to_image
from beam_pipeline.training import model_folder
from beam_pipeline.training.devices.base import Batch, answers
from beam_pipeline.training.loop.epochs import Validate
from beam_pipeline.training.loop.fit import fit
from beam_pipeline.training.loop.run import TrainingRun, start
from beam_pipeline.training.model_folder import ModelCard
from beam_pipeline.training.models.answering import Answering, answering, ids_of

_LEARNING_RATE = 2e-3
# The encoder halves an image until its longer side is at most this.
_SMALLEST_SIDE = 6
_FIRST_WIDTH, _MOST_WIDTH = 16, 128
_MOST_LOG_VARIANCE = 8
_PICTURES_IN_A_ROW = 12


def train(options: VaeOptions) -> dict[str, Any]:
    with start(options, "vae") as run:
        details = {"latent_size": options.latent_size}
        card = run.card(channels=run.stats.channels, classes=[], details=details)
        batches = run.training_data(fields=["image"])
        images = keras.Input((card.height, card.width, card.channels), dtype="uint8", name="image")
        encoder, logits_of = _encoder(card, options.latent_size), _logits(card, options.latent_size)
        decoder = _decoder(logits_of)
        mean, log_variance = encoder(images)
        losses = _losses(images, mean, log_variance, logits_of)
        model = keras.Model(images, losses)
        saved = keras.Model(images, decoder(mean), name="vae")
        scorer = keras.Model(images, losses | {"picture": saved.output})
        metrics = fit(
            run,
            model,
            card,
            batches.map(lambda batch: (batch["image"],)),
            lambda terms: _objective(terms, options.kl_weight),
            _validator(run, scorer),
            learning_rate=_LEARNING_RATE,
            saved=saved,
        )
        _save_samples(run, saved, decoder)
        return metrics


def _widths(card: ModelCard) -> list[int]:
    halvings = max(1, math.ceil(math.log2(max(card.size) / _SMALLEST_SIDE)))
    return [min(_MOST_WIDTH, _FIRST_WIDTH << level) for level in range(halvings)]


def _encoder(card: ModelCard, latent_size: int) -> keras.Model:
    images = keras.Input((card.height, card.width, card.channels), dtype="uint8")
    maps = layers.Rescaling(1 / 127.5, -1)(images)
    for width in _widths(card):
        maps = layers.Conv2D(width, 4, strides=2, padding="same", activation="silu")(maps)
    flat = layers.Flatten()(maps)
    mean = layers.Dense(latent_size, dtype="float32")(flat)
    # A wide posterior at the start would drown the code in noise.
    narrow = {"kernel_initializer": "zeros", "bias_initializer": keras.initializers.Constant(-4)}
    log_variance = layers.Dense(latent_size, dtype="float32", **narrow)(flat)
    log_variance = ops.minimum(log_variance, _MOST_LOG_VARIANCE)
    return keras.Model(images, [mean, log_variance], name="encoder")


def _logits(card: ModelCard, latent_size: int) -> keras.Model:
    *widths, deepest = _widths(card)
    growth = 2 ** (len(widths) + 1)
    rows, columns = math.ceil(card.height / growth), math.ceil(card.width / growth)
    codes = keras.Input((latent_size,))
    maps = layers.Dense(rows * columns * deepest, activation="silu")(codes)
    maps = layers.Reshape((rows, columns, deepest))(maps)
    for width in reversed(widths):
        maps = layers.Conv2DTranspose(width, 4, strides=2, padding="same", activation="silu")(maps)
    maps = layers.Conv2DTranspose(card.channels, 4, strides=2, padding="same", dtype="float32")(
        maps
    )
    spare = ((0, rows * growth - card.height), (0, columns * growth - card.width))
    return keras.Model(codes, layers.Cropping2D(spare, dtype="float32")(maps), name="logits")


def _decoder(logits_of: keras.Model) -> keras.Model:
    """From codes to pixels of 0..255."""
    codes = keras.Input(logits_of.input.shape[1:])
    return keras.Model(codes, ops.sigmoid(logits_of(codes)) * 255, name="decoder")


def _losses(images: Any, mean: Any, log_variance: Any, logits_of: keras.Model) -> dict[str, Any]:
    """Each in nats for a whole image. Outside training there is no noise: the code is the mean."""
    noise = layers.GaussianNoise(1.0, dtype="float32")(mean * 0)
    logits = logits_of(mean + ops.exp(log_variance / 2) * noise)
    pixels = ops.cast(images, "float32") / 255
    divergence = (ops.square(mean) + ops.exp(log_variance) - log_variance - 1) / 2
    return {
        "reconstruction": ops.sum(ops.softplus(logits) - pixels * logits, axis=(1, 2, 3)),
        "kl": ops.sum(divergence, axis=1),
    }


def _objective(terms: dict[str, Any], kl_weight: float) -> dict[str, Any]:
    loss = terms["reconstruction"] + kl_weight * terms["kl"]
    return {"loss": loss} | {f"{name}_loss": value for name, value in terms.items()}


def _squared_errors(batch: Batch, pictures: np.ndarray) -> np.ndarray:
    """Each image's mean, for pixels of 0..1."""
    return np.square((pictures - batch["image"]) / 255).mean(axis=(1, 2, 3), dtype=np.float64)


def _validator(run: TrainingRun[VaeOptions], scorer: keras.Model) -> Validate:
    batches = run.validation_data(fields=["image"])
    compiled = run.devices.compiled(scorer)
    baseline = _mean_image_error(run, batches)

    def validate() -> dict[str, Any]:
        sums = np.zeros(3)
        for batch, outputs in answers(compiled, batches):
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


def _mean_image_error(run: TrainingRun[VaeOptions], batches: tf.data.Dataset) -> float:
    """The error of the best answer that ignores its input: these images' own mean."""
    sums, squares = np.zeros(batches.element_spec["image"].shape[1:]), 0.0
    for batch in batches.as_numpy_iterator():
        pixels = batch["image"][batch["valid"]] / 255
        sums += pixels.sum(axis=0)
        squares += np.square(pixels).sum() / sums.size
    mean = np.sum(run.devices.gather([sums.tolist()]), axis=0) / batches.count
    return float(sum(run.devices.gather([squares])) / batches.count - np.square(mean).mean())


def _save_samples(
    run: TrainingRun[VaeOptions], autoencoder: keras.Model, decoder: keras.Model
) -> None:
    rows = run.devices.reading(
        math.ceil(_PICTURES_IN_A_ROW * run.devices.hosts / run.devices.replicas)
    )
    images = run.validation_data(fields=["image"], **rows).take(1)
    batch, pictures = next(answers(run.devices.compiled(autoencoder), images))
    shape = (rows["batch_size"], run.options.latent_size)
    codes = np.random.default_rng(run.options.seed).standard_normal(shape, np.float32)
    samples = run.devices.compiled(decoder)(codes)
    if run.devices.is_chief:
        sheet = {"images": batch["image"], "reconstructions": pictures, "samples": samples}
        model_folder.write(run.options.model_dir, model_folder.SAMPLES, _contact_sheet(sheet))


def _contact_sheet(rows: dict[str, np.ndarray]) -> bytes:
    """A PNG with a titled row for each entry, on a grey that shows what is transparent."""
    height, width = rows["samples"].shape[1:3]
    zoom, gap, title = max(1, 64 // max(height, width)), 4, 18
    cell = (width * zoom, height * zoom)
    pitch = (cell[0] + gap, cell[1] + gap + title)
    sheet = Image.new("RGB", (_PICTURES_IN_A_ROW * pitch[0] + gap, len(rows) * pitch[1]), "#ddd")
    for row, (name, pictures) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((gap, row * pitch[1] + gap), name, fill="black")
        for column, pixels in enumerate(np.rint(pictures[:_PICTURES_IN_A_ROW]).astype(np.uint8)):
            picture = to_image(pixels).convert("RGBA").resize(cell, Image.Resampling.NEAREST)
            sheet.paste(picture, (gap + column * pitch[0], row * pitch[1] + title), picture)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()


def predict(options: PredictOptions, card: ModelCard, progress: ProgressCounter) -> None:
    def rows(run: Answering) -> Iterator[list[str]]:
        for task in run.tasks:
            saved = task.load_model()
            images = keras.Input(saved.input.shape[1:], dtype="uint8")
            code = saved.get_layer("encoder")(images)[0]
            model = keras.Model(images, [code, saved.get_layer("decoder")(code)])
            for batch, (codes, pictures) in run.outputs_of(model, task.images):
                numbers = np.column_stack([_squared_errors(batch, pictures), codes])
                for name, row in zip(ids_of(batch), numbers, strict=True):
                    yield [name, *(f"{number:.6g}" for number in row)]

    # The codes of different folds' models have nothing in common, so they cannot share a file.
    model_folder.check_one_answer(options.model_dir, card)
    columns = ["id", "mse", *(f"z{place}" for place in range(card.details["latent_size"]))]
    with answering(options, card, progress) as run:
        run.write_rows(columns, rows(run))
