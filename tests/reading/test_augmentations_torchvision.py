"""Compares each augmentation with torchvision's: at fixed parameters, and in its random choices."""

import pickle
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert, open_dataset
from beam_pipeline.config.augmentations import parse_augment
from beam_pipeline.reading import order, placement
from beam_pipeline.reading.augmentations import choices
from tests.reading.test_augmentations import augmented, mixed
from tests.support.images import encoded, photo, psnr, write

TORCH = Path(__file__).parents[2] / ".cache/torch"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (TORCH / "installed").exists(), reason="needs PyTorch: run scripts/install_tools.sh"
    ),
]

DRAWS = 3000
HEIGHT, WIDTH = 48, 64
# The levels leave room for autocontrast to stretch them.
IMAGE = np.array(photo(3, (WIDTH, HEIGHT))).clip(10, (200, 230, 250)).astype(np.uint8)
IMAGE[:8, :8] = np.random.default_rng(0).integers(10, 200, (8, 8, 3))
IMAGE[-4:, -4:] = 128
PAIR = np.stack([IMAGE, 255 - IMAGE])
# torchvision's name of each operation, and by how many levels its result may differ. It rounds
# down, also in its intermediate grey or blurred image, where we round to the nearest level.
OPS = {
    "identity": ("Identity", 0),
    "shear_x": ("ShearX", 0),
    "shear_y": ("ShearY", 0),
    "translate_x": ("TranslateX", 0),
    "translate_y": ("TranslateY", 0),
    "rotate": ("Rotate", 0),
    "brightness": ("Brightness", 1),
    "saturation": ("Color", 2),
    "contrast": ("Contrast", 1),
    "sharpness": ("Sharpness", 1),
    "posterize": ("Posterize", 0),
    "solarize": ("Solarize", 0),
    "autocontrast": ("AutoContrast", 1),
    "equalize": ("Equalize", 0),
}
SETTINGS = [(9, "nearest"), (23, "nearest"), (30, "bilinear")]
JITTERS = [
    (name, factor) for name in ("brightness", "contrast", "saturation") for factor in (0, 0.6, 1.9)
]
JITTERS += [("hue", turns) for turns in (-0.5, -0.1, 0.03, 0.4)]

# With the higher ranges, many tries do not fit, and some images get the central window.
CROP_SCALES = [(0.08, 1), (0.97, 1), (0.85, 1)]


def changed_window(before, after):
    """Returns the top, left, bottom and right of the pixels that differ."""
    pixels = np.argwhere((before != after).any(axis=-1))
    return (*pixels.min(axis=0).tolist(), *(pixels.max(axis=0) + 1).tolist())


def mixed_pair(name):
    return mixed(f"{name}:alpha=5", {"image": PAIR, "label": [0, 1]})


