"""Properties of the augmentations on drawn rows, whose pixels show where annotations belong."""

import re

import numpy as np
import pytest

from beam_pipeline.config.augmentations import ALL_OPS, parse_augment
from beam_pipeline.errors import UsageError
from beam_pipeline.reading.augmentations import Mixer, RowAugmenter, check_fields
from tests.support.images import photo

HEIGHT, WIDTH = 60, 90
COLORS = "randaugment:ops=color:num_ops=3:magnitude=20,color_jitter:hue=0.3,erase:value=random"


def augmented(augment, row, position, key=0):
    row = {name: array.copy() for name, array in row.items()}
    RowAugmenter(parse_augment(augment))(row, key, position)
    return row


def mixed(augment, rows, class_count=2, multi_label=False, first_position=0):
    mixer = Mixer(parse_augment(augment), class_count, multi_label)
    rows = {name: np.array(array) for name, array in rows.items()}
    rows["label"] = mixer.shares(rows["label"])
    mixer(rows, 0, first_position + np.arange(len(rows["label"])))
    return rows


def scene(seed):
    """A white object with a red dot at its first keypoint, on grey, and a row of padding."""
    rng = np.random.default_rng(seed)
    top, left = rng.integers(0, (HEIGHT - 16, WIDTH - 24))
    image = np.full((HEIGHT, WIDTH, 3), 100, np.uint8)
    image[top : top + 16, left : left + 24] = 255
    image[top + 3 : top + 6, left + 15 : left + 18] = (255, 0, 0)
    is_object = image[..., 0] == 255
    keypoints = np.zeros((2, 2, 3), np.float32)
    keypoints[0, 0] = (top + 4.5) / HEIGHT, (left + 16.5) / WIDTH, 2
    box = np.divide([top, left, top + 16, left + 24], [HEIGHT, WIDTH] * 2)
    return {
        "image": image,
        "boxes": np.array([box, [0] * 4], np.float32),
        "box_labels": np.array([7, -1], np.int32),
        "masks": np.stack([is_object, np.zeros_like(is_object)]).astype(np.uint8),
        "class_mask": is_object.astype(np.uint8) * 7,
        "keypoints": keypoints,
    }


def assert_masks_match_the_image(row):
    red = row["image"][..., 0]
    assert np.array_equal(row["masks"][0], red == 255)
    assert np.array_equal(row["class_mask"], np.select([red == 255, red == 100], [7, 0], 255))
    assert row["box_labels"][1] == -1
    assert not any(row[name][1].any() for name in ("boxes", "masks", "keypoints"))
    assert not row["keypoints"][0, 1].any()


@pytest.mark.parametrize("op", ["translate_x", "translate_y", "shear_x", "shear_y", "rotate"])
def test_annotations_move_with_the_pixels(op):
    lost = 0
    for seed in range(60):
        before = scene(seed)
        row = augmented(f"randaugment:ops={op}:num_ops=1:magnitude=30", before, seed)
        assert not np.array_equal(row["image"], before["image"])
        assert_masks_match_the_image(row)

        dot = np.argwhere((row["image"] == (255, 0, 0)).all(axis=-1)) + 0.5
        *point, visibility = row["keypoints"][0, 0] * (HEIGHT, WIDTH, 1)
        if len(dot) >= 8:
            assert visibility == 2 and point == pytest.approx(dot.mean(axis=0), abs=0.6)
        elif len(dot) == 0:
            assert (*point, visibility) == (0, 0, 0)

        pixels = np.argwhere(row["masks"][0])
        box = row["boxes"][0] * ([HEIGHT, WIDTH] * 2)
        if len(pixels) == 0:
            lost += 1
            assert "translate" not in op or (row["box_labels"][0] == -1 and not box.any())
            continue
        tight = np.concatenate([pixels.min(axis=0), pixels.max(axis=0) + 1])
        assert row["box_labels"][0] == 7
        assert (box[:2] <= tight[:2] + 0.6).all() and (box[2:] >= tight[2:] - 0.6).all()
        if "translate" in op:
            assert box == pytest.approx(tight, abs=1e-4)
        elif len(pixels) >= 380:
            assert box == pytest.approx(tight, abs=1.5)
    assert lost or "translate" not in op


