"""Whatever is done to an image, its boxes, masks and keypoints must stay on their pixels."""

import numpy as np
import pytest

import beam_pipeline
from beam_pipeline import ShardwrightError, convert
from beam_pipeline.training import load
from tests.support.annotated import images as drawn_images
from tests.support.annotated import lay_out
from tests.support.handmade import png, record, write_set

WIDTH, HEIGHT = 64, 32
TOP, LEFT, BOTTOM, RIGHT = 8, 24, 20, 44


def _annotated():
    """A white box on black. Its left eye is the red corner, and its right eye is hidden."""
    mask = np.zeros((HEIGHT, WIDTH, 1))
    mask[TOP:BOTTOM, LEFT:RIGHT] = 1
    pixels = np.tile(mask * 255, 3)
    pixels[TOP : TOP + 4, LEFT : LEFT + 4, 1:] = 0
    return record(
        "box",
        pixels,
        object__bbox__ymin=[TOP / HEIGHT],
        object__bbox__xmin=[LEFT / WIDTH],
        object__bbox__ymax=[BOTTOM / HEIGHT],
        object__bbox__xmax=[RIGHT / WIDTH],
        object__class__label=[7],
        object__is_crowd=[1],
        object__area=[240.0],
        object__mask=[png(mask)],
        object__keypoint__x=[(LEFT + 2) / WIDTH, 0.0],
        object__keypoint__y=[(TOP + 2) / HEIGHT, 0.0],
        object__keypoint__visibility=[2, 0],
        segmentation__class__encoded=png(mask * 3),
        source__scale=[0.5, 0.25],
        source__offset=[4.0, 0.0],
    )


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    empty = record(
        "empty", np.zeros((HEIGHT, WIDTH, 3)), source__scale=[1.0, 1.0], source__offset=[0.0, 0.0]
    )
    return write_set(
        tmp_path_factory.mktemp("boxes"),
        {"train": [_annotated()], "test": [_annotated(), empty]},
        size=(WIDTH, HEIGHT),
        object_ids=[1, 3, 7],
        max_objects=2,
        keypoint_names=["left_eye", "right_eye"],
    )


def first(dataset):
    assert all(spec.shape.is_fully_defined() for spec in dataset.element_spec.values())
    return next(dataset.as_numpy_iterator())


def extent(mask):
    rows, columns = np.nonzero(mask)
    return [rows.min(), columns.min(), rows.max() + 1, columns.max() + 1]


def test_objects_are_padded_to_the_most_in_one_image(data):
    batch = first(load(data, "test", 3))
    assert batch["box_labels"].tolist() == [[2, -1], [-1, -1], [-1, -1]]
    assert batch["boxes"][0].tolist() == [[8 / 32, 24 / 64, 20 / 32, 44 / 64], [0, 0, 0, 0]]
    assert batch["is_crowd"].tolist() == [[True, False], [False, False], [False, False]]
    assert not batch["difficult"].any()
    assert batch["masks"].sum(axis=(2, 3)).tolist() == [[240, 0], [0, 0], [0, 0]]
    assert batch["keypoints"][0, 0].tolist() == [[10 / 32, 26 / 64, 2], [0, 0, 0]]
    assert [np.unique(mask).tolist() for mask in batch["class_mask"]] == [[0, 3], [255], [255]]


def test_another_shape_is_reached_by_padding_and_maps_back_to_the_source(data):
    fields = ["boxes", "area", "scale", "offset", "class_mask"]
    batch = first(load(data, "test", 1, 32, fields=fields))
    assert (batch["boxes"][0, 0] * 32).tolist() == [12, 12, 18, 22]
    assert batch["area"][0, 0] == 60
    assert (batch["scale"][0].tolist(), batch["offset"][0].tolist()) == ([0.25, 0.125], [2, 8])
    assert extent(batch["class_mask"][0] != 255) == [8, 0, 24, 32]


@pytest.mark.parametrize(("size", "fit"), [(None, None), (96, "pad"), ((112, 64), "crop")])
def test_annotations_follow_every_augmentation(data, size, fit):
    batch = first(load(data, "train", 40, size, augment="flip,turn,crop", fit=fit))
    sides = batch["image"].shape[1:3]
    assert len(np.unique(batch["boxes"], axis=0)) > 30
    assert not batch["boxes"][:, 1].any()
    for row, image in enumerate(batch["image"]):
        drawn = extent(image[..., 0] > 127)
        np.testing.assert_allclose(batch["boxes"][row, 0] * np.tile(sides, 2), drawn, atol=1)
        np.testing.assert_allclose(extent(batch["masks"][row, 0]), drawn, atol=1)
        np.testing.assert_allclose(extent(batch["class_mask"][row] == 3), drawn, atol=1)
        (point,) = [each for each in batch["keypoints"][row, 0] if each.any()]
        assert image[tuple((point[:2] * sides).astype(int))].tolist() == [255, 0, 0]


