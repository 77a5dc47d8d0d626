"""Masks are recognised by their stems, sizes and values, whatever their folders are called."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageFilter

from beam_pipeline import convert
from beam_pipeline.cli.convert import config_parser
from beam_pipeline.stops import StopError
from tests.support.annotated import checked, lay_out, voc_xml
from tests.support.images import encoded, photo
from tests.support.records import by_name, pixels, read_records
from tests.support.stops import way_with, ways_on

SIZE = (64, 48)
CLASS_MASK = "image/segmentation/class/encoded"


def blocks(*values, size=SIZE):
    """A black image with a block of each grey level or colour."""
    image = Image.new("RGB" if isinstance(values[0], tuple) else "L", size)
    for index, value in enumerate(values):
        image.paste(value, (5 + 8 * index, 9, 12 + 8 * index, 25))
    return image


def saved(image, *names):
    formats = Image.registered_extensions()
    by_ending = {end: encoded(image, formats[end]) for end in {name[-4:] for name in names}}
    return {name: by_ending[name[-4:]] for name in names}


def paired(image, mask, **parts):
    """The mask of each image, for every combination of the parts of their names."""
    pairs = {image: mask}
    for key, values in parts.items():
        pairs = {
            name.replace(f"<{key}>", str(value)): twin.replace(f"<{key}>", str(value))
            for name, twin in pairs.items()
            for value in values
        }
    return pairs


def drawn(root, pairs, mask=None):
    return lay_out(root, saved(photo(), *pairs) | saved(mask or blocks(1), *pairs.values()))


def offered(source):
    """The options of each way on."""
    with pytest.raises(StopError, match="mask") as stop:
        checked(source)
    parser = config_parser("convert", "", "")
    return [parser.split(way[1:])[0] for way in ways_on(stop.value.message)]


def masks_of(source, **options):
    samples, _ = checked(source, **options)
    start = len(str(source)) + 1
    return {name: each.class_mask and each.class_mask.uri[start:] for name, each in samples.items()}


SPLITS = ("train", "val")
LAYOUTS = {
    "another extension": paired("<c>/pics/<c><n>.jpg", "<c>/pics/<c><n>.png", c="pq", n="12"),
    "an ending": paired("<c>/<c> (<n>).png", "<c>/<c> (<n>)_roi.png", c="pq", n="12"),
    "an ending with a number": paired("eye_<n>L.jpg", "eye_<n>L_1stHO.png", n="123"),
    "an ending without a separator": paired("<n>.png", "<n>m.png", n="123"),
    "a beginning": paired("scan_<n>.png", "drawn_<n>.png", n="123"),
    "above the splits": paired("in/<s>/<n>.png", "out/<s>/<n>.png", s=SPLITS, n="12"),
    "in the splits": paired("<s>/rgb/<n>.png", "<s>/sem/<n>.png", s=SPLITS, n="12"),
    "beside the splits": paired("<s>/<n>.png", "<s>_sem/<n>_L.png", s=SPLITS, n="12"),
    "an ending for each split": paired(
        "<s>/eyes/<n>_<s>.tif", "<s>/1st/<n>_manual1.gif", s=SPLITS, n="12"
    ),
    "videos": paired("rgb/480p/<v>/<n>.jpg", "ids/480p/<v>/<n>.png", v="pqrstu", n="012"),
    "cities": paired(
        "left/<s>/<s><c>/<c>_<n>_left8bit.png",
        "fine/<s>/<s><c>/<c>_<n>_fine_labelIds.png",
        s=SPLITS,
        c="pqr",
        n=range(70),
    ),
    "a folder for each": paired("<c>/img.png", "<c>/truth.png", c="pqr"),
    "many with an ending": paired("cars/c<n>_01.jpg", "cut/c<n>_01_cut.gif", n=range(700)),
    "many beside": paired("c<n>.jpg", "c<n>_cut.png", n=range(700)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_of_any_name_stop_the_run_and_are_then_paired_or_left_out(tmp_path, layout):
    pairs = LAYOUTS[layout]
    first, *_, accepting = offered(drawn(tmp_path, pairs))
    assert "max_rejected" not in first
    assert masks_of(tmp_path, **first) == pairs
    assert masks_of(tmp_path, **accepting) == dict.fromkeys(pairs)


def test_each_of_two_kinds_of_masks_is_offered_for_all_splits(tmp_path):
    kinds = [paired("<s>/rgb/<n>.png", f"<s>/{name}/<n>.png", s=SPLITS, n="12") for name in "xy"]
    for pairs in kinds:
        drawn(tmp_path, pairs)
    assert [masks_of(tmp_path, **way) for way in offered(tmp_path)[:2]] == kinds


def test_masks_that_mirror_two_folders_are_offered_for_each(tmp_path):
    times = [paired(f"<s>/{name}/<n>.png", "<s>/diff/<n>.png", s=SPLITS, n="12") for name in "AB"]
    for pairs in times:
        drawn(tmp_path, pairs)
    assert [masks_of(tmp_path, **way) for way in offered(tmp_path)[:2]] == times


def test_masks_saved_as_jpeg_are_never_written_as_images(tmp_path):
    pairs = paired("polyps/<n>.jpg", "outlines/<n>.jpg", n="abc")
    [accepting] = offered(drawn(tmp_path, pairs, blocks(255).filter(ImageFilter.BoxBlur(1))))
    assert masks_of(tmp_path, **accepting).keys() == pairs.keys()


@pytest.mark.parametrize("values", [((0, 0, 200), (90, 0, 0)), (128, 255)])
def test_the_printed_command_numbers_colours_and_shades_in_a_zip(tmp_path, cli, values):
    folder = drawn(tmp_path / "in", paired("a/<n>.jpg", "b/<n>.png", n="123"), blocks(*values))
    (folder / "b/3.png").unlink()
    source = shutil.make_archive(str(folder), "zip", folder)
    stopped = cli("convert", source, tmp_path / "out")
    assert cli(*way_with("--class_masks", stopped.stderr)).returncode == 0
    masks = [pixels(record, CLASS_MASK)[..., 0] for record in read_records(tmp_path / "out")]
    assert np.array_equal(masks, [blocks(1, 2)] * 2)


def test_a_class_without_masks_is_written_and_repeated_stems_get_their_own_mask(tmp_path):
    files = saved(photo(), *(f"{each}/0.png" for each in ("train/good", "test/good")))
    for value, defect in enumerate(("dent", "hole"), start=1):
        files |= saved(photo(value), f"test/{defect}/0.png")
        files |= saved(blocks(value), f"truth/{defect}/0_mask.png")
    source = lay_out(tmp_path / "in", files)
    stats = convert(source, tmp_path / "out", class_masks=source / "truth")
    assert stats.splits["train"].count == 1 and "such as good" in " ".join(stats.warnings)
    records = by_name(read_records(tmp_path / "out", "test"))
    assert CLASS_MASK not in records["test/good/0.png"]
    assert pixels(records["test/dent/0.png"], CLASS_MASK).max() == 1
    assert pixels(records["test/hole/0.png"], CLASS_MASK).max() == 2


def numbered(**classes):
    files = {}
    for name, image in classes.items():
        files |= saved(image, *(f"{name}/{number}.png" for number in range(4)))
    return files


def digit(*values):
    return blocks(*values, size=(28, 28)).filter(ImageFilter.GaussianBlur(len(values) / 2))


ORDINARY = {
    "digits": numbered(one=digit(255), eight=digit(255, 200, 255)),
    "glyphs": numbered(p=blocks(255), q=blocks(255, 255, 255)),
    "sprites": numbered(p=blocks((9, 0, 0)), q=blocks((9, 0, 0), (0, 9, 0), (0, 0, 9))),
    "one plain class of many": numbered(p=blocks(9), **dict.fromkeys("qrst", photo())),
    "other sizes": numbered(logos=blocks(9, size=(50, 50)), photos=photo()),
    "faces": numbered(mask=photo(1), no_mask=photo(2)),
    "dark and light": numbered(low=photo().point(lambda value: value // 16), high=photo()),
    "boxes": saved(photo(), "pics/a.jpg")
    | saved(blocks(1), "parts/a.png")
    | {"Annotations/a.xml": voc_xml(("cat", 1, 1, 9, 9), size=SIZE)},
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_set_does_not_ask(tmp_path, kind):
    samples, _ = checked(lay_out(tmp_path, ORDINARY[kind]))
    assert samples.keys() == ({"pics/a.jpg"} if kind == "boxes" else ORDINARY[kind].keys())