def erased():
    return augmented("erase:p=1:value=9", {"image": IMAGE}, 0)["image"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A data set of the one image, stored without loss."""
    root = tmp_path_factory.mktemp("one")
    write(root / "in/a.png", encoded(Image.fromarray(IMAGE), "PNG"))
    convert(root / "in", root / "out", image_size=f"{WIDTH}x{HEIGHT}", image_format="png")
    return root / "out"


def crops(folder):
    """Returns resized crops, and the top, left, height and width of each one's window."""
    records = open_dataset(folder, image_size=24, fields=["image", "scale", "offset"])
    batch = next(records.batches(30, augment="resized_crop"))
    windows = np.hstack([-batch["offset"] / batch["scale"], 24 / batch["scale"]])
    return batch["image"], windows[:, [1, 0, 3, 2]].round().astype(int).tolist()


@pytest.fixture(scope="module")
def theirs(stored, tmp_path_factory):
    top, left, bottom, right = changed_window(IMAGE, mixed_pair("cutmix")["image"][0])
    kept = 1 - (bottom - top) * (right - left) / (HEIGHT * WIDTH)
    y, x, y_end, x_end = changed_window(IMAGE, erased())
    asked = {
        "image": IMAGE,
        "pair": PAIR,
        "operations": [(name, *settings) for name, _ in OPS.values() for settings in SETTINGS],
        "jitters": JITTERS,
        "crop_scales": CROP_SCALES,
        "windows": crops(stored)[1],
        "mixup": {"lam": float(mixed_pair("mixup")["label"][0, 0])},
        "cutmix": {"box": (left, top, right, bottom), "lam_adjusted": kept},
        "erase": (y, x, y_end - y, x_end - x),
    }
    path = tmp_path_factory.mktemp("torchvision") / "exchange.pickle"
    path.write_bytes(pickle.dumps(asked))
    script = Path(__file__).with_name("torchvision_reference.py")
    subprocess.run([TORCH / "bin/python", script, path], check=True)
    return pickle.loads(path.read_bytes())


def assert_same_distribution(first, second):
    """A Kolmogorov-Smirnov test of each column, which equal distributions fail once in 10,000."""
    limit = 2.23 * np.sqrt(1 / len(first) + 1 / len(second))
    columns = [np.reshape(sample, (len(sample), -1)).T for sample in (first, second)]
    for column, samples in enumerate(zip(*columns, strict=True)):
        values = np.concatenate(samples)
        shares = [np.searchsorted(np.sort(s), values, side="right") / len(s) for s in samples]
        assert np.abs(shares[0] - shares[1]).max() < limit, column


@pytest.mark.parametrize(("magnitude", "interpolation"), SETTINGS)
@pytest.mark.parametrize("op", OPS)
def test_an_operation_of_randaugment(op, magnitude, interpolation, theirs):
    name, tolerance = OPS[op]
    augment = f"randaugment:num_ops=1:ops={op}:magnitude={magnitude}:interpolation={interpolation}"
    ours = np.array([augmented(augment, {"image": IMAGE}, n)["image"] for n in range(12)], int)
    expected = np.array(theirs[name, magnitude, interpolation])
    if interpolation == "bilinear" and op.startswith("shear"):
        # torchvision's slope is a float32, so some interpolated values round the other way.
        tolerance = 1
    is_close = np.abs(ours[:, None] - expected).max(axis=(2, 3, 4)) <= tolerance
    # Each result, of either sign, is also among the other library's.
    assert is_close.any(axis=0).all() and is_close.any(axis=1).all()


@pytest.mark.parametrize(("name", "amount"), JITTERS)
def test_a_change_of_color_jitter(name, amount, theirs):
    settings = {"brightness": 0, "contrast": 0, "saturation": 0, name: (amount, amount)}
    ours = augmented({"color_jitter": settings}, {"image": IMAGE}, 0)["image"]
    tolerance = 2 if name == "saturation" else 1
    assert np.abs(ours.astype(int) - theirs[name, amount]).max() <= tolerance


def test_resized_crop(stored, theirs):
    images, _ = crops(stored)
    ratios = list(map(psnr, images, theirs["resized_crop", "fixed"]))
    assert min(ratios) > 45


def test_crop_fraction(stored, theirs):
    image = open_dataset(stored, image_size=18, crop_fraction=0.75)[0]["image"]
    assert psnr(image, theirs["crop_fraction"]) > 45


@pytest.mark.parametrize("scale", CROP_SCALES)
def test_resized_crops_windows(scale, theirs):
    parameters = parse_augment({"resized_crop": {"scale": scale}}).resized_crop
    draws = order.draws(1, np.arange(DRAWS), placement.RESIZED_CROP_DRAWS)
    sides = np.tile([HEIGHT, WIDTH], (DRAWS, 1))
    placed = placement.place_resized_crop(parameters, [8, 8], sides, draws)
    samples = [np.hstack([placed.corner, placed.window]), np.array(theirs["resized_crop", scale])]
    areas_and_ratios = [np.c_[s, s[:, 2] * s[:, 3], s[:, 3] / s[:, 2]] for s in samples]
    assert_same_distribution(*areas_and_ratios)


def test_erase(theirs):
    assert np.array_equal(erased(), theirs["erase", "fixed"])


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_mixing(name, theirs):
    images, labels = theirs[name, "fixed"]
    ours = mixed_pair(name)
    assert np.abs(ours["image"] - images).max() <= 0.5
    np.testing.assert_allclose(ours["label"], labels, atol=1e-6)


def streams(name):
    return (choices.stream(name, 1, position) for position in range(DRAWS))


def test_randaugment_picks_operations_and_signs_as_often(theirs):
    parameters = parse_augment("randaugment").randaugment
    ours = Counter()
    for random in streams("randaugment"):
        for op, amount in choices.operations(parameters, random, HEIGHT, WIDTH):
            is_factor = op in ("brightness", "saturation", "contrast", "sharpness")
            ours[OPS[op][0], amount < (1 if is_factor else 0)] += 1
    expected = Counter(theirs["chosen"])
    assert ours.keys() == expected.keys() and ours.total() == expected.total()
    for case, count in expected.items():
        assert abs(ours[case] - count) < 4 * np.sqrt(2 * count), case


def test_color_jitters_amounts_and_order(theirs):
    names = ["brightness", "contrast", "saturation", "hue"]
    parameters = parse_augment("color_jitter:hue=0.1").color_jitter
    ours = []
    for random in streams("color_jitter"):
        changes = dict(choices.color_changes(parameters, random))
        ours.append([changes[name] for name in names] + [names.index(name) for name in changes])
    expected = [
        [d[f"{name}_factor"] for name in names] + d["fn_idx"] for d in theirs["color_jitter"]
    ]
    assert_same_distribution(ours, expected)


def test_erases_rectangles(theirs):
    parameters = parse_augment("erase").erase
    windows = [choices.erased_window(parameters, r, HEIGHT, WIDTH) for r in streams("erase")]
    ours = [
        (y.start, x.start, y.stop - y.start, x.stop - x.start) for y, x in filter(None, windows)
    ]
    assert len(ours) / DRAWS == pytest.approx(0.5, abs=0.04)
    assert_same_distribution(ours, theirs["erase"])


def test_mixups_shares(theirs):
    rows = {"image": np.zeros((2 * DRAWS, 1, 1, 1), np.uint8), "label": [0, 1] * DRAWS}
    ours = mixed("mixup", rows)["label"][::2, 0]
    assert_same_distribution(ours, np.round(np.array(theirs["mixup"]) * 256) / 256)


def test_cutmixs_rectangles_and_shares(theirs):
    images = np.zeros((2 * DRAWS, HEIGHT, WIDTH, 1), np.uint8)
    images[1::2] = 1
    rows = mixed("cutmix", {"image": images, "label": [0, 1] * DRAWS})
    ours = [
        (*changed_window(0, image), shares[0])
        for image, shares in zip(rows["image"][::2], rows["label"][::2], strict=True)
        if image.any()
    ]
    expected = [
        (*np.take(drawn["box"], [1, 0, 3, 2]), drawn["lam_adjusted"])
        for drawn in theirs["cutmix"]
        if drawn["lam_adjusted"] < 1
    ]
    assert_same_distribution(ours, expected)
