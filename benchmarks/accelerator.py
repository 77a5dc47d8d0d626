"""Training ResNet-50 on the reader's batches, against the same step on one constant batch.

    python -m benchmarks.accelerator RECORDS [--framework torch] [--batch_size 256]

It uses the accelerators that the framework finds, on one host, with random initial weights. To try
it on a CPU, add `--image_size 32 --batch_size 8 --steps 2`.
"""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import beam_pipeline


class _Trainer(NamedTuple):
    device: str
    on_devices: Iterator[Any]
    # Takes a batch, and returns the loss without waiting for it.
    step: Callable[[Any], Any]


def _on_torch(batches: Any, classes: int, _: int) -> _Trainer:
    import torch
    import torchvision

    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50(num_classes=classes)
    model = model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step(batch: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=has_gpu):
            logits = model(batch["image"].permute(0, 3, 1, 2) / 255)
            loss = torch.nn.functional.cross_entropy(logits, batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    name = torch.cuda.get_device_name() if has_gpu else "cpu"
    return _Trainer(name, batches.to_torch(device), step)


def _on_jax(batches: Any, classes: int, side: int) -> _Trainer:
    os.environ["KERAS_BACKEND"] = "jax"
    import jax
    import keras

    if jax.default_backend() != "cpu":
        keras.mixed_precision.set_global_policy("mixed_bfloat16")
    model = keras.applications.ResNet50(
        weights=None, input_shape=(side, side, 3), classes=classes, classifier_activation=None
    )
    weights = [variable.value for variable in model.trainable_variables]
    moving_averages = [variable.value for variable in model.non_trainable_variables]

    def loss_of(weights: Any, moving_averages: Any, batch: Any) -> Any:
        logits, moving_averages = model.stateless_call(
            weights, moving_averages, batch["image"] / 255, training=True
        )
        labels = batch["label"]
        if labels.ndim == 1:
            labels = jax.nn.one_hot(labels, classes)
        losses = -labels * jax.nn.log_softmax(logits.astype("float32"))
        return losses.sum(axis=1).mean(), moving_averages

    @jax.jit
    def update(weights: Any, moving_averages: Any, batch: Any) -> Any:
        with_gradients = jax.value_and_grad(loss_of, has_aux=True)
        (loss, moving_averages), gradients = with_gradients(weights, moving_averages, batch)
        weights = jax.tree.map(lambda weight, slope: weight - 1e-3 * slope, weights, gradients)
        return weights, moving_averages, loss

    def step(batch: Any) -> Any:
        nonlocal weights, moving_averages
        weights, moving_averages, loss = update(weights, moving_averages, batch)
        return loss

    name = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return _Trainer(name, batches.to_jax(), step)


def _idle_seconds() -> float:
    """Returns how long this process's cores have been idle, on average."""
    names = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = [int(words[4]) + int(words[5]) for words in lines if words[0] in names]
    return statistics.mean(ticks) / os.sysconf("SC_CLK_TCK")


def _time(trainer: _Trainer, batches: Iterator[Any], steps: int) -> tuple[float, float]:
    """Returns the steps a second, and the share of the time in which the cores were busy."""

    def train(count: int) -> None:
        for batch in itertools.islice(batches, count):
            loss = trainer.step(batch)
        float(loss)

    # This compiles the step, and uses up what was prefetched in the meantime.
    train(max(2, steps // 5))
    idle_before, start = _idle_seconds(), time.perf_counter()
    train(steps)
    seconds = time.perf_counter() - start
    return steps / seconds, 1 - (_idle_seconds() - idle_before) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records")
    parser.add_argument("--framework", choices=["jax", "torch"], default="jax")
    parser.add_argument("--batch_size", type=int, default=256)
    parser.add_argument("--image_size", type=int, default=224)
    parser.add_argument("--augment", default="resized_crop,flip")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    records = beam_pipeline.open_dataset(arguments.records, image_size=arguments.image_size)
    size = arguments.batch_size
    with records.batches(size, augment=arguments.augment, workers=arguments.workers) as batches:
        build = _on_jax if arguments.framework == "jax" else _on_torch
        trainer = build(batches, len(records.classes), arguments.image_size)
        constant = itertools.repeat(next(trainer.on_devices))
        constant_rate, _ = _time(trainer, constant, arguments.steps)
        fed_rate, busy = _time(trainer, trainer.on_devices, arguments.steps)
        print(
            f"{trainer.device}, {batches.workers} workers: {fed_rate * size:,.0f} images a second, "
            f"which is {fed_rate / constant_rate:.0%} of {constant_rate * size:,.0f} on constant "
            f"data. The cores were {busy:.0%} busy."
        )


if __name__ == "__main__":
    main()
