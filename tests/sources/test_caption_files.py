"""Captions in a file for each image, under whatever extension their author chose."""

import pytest

from beam_pipeline.stops import StopError
from tests.support.annotated import checked, images, lay_out, shown
from tests.support.containers import jpeg, pack

CAPTIONS = {"a": "A grey cat on a sofa.", "b": "1girl, solo, red hat"}
EXPECTED = {f"{stem}.jpg": (caption,) for stem, caption in CAPTIONS.items()}


def captioned(ending):
    return images(*EXPECTED) | {f"{stem}{ending}": text for stem, text in CAPTIONS.items()}


@pytest.mark.parametrize("ending", [".caption", ".CAP", ".captions", ".jpg.txt", ".jpg.caption"])
def test_usual_endings_need_no_flag(tmp_path, ending):
    samples, found = checked(lay_out(tmp_path, captioned(ending)))
    assert shown(samples, "captions") == EXPECTED
    assert not found.diagnostics.warnings


def test_an_image_keeps_the_captions_of_all_its_files(tmp_path):
    files = captioned(".caption") | {"a.txt": "cat, sofa", "b.txt": "hat"}
    samples, _ = checked(lay_out(tmp_path, files))
    assert samples["a.jpg"].captions == ("A grey cat on a sofa.", "cat, sofa")


@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ({}, ["10_fox", "5_red kite"]),
        ({"path_pattern": "img/{repeats}_{label}/*"}, ["fox", "red kite"]),
    ],
)
def test_folders_that_count_repeats(tmp_path, options, classes):
    files = {}
    for stem in ("img/10_fox/1", "img/5_red kite/1"):
        files |= images(f"{stem}.png") | {f"{stem}.caption": stem, f"{stem}.npz": b"PK\3\4\0"}
    samples, _ = checked(lay_out(tmp_path, files), **options)
    assert sorted((sample.labels, sample.captions) for sample in samples.values()) == [
        ((classes[0],), ("img/10_fox/1",)),
        ((classes[1],), ("img/5_red kite/1",)),
    ]


def test_files_named_after_the_whole_image_are_found_among_thousands(tmp_path):
    image = jpeg(0, (8, 8))
    files = {f"photo{number}.jpg": image for number in range(2000)}
    files |= {f"{name}.txt": f"This is {name}".encode() for name in files}
    samples, _ = checked(pack(tmp_path / "set.zip", files), tmp_path / "work")
    assert len(samples) == 2000
    assert all(sample.captions == (f"This is {name}",) for name, sample in samples.items())


def test_an_unknown_extension_is_asked_about(tmp_path):
    source = lay_out(tmp_path, captioned(".blurb") | {"a.npz": b"\xff\0", "b.npz": b"\xff\0"})
    with pytest.raises(StopError, match=r"(?s)\.blurb file.*2 captions.*input_format=captions"):
        checked(source)
    assert shown(checked(source, input_format="captions")[0], "captions") == EXPECTED
    assert len(checked(source, accept="unread_annotations")[0]) == 2


@pytest.mark.parametrize(
    ("ending", "content"),
    [
        (".xmp", "<x:xmpmeta xmlns:x='adobe:ns:meta/'/>"),
        (".md5", "d41d8cd98f00b204e9800998ecf8427e  a.jpg"),
        (".prj", 'GEOGCS["WGS 84"]'),
        (".jgw", "0.5\n0\n0\n-0.5\n100\n200"),
        (".npz", "PK\3\4\0 latents"),
    ],
)
def test_what_programs_keep_beside_images_is_no_caption(tmp_path, ending, content):
    files = images("cat/a.jpg", "dog/b.jpg") | {
        f"cat/a{ending}": content,
        f"dog/b{ending}": content,
    }
    samples, _ = checked(lay_out(tmp_path, files))
    assert shown(samples, "captions") == {"cat/a.jpg": (), "dog/b.jpg": ()}


@pytest.mark.parametrize(("image", "caption"), [("img", "cap"), ("image.jpg", "caption.txt")])
def test_an_unpacked_webdataset_does_not_lose_its_captions(tmp_path, image, caption):
    files = {}
    for key, text in CAPTIONS.items():
        files |= {f"{key}.{image}": jpeg(0), f"{key}.{caption}": text.encode()}
    with pytest.raises(StopError, match="pack the folder as a tar"):
        checked(lay_out(tmp_path / "loose", files))
    samples, _ = checked(pack(tmp_path / "set.tar", files), tmp_path / "work")
    assert sorted(shown(samples, "captions").values()) == sorted(EXPECTED.values())
