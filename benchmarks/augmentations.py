"""The CPU time of each augmentation of a decoded image, beside torchvision's on one thread.

.cache/torch/bin/python -m benchmarks.augmentations PHOTOS [--size 224]

torchvision gets its input ready, as a Pillow image or a uint8 tensor, and writes into no batch.
Its mixup and cutmix need float32 tensors. The figures are the best of several rounds.
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

from beam_pipeline.config.augmentations import parse_augment
from beam_pipeline.reading.augmentations import Mixer, RowAugmenter

_COUNT = 128
_ROUNDS = 5
_CLASSES = 1000
_PEERS = {
    "color_jitter": v2.ColorJitter(0.4, 0.4, 0.4),
    "color_jitter:hue=0.1": v2.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "randaugment": v2.RandAugment(),
    "randaugment:interpolation=bilinear": v2.RandAugment(interpolation=Image.Resampling.BILINEAR),
    "erase": v2.RandomErasing(),
    "mixup": v2.MixUp(alpha=0.2, num_classes=_CLASSES),
    "cutmix": v2.CutMix(num_classes=_CLASSES),
}


def microseconds(prepare: Callable[[], Any], work: Callable[[Any], Any]) -> float:
    """Returns the CPU time for each image of `work`, which takes what `prepare` gives."""
    best = math.inf
    for _ in range(_ROUNDS):
        prepared = prepare()
        start = time.process_time()
        work(prepared)
        best = min(best, time.process_time() - start)
    return best / _COUNT * 1e6


def ours(augment: str, images: np.ndarray) -> float:
    augmentations = parse_augment(augment)
    mixer = Mixer(augmentations, _CLASSES, multi_label=False)
    augmenter = RowAugmenter(augmentations)

    def work(batch: np.ndarray) -> None:
        positions = np.arange(_COUNT)
        if augmentations.mixes:
            mixer({"image": batch, "label": mixer.shares(positions)}, 0, positions)
            return
        for position, image in enumerate(batch):
            augmenter({"image": image}, 0, position)

    return microseconds(images.copy, work)


def theirs(transform: Any, inputs: Any) -> float:
    def work(_: Any) -> None:
        if isinstance(inputs, list):
            for image in inputs:
                transform(image)
        else:
            transform(inputs, torch.arange(_COUNT))

    return microseconds(lambda: torch.manual_seed(0), work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("--size", type=int, default=224)
    asked = parser.parse_args()
    torch.set_num_threads(1)
    paths = sorted(asked.photos.rglob("*.jpg"))[:_COUNT]
    if len(paths) < _COUNT:
        parser.error(f"{asked.photos} needs {_COUNT} JPEG files")
    size = (asked.size, asked.size)
    photos = [ImageOps.fit(Image.open(path).convert("RGB"), size) for path in paths]
    images = np.stack(photos)
    tensors = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
    print("| CPU µs an image | Shardwright | torchvision, Pillow | torchvision, tensor |")
    print("|---|--:|--:|--:|")
    for augment, transform in _PEERS.items():
        pillow = ""
        if parse_augment(augment).mixes:
            tensor = theirs(transform, tensors.float())
        else:
            tensor = theirs(transform, list(tensors))
        if augment.startswith(("color_jitter", "randaugment")):
            pillow = f"{theirs(transform, photos):,.0f}"
        print(f"| `{augment}` | {ours(augment, images):,.0f} | {pillow} | {tensor:,.0f} |")


if __name__ == "__main__":
    main()
