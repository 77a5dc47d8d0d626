"""Adds torchvision's results to a pickled dict of inputs. It runs in PyTorch's environment."""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

DRAWS = 3000
MOVES = {"ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"}


def as_tensor(images):
    return torch.from_numpy(images).movedim(-1, -3)


def as_array(tensor):
    return tensor.movedim(-3, -1).numpy()


def one_operation(image, name, magnitude, interpolation):
    """Returns RandAugment's results for both signs, if it has only this operation."""
    transform = v2.RandAugment(1, magnitude, interpolation=v2.InterpolationMode(interpolation))
    transform._AUGMENTATION_SPACE = {name: transform._AUGMENTATION_SPACE[name]}
    if name in MOVES:
        return [np.asarray(transform(Image.fromarray(image))) for _ in range(12)]
    return [as_array(transform(as_tensor(image))) for _ in range(12)]


def chosen_operations(blank):
    chosen = []
    transform = v2.RandAugment()

    def record(image, name, magnitude, **_):
        chosen.append((name, magnitude < 0))
        return image

    transform._apply_image_or_video_transform = record
    for _ in range(DRAWS):
        transform(blank)
    return chosen


def main(path):
    asked = pickle.loads(path.read_bytes())
    torch.manual_seed(0)
    image = asked["image"]
    blank = as_tensor(image)
    found = {"chosen": chosen_operations(blank)}
    for case in asked["operations"]:
        found[case] = one_operation(image, *case)
    for name, amount in asked["jitters"]:
        found[name, amount] = as_array(v2.ColorJitter(**{name: (amount, amount)})(blank))

    def draw(transform):
        return [transform.make_params([blank]) for _ in range(DRAWS)]

    mixup = v2.MixUp(alpha=0.2, num_classes=2)
    cutmix = v2.CutMix(num_classes=2)
    found["color_jitter"] = [
        drawn | {"fn_idx": drawn["fn_idx"].tolist()}
        for drawn in draw(v2.ColorJitter(0.4, 0.4, 0.4, 0.1))
    ]
    found["erase"] = [
        [drawn[name] for name in "ijhw"]
        for drawn in draw(v2.RandomErasing())
        if drawn["v"] is not None
    ]
    found["mixup"] = [drawn["lam"] for drawn in draw(mixup)]
    found["cutmix"] = draw(cutmix)
    for scale in asked["crop_scales"]:
        windows = draw(v2.RandomResizedCrop(8, scale))
        found["resized_crop", scale] = [list(window.values()) for window in windows]
    found["resized_crop", "fixed"] = [
        as_array(v2.functional.resized_crop(blank, *window, [24, 24]))
        for window in asked["windows"]
    ]
    found["crop_fraction"] = as_array(v2.CenterCrop(18)(v2.Resize(24)(blank)))

    labels = torch.arange(2)
    pair = as_tensor(asked["pair"]).float()
    for name, transform in (("mixup", mixup), ("cutmix", cutmix)):
        fixed = asked[name] | {"labels": labels, "batch_size": 2}
        images = as_array(transform.transform(pair, fixed))
        found[name, "fixed"] = images, transform.transform(labels, fixed).numpy()
    found["erase", "fixed"] = as_array(v2.functional.erase(blank, *asked["erase"], torch.tensor(9)))
    path.write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