def test_erase_hides_what_it_covers():
    seen = set()
    for seed in range(150):
        before = scene(seed)
        row = augmented("erase:p=1:scale=0.1..0.6", before, seed)
        assert_masks_match_the_image(row)
        if not row["masks"].any():
            seen.add("lost")
            assert row["box_labels"][0] == -1
            assert not row["boxes"].any() and not row["keypoints"].any()
            continue
        assert np.array_equal(row["boxes"], before["boxes"]) and row["box_labels"][0] == 7
        y, x, visibility = row["keypoints"][0, 0]
        assert visibility == (2 if row["image"][int(y * HEIGHT), int(x * WIDTH), 0] else 1)
        seen.add(visibility)
    assert seen == {"lost", 1, 2}


def test_alpha_stays_and_the_colours_ignore_it():
    rgb = np.array(photo())
    rgba = np.dstack([rgb, np.array(photo(1).convert("L"))])
    for position in range(40):
        expected = augmented(COLORS, {"image": rgb}, position)["image"]
        image = augmented(COLORS, {"image": rgba}, position)["image"]
        assert np.array_equal(image, np.dstack([expected, rgba[..., 3]]))


def test_a_move_carries_alpha_and_uncovers_transparent_pixels():
    opaque = np.full((20, 30, 4), 255, np.uint8)
    image = augmented("randaugment:ops=rotate:num_ops=1:fill=9", {"image": opaque}, 0)["image"]
    assert np.unique(image.reshape(-1, 4), axis=0).tolist() == [[9, 9, 9, 0], [255] * 4]


@pytest.mark.parametrize("op", ALL_OPS)
def test_one_channel_changes_like_three_equal_ones(op):
    grey = np.array(photo().convert("L"))[..., None] // 2 + 90
    augment = f"randaugment:ops={op}:num_ops=1:magnitude=20:fill=50,color_jitter:hue=0.2,erase"
    for position in range(4):
        one = augmented(augment, {"image": grey}, position)["image"]
        three = augmented(augment, {"image": grey.repeat(3, axis=2)}, position)["image"]
        assert np.abs(one.astype(int) - three).max() <= 1


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 7, 1), (9, 1, 4)])
def test_a_tiny_image_in_a_batch_leaves_its_neighbours_alone(shape):
    batch = np.full((3, *shape), 77, np.uint8)
    augmenter = RowAugmenter(parse_augment("randaugment:num_ops=30,color_jitter:hue=0.5,erase"))
    for position in range(5):
        augmenter({"image": batch[1]}, 0, position)
    assert (batch[::2] == 77).all()


@pytest.mark.parametrize(
    "augment",
    [
        "randaugment:magnitude=0:ops=rotate/shear/translate/sharpness/posterize/contrast",
        "randaugment:num_ops=0",
        "color_jitter:p=0",
        "erase:p=0",
    ],
)
def test_no_strength_changes_nothing(augment):
    row = scene(0)
    for position in range(20):
        np.testing.assert_equal(augmented(augment, row, position), row)


def test_the_magnitude_has_noise_within_its_scale():
    grey = {"image": np.full((1, 1, 1), 100, np.uint8)}

    def magnitudes(settings):
        augment = f"randaugment:ops=brightness:num_ops=1:{settings}"
        levels = [int(augmented(augment, grey, n)["image"].item()) for n in range(400)]
        # Each step of magnitude changes the brightness by 3%.
        return np.abs(np.array(levels) - 100) / 3

    noisy = magnitudes("magnitude=15:magnitude_std=2")
    assert (noisy.mean(), noisy.std()) == pytest.approx((15, 2), abs=0.3)
    assert magnitudes("magnitude=30:magnitude_std=9").max() == 30


@pytest.mark.parametrize("augment", ["randaugment:magnitude_std=3", "color_jitter", "erase:p=1"])
def test_the_key_and_the_position_decide(augment):
    row = {"image": np.array(photo())}
    places = [(position, key) for position in (0, 1, 2**40) for key in (0, 1, 2**62)]
    images = [augmented(augment, row, *place)["image"].tobytes() for place in places]
    assert len(set(images)) == len(places)
    assert augmented(augment, row, np.int64(2**40), 2**62)["image"].tobytes() == images[-1]