def test_a_mirror_makes_the_left_eye_the_right_one(data):
    batch = first(load(data, "train", 16, augment="flip"))
    mirrored = batch["boxes"][:, 0, 1] != LEFT / WIDTH
    assert 0 < mirrored.sum() < 16
    assert batch["keypoints"][:, 0, :, 2].argmax(axis=1).tolist() == mirrored.tolist()


def test_a_box_that_is_cropped_away_loses_its_label(data):
    batch = first(load(data, "test", 1, (64, 4), fit="crop", fields=["box_labels"]))
    assert batch["box_labels"].tolist() == [[2, -1]]
    shifted = first(load(data, "train", 32, (64, 4), fit="crop", augment="crop"))
    gone = ~shifted["masks"][:, 0].any(axis=(1, 2))
    assert gone.any()
    assert (shifted["box_labels"][gone] == -1).all()


@pytest.mark.parametrize(
    ("augment", "turns", "mirrors"),
    [
        ("flip", [0], [0]),
        ("flip_vertical", [0], [2]),
        ("flip,flip_vertical", [0, 2], [0, 2]),
        ("turn", [0, 1, 2, 3], []),
        ("flip,turn", [0, 1, 2, 3], [0, 1, 2, 3]),
    ],
)
def test_flips_and_turns_give_exactly_their_poses(tmp_path, augment, turns, mirrors):
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    write_set(tmp_path, {"train": [record("a", pixels)]}, size=(2, 2))
    poses = [np.rot90(pixels, n) for n in turns] + [np.rot90(pixels[:, ::-1], n) for n in mirrors]
    images = first(load(tmp_path, "train", 64, augment=augment))["image"]
    assert {image.tobytes() for image in images} == {pose.tobytes() for pose in poses}


def test_brightness_is_seeded_saturates_and_spares_alpha(tmp_path):
    pixels = np.array([[[0, 128, 255, 77]]])
    write_set(tmp_path, {"train": [record("a", pixels)]}, size=(1, 1), channels=4)

    def drawn(seed):
        return first(load(tmp_path, "train", 64, augment="brightness", seed=seed))["image"][:, 0, 0]

    images = drawn(0).astype(int)
    change = images[:, 1:2] - 128
    assert -32 <= change.min() < -20 < 20 < change.max() <= 32
    np.testing.assert_array_equal(images[:, :3], np.clip(pixels[0, :, :3] + change, 0, 255))
    assert (images[:, 3] == 77).all()
    assert (drawn(0) == images).all()
    assert (drawn(1) != images).any()


def test_converted_coco_keeps_every_object_and_caption(real_data, tmp_path):
    include = "boxes,captions,masks,keypoints"
    beam_pipeline.convert(real_data / "coco", tmp_path, image_size=64, include=include)
    batch = first(load(tmp_path, "validation", 50))
    assert (batch["box_labels"] >= 0).sum() == 382
    assert batch["is_crowd"].sum() == 5
    assert (batch["captions"] != b"").sum() == 250
    assert batch["masks"].shape[2:] == (64, 64)
    assert batch["keypoints"].shape[2:] == (17, 3)


def pose_set(folder, flip_idx):
    """A nose in the middle, a left ear that is seen, and a right one that is hidden."""
    files = {
        "data.yaml": f"train: images\nnames: [cat]\nkpt_shape: [3, 3]\n{flip_idx}",
        "labels/a.txt": "0 0.5 0.5 0.8 0.8 0.5 0.5 2 0.2 0.5 2 0.7 0.5 1",
    }
    source = lay_out(folder / "in", files | drawn_images("images/a.jpg"))
    convert(source, folder / "out", include="keypoints")
    return folder / "out"


@pytest.mark.parametrize(
    ("flip_idx", "mirrored"),
    [("flip_idx: [0, 2, 1]", ((0.5, 2), (0.3, 1), (0.8, 2))), ("", ((0.5, 2), (0.2, 2), (0.7, 1)))],
)
def test_a_mirror_swaps_the_pairs_of_flip_idx_or_is_off(tmp_path, caplog, flip_idx, mirrored):
    batch = first(load(pose_set(tmp_path, flip_idx), "train", 16, "100x50", augment="flip"))
    poses = batch["keypoints"][:, 0, :, 1:].astype(float).round(3).tolist()
    assert {tuple(map(tuple, pose)) for pose in poses} == {((0.5, 2), (0.2, 2), (0.7, 1)), mirrored}
    assert ("pairs are unknown" in caplog.text) == (not flip_idx)


def test_a_flip_idx_that_misses_a_keypoint_is_refused(tmp_path):
    with pytest.raises(ShardwrightError, match=r"data\.yaml: `flip_idx` does not name each"):
        pose_set(tmp_path, "flip_idx: [0, 1, 1]")
