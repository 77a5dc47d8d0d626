import csv
import json

import keras
import numpy as np
import pytest
from PIL import Image

from tests.support import records as read
from tests.support.handmade import COLOURS, record, write_set


def sprites(count):
    """A coloured bar on a transparent ground, at a size that no halving divides."""
    for number in range(count):
        pixels = np.zeros((11, 14, 4))
        pixels[:, 7 * (number % 2) :][:, :7] = [*COLOURS[number % 3], 255]
        yield record(f"{number:02d}", pixels)


@pytest.mark.slow
def test_a_vae_beats_the_mean_image_and_reports_exact_losses(cli, tmp_path):
    splits = {"train": list(sprites(48)), "validation": list(sprites(7))}
    data = write_set(tmp_path / "set", splits, size=(14, 11), channels=4, classes=())
    paths = ["--data", data, "--model_dir", tmp_path, "--cpu_devices", 2]
    flags = ["--batch_size", 4, "--epochs", 2, "--steps_per_epoch", 20, "--latent_size", 4]
    result = cli("train", "vae", *paths, *flags, "--kl_weight", 0.5, "--learning_rate", 0.01)
    assert result.returncode == 0, result.stderr
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    scores, history = metrics["validation"], metrics["history"]
    assert history["loss"] == pytest.approx(
        np.add(history["reconstruction_loss"], np.divide(history["kl_loss"], 2)), rel=1e-4
    )

    images = np.array([read.pixels(each) for each in read.read_records(data, "validation")])
    model = keras.saving.load_model(tmp_path / "model.keras")
    truth, drawn = images / 255, model.predict_on_batch(images).astype(float) / 255
    mean, log_variance = model.get_layer("encoder").predict_on_batch(images)
    kl = np.sum(mean**2 + np.exp(log_variance) - log_variance - 1) / 2 / 7
    surprise = -np.sum(truth * np.log(drawn) + (1 - truth) * np.log1p(1e-9 - drawn)) / 7
    assert scores["count"] == 7
    assert scores["loss"] == pytest.approx(surprise + 0.5 * kl, rel=1e-3)
    assert scores["mse"] == pytest.approx(np.mean((drawn - truth) ** 2), rel=1e-3)
    assert scores["mean_image_mse"] == pytest.approx(truth.var(axis=0).mean())
    assert scores["mse"] < scores["mean_image_mse"] / 2
    assert Image.open(tmp_path / "samples.png").height > 3 * 11

    cli("predict", *paths, "--split", "val", "--output", tmp_path / "codes.csv")
    header, *rows = csv.reader((tmp_path / "codes.csv").read_text().splitlines())
    assert header == ["id", "mse", "z0", "z1", "z2", "z3"]
    np.testing.assert_allclose(np.array(rows, float)[:, 2:], mean, atol=1e-3)