def black_and_white(pairs, channels=3):
    """Rows whose pixels are all 0 for class 0, and all 255 for class 1."""
    labels = np.tile([0, 1], pairs)
    images = np.zeros((2 * pairs, 11, 17, channels), np.uint8)
    images[1::2] = 255
    return {"image": images, "label": labels}


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(("augment", "tolerance"), [("mixup", 0.5 / 255), ("cutmix", 0)])
def test_the_shares_are_what_the_pixels_show(augment, tolerance, channels):
    rows = mixed(augment, black_and_white(100, channels))
    assert rows["label"].dtype == np.float32
    assert rows["label"].sum(axis=1) == pytest.approx(1)
    white = rows["image"].mean(axis=(1, 2, 3)) / 255
    assert rows["label"][:, 1] == pytest.approx(white, abs=tolerance + 1e-6)
    assert len(np.unique(white)) > 20


@pytest.mark.parametrize(
    ("augment", "blended", "pasted"),
    [("mixup:alpha=9,cutmix:alpha=9", 0.5, 0.5), ("mixup:alpha=9:p=0.2,cutmix:alpha=9", 0.1, 0.5)],
)
def test_each_pair_gets_one_of_the_two(augment, blended, pasted):
    images = mixed(augment, black_and_white(600))["image"]
    levels = [set(np.unique(image)) for image in images]
    is_blended = [len(found) == 1 and not found & {0, 255} for found in levels]
    assert np.mean(is_blended) == pytest.approx(blended, abs=0.06)
    assert np.mean([found == {0, 255} for found in levels]) == pytest.approx(pasted, abs=0.06)


def test_cutmix_pastes_the_class_mask():
    rows = black_and_white(20)
    rows = mixed("cutmix", rows | {"class_mask": rows["image"][..., 0] // 255})
    assert np.array_equal(rows["class_mask"], rows["image"][..., 0] // 255)


@pytest.mark.parametrize("augment", ["mixup:alpha=9", "cutmix:alpha=9"])
def test_an_unlabelled_image_and_a_last_odd_row_are_not_mixed(augment):
    images = black_and_white(3)["image"][:5]
    rows = mixed(augment, {"image": images, "label": [-1, 1, 0, 1, 0]})
    assert rows["label"][[0, 1, 4]].tolist() == [[0, 0], [0, 1], [1, 0]]
    is_same = (rows["image"] == images).all(axis=(1, 2, 3))
    assert is_same.tolist() == [True, True, False, False, True]


def test_several_labels_each_get_their_images_share():
    labels = [[0, 0, 0], [1, 1, 0], [1, 0, 1], [0, 1, 1]]
    rows = mixed("cutmix:alpha=9", black_and_white(2) | {"label": labels}, 3, multi_label=True)
    a, b, c, d = rows["image"].mean(axis=(1, 2, 3)) / 255
    assert a > 0 and c > 0
    expected = [[a, a, 0], [b, b, 0], [1 - c, c, 1], [1 - d, d, 1]]
    np.testing.assert_allclose(rows["label"], expected, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_mixup_blends_features(dtype):
    features = np.array([[60000, -60000, 1], [-60000, 60000, 3]] * 10, dtype)
    rows = mixed("mixup:alpha=1", {"features": features, "label": [0, 1] * 10})
    assert rows["features"].dtype == dtype and 0 < rows["label"][0, 0] < 1
    np.testing.assert_allclose(rows["features"], rows["label"] @ features[:2], rtol=1e-3)


def test_a_pair_mixes_the_same_in_any_chunk():
    rows = black_and_white(8)
    whole = mixed("mixup,cutmix", rows)
    part = mixed("mixup,cutmix", {name: rows[name][6:] for name in rows}, first_position=6)
    np.testing.assert_equal(part, {name: whole[name][6:] for name in whole})


@pytest.mark.parametrize(
    ("augment", "fields", "facts"),
    [
        ("mixup", "image label id boxes area", r"carry boxes, area.*fields=\['image', 'label'\]"),
        ("mixup", "image class_mask", "carry class_mask"),
        (
            "cutmix",
            "image masks keypoints captions class_mask",
            "carry masks, keypoints, captions\\.",
        ),
        ("randaugment", "image boxes", "ops=color/translate.*loose_boxes=true.*fields"),
        ("randaugment:ops=shear_y", "image boxes", "no longer fits"),
        ("mixup,cutmix,flip", "features label", "with flip, cutmix,.*only mixup"),
        ("mixup", "label", "none are being read"),
    ],
)
def test_what_cannot_be_carried_is_refused(augment, fields, facts):
    with pytest.raises(UsageError, match=re.compile(facts, re.DOTALL)):
        check_fields(parse_augment(augment), fields.split())
