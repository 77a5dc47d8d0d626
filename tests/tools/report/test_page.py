import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import beam_pipeline
from beam_pipeline import storage
from tests.support import pages
from tests.support.images import draw_folders, encoded, photo, psnr, write
from tests.support.pages import having, section, text_of
from tests.support.planted import PLANTED, draw_planted
from tests.support.records import read_stats
from tests.support.stops import ways_on


def rows(table):
    return [text_of(row) for row in table.findall("tbody/tr")]


def test_each_split_and_class_has_a_sheet_of_its_own_images(faulty, report):
    sheets = pages.sheets(report(faulty))
    counts = {key: len(images) for key, images in sheets.items() if key[1] in ("cats", "dogs")}
    assert counts == {("train", "cats"): 10, ("train", "dogs"): 4, ("validation", "cats"): 5}
    for image in sheets["validation", "cats"]:
        assert image.get("alt").startswith("val/cats/")
        source = Image.open(faulty.parent / "in" / image.get("alt")).crop((8, 0, 56, 48))
        assert psnr(pages.picture(image.get("src")), source.resize((32, 32))) > 20


def test_balance_sizes_and_rejects(faulty, report):
    page = report(faulty)
    balance = rows(having(page, "balance")[0])
    assert {"3 cats 30 5 35", "4 dogs 4 0 4"} <= set(balance)
    assert "32–63 47" in text_of(section(page, "sources"))  # noqa: RUF001
    bars = [bar.get("title") for bar in section(page, "shards").iter("i") if bar.get("title")]
    assert bars == [f"{path.stat().st_size:,} bytes" for path in sorted(faulty.glob("*.tfrecord"))]
    rejects = text_of(section(page, "rejects"))
    assert "empty 1 image train/cats/empty.jpg the file has no bytes" in rejects
    assert "not_an_image 1 image train/cats/<script>alert(1).jpg" in rejects
    notices = text_of(having(page, "notices")[0])
    for expected in ("more than one split", "different labels", "imbalance", "no image of class"):
        assert expected in notices


def test_duplicates_stand_side_by_side(faulty, report):
    leak, conflict = having(section(report(faulty), "duplicates"), "card")
    assert "Leak across splits" in text_of(leak) and "Different labels" in text_of(conflict)
    assert [i.get("alt") for i in leak.iter("img")] == ["val/cats/leak.jpg", "train/cats/007.jpg"]
    for card, name in ((leak, "007.jpg"), (conflict, "011.jpg")):
        source = Image.open(faulty.parent / "in/train/cats" / name).crop((8, 0, 56, 48))
        for image in card.iter("img"):
            assert psnr(pages.picture(image.get("src")), source.resize((32, 32))) > 20


def test_duplicates_are_found_far_beyond_what_the_sheets_read(tmp_path, report):
    images = draw_folders(tmp_path / "in", {"": 1000}, size=(16, 16))
    for number in range(3):
        shutil.copy(images / f"00{number}.jpg", images / f"copy{number}.jpg")
    beam_pipeline.convert(images, tmp_path / "out", seed=5, num_shards=4)
    assert read_stats(tmp_path / "out")["bytes_out"] > 1e6
    thumbnails = list(
        section(report(tmp_path / "out", "--max_read", "400kB"), "duplicates").iter("img")
    )
    assert len(thumbnails) == 6
    for image in thumbnails:
        assert psnr(pages.picture(image.get("src")), Image.open(images / image.get("alt"))) > 45
    assert "was not found" in text_of(report(tmp_path / "out", "--max_read", "1kB"))


def test_suspects_come_first_with_copies_side_by_side(tmp_path, report):
    beam_pipeline.convert(draw_planted(tmp_path / "in"), tmp_path / "out")
    page = report(tmp_path / "out")
    # The one leak is a copy that was saved again, so no two files across splits are equal.
    assert "Leaks 1 across splits" in text_of(having(page, "tiles")[0])
    first = page.find(".//section[@id]")
    cases = [[image.get("alt") for image in case.iter("img")] for case in having(first, "case")]
    assert cases[0] == ["train/cats/leak.jpg", "valid/cats/0.jpg"]
    assert ["train/dogs/blank.jpg"] in cases and len(cases) == len(PLANTED)
    for image in first.iter("img"):
        shown, source = pages.picture(image.get("src")), tmp_path / "in" / image.get("alt")
        means = (np.mean(each) for each in (shown, Image.open(source).convert("RGB")))
        assert next(means) == pytest.approx(next(means), abs=3)
    assert "because of --max_read" in text_of(report(tmp_path / "out", "--max_read", "1kB"))


def test_quiet_and_json(faulty, tmp_path, cli):
    page = tmp_path / "page.html"

    quiet = cli("report", faulty, "--output", page, "--quiet")
    printed = json.loads(cli("report", faulty, "--output", page, "--json").stdout)
    inspected = cli("inspect", faulty, "--quiet")

    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")
    assert printed == {"output": str(page), "bytes": page.stat().st_size}
    assert (inspected.returncode, inspected.stdout) == (0, "")
    assert "Warning: " in inspected.stderr


def test_a_page_of_the_users_own_is_not_replaced(faulty, tmp_path, cli):
    folder = shutil.copytree(faulty, tmp_path / "copy")
    users_page = write(folder / "report.html", b"<title>My notes</title>")

    stopped = cli("report", folder)
    keep, replace = ways_on(stopped.stderr)

    assert (stopped.returncode, cli(*keep).returncode) == (1, 0)
    assert users_page.read_bytes() == b"<title>My notes</title>"
    assert (cli(*replace).returncode, cli("report", folder).returncode) == (0, 0)


def test_class_masks_have_a_legend(tmp_path, report):
    mask = np.zeros((48, 64), np.uint8)
    mask[:12], mask[12:18] = 1, 2
    write(tmp_path / "images/a.jpg", encoded(photo()))
    write(tmp_path / "masks/a.png", encoded(Image.fromarray(mask), "PNG"))
    options = {"class_masks": tmp_path / "masks", "class_names": "ground,sky,<b>"}
    beam_pipeline.convert(tmp_path / "images", tmp_path / "out", **options)
    page = report(tmp_path / "out")
    legend = [text_of(each) for each in page.find(".//*[@id='mask-legend']").iter("li")]
    assert legend == ["ground (0) 62.5%", "sky (1) 25.0%", "<b> (2) 12.5%"]
    assert list(pages.sheets(page)) == [("train", "With class masks")]


def test_users_text_stays_text(faulty, annotated, report):
    for folder in (faulty, annotated):
        page = report(folder)
        (script,) = page.iter("script")
        assert "alert" not in script.text and "<script>" in text_of(section(page, "pictures"))
        for name, value in (pair for element in page.iter() for pair in element.items()):
            assert not name.startswith("on")
            assert name not in ("src", "href") or value.startswith(("data:", "#"))
    assert set(pages.HOSTILE[:3]) <= {name for _, name in pages.sheets(report(faulty))}


def test_annotations_lie_where_the_source_has_them(annotated, report):
    page = report(annotated)
    figure = next(section(page, "pictures").iter("figure"))
    # 200x100 is padded to 200x200, and the shapes have 300 units a side.
    box = [float(figure.find(".//rect").get(name)) for name in ("x", "y", "width", "height")]
    assert box == [150, 105, 120, 90]
    assert figure.findtext(".//text") == "<script>"
    assert having(figure, "points")[0].get("d") == "M180 120h0M240 120h0"
    assert having(figure, "limbs")[0].get("d") == "M180 120L240 120"
    alpha = np.asarray(pages.picture(figure.find(".//image").get("href")).convert("RGBA"))[..., 3]
    assert alpha[80, 110] and not alpha[125, 175] and not alpha[80, 90]
    assert text_of(figure.find("figcaption")) == "A <b>grey</b> wall +1 Nothing much"
    assert [i.get("alt") for i in pages.sheets(page)["train", "No objects"]] == ["empty.png"]


def test_class_masks_are_drawn(tmp_path, report):
    draw_folders(tmp_path / "in", {"": 1})
    ids = np.zeros((48, 64), np.uint8)
    ids[:, 32:48], ids[:, 48:] = 1, 2
    write(tmp_path / "masks/000.png", encoded(Image.fromarray(ids), "PNG"))
    beam_pipeline.convert(tmp_path / "in", tmp_path / "out", class_masks=tmp_path / "masks")
    layer = np.asarray(pages.picture(report(tmp_path / "out").find(".//image").get("href")))
    background, first, second = layer[20, [10, 40, 60]].tolist()
    assert background[3] == 0 and first[3] and second[3] and first != second


def test_kaggle_layout_with_several_sizes_and_an_unlabelled_split(tmp_path, report, cli):
    images = draw_folders(tmp_path / "in", {"train/a": 2, "train/b": 3, "test": 4})
    output = tmp_path / "out"
    beam_pipeline.convert(images, output, image_size="24,400,170", layout="kaggle")
    page = report(output)
    counts = {key: len(each) for key, each in pages.sheets(page).items()}
    assert counts == {("train", "a"): 2, ("train", "b"): 3, ("test", "Unlabelled"): 4}
    assert "as stored at 170x170" in text_of(page)
    small = report(output, "--image_size", 24).find(".//img")
    assert pages.picture(small.get("src")).size == (24, 24)
    result = cli("report", output, "--image_size", 25)
    assert result.returncode == 2 and "only 24x24, 400x400, 170x170" in result.stderr


@pytest.mark.parametrize(("channels", "mode"), [(4, "RGBA"), (1, "L")])
def test_transparent_and_grey_images_with_no_labels(tmp_path, report, channels, mode):
    sprite = Image.new("RGBA", (16, 16))
    sprite.paste(photo(size=(8, 8)), (4, 4))
    write(tmp_path / "in/a.png", encoded(sprite, "PNG"))
    beam_pipeline.convert(tmp_path / "in", tmp_path / "out", channels=channels)
    page = report(tmp_path / "out")
    shown = pages.picture(page.find(".//img").get("src"))
    assert shown.mode == mode and section(page, "classes") is None
    assert channels == 1 or np.array_equal(shown.getchannel("A"), sprite.getchannel("A"))


def test_an_image_with_several_labels_is_on_each_sheet_that_needs_it(tmp_path, report):
    draw_folders(tmp_path / "in", {"": 2})
    table = write(tmp_path / "in/labels.csv", b"TRAIN,000.jpg,sea,sky\nTRAIN,001.jpg,land\n")
    beam_pipeline.convert(table, tmp_path / "out")
    page = report(tmp_path / "out")
    shown = {name: [i.get("alt") for i in each] for (_, name), each in pages.sheets(page).items()}
    assert shown == {"land": ["001.jpg"], "sea": ["000.jpg"], "sky": ["000.jpg"]}
    assert "sea, sky" in map(text_of, page.iter("figcaption"))


def test_many_folds_and_dropped_duplicates(tmp_path, report):
    images = draw_folders(tmp_path / "in", {"a": 45, "b": 15}, size=(16, 16))
    shutil.copy(images / "a/000.jpg", images / "a/copy.jpg")
    beam_pipeline.convert(images, tmp_path / "out", folds=15, duplicates="drop")
    page = report(tmp_path / "out")
    assert rows(having(page, "balance")[0]) == ["0 a 45", "1 b 15"]
    assert "12 of 15 splits are drawn" in text_of(page)
    assert [figure.find(".//img").get("alt") for figure in having(page, "dropped")] == [
        "a/copy.jpg"
    ]


def test_a_feature_set_lists_records(features, report):
    page = report(features)
    assert not list(page.iter("img")) and "2x3 float16" in text_of(page.find(".//header"))
    assert "val/cats/leak.jpg cats" in text_of(section(page, "pictures"))


def test_page_and_reading_are_bounded_for_millions_of_records(huge, report, monkeypatch):
    lengths, read = [], storage.read

    def counting(path, *span):
        data = read(path, *span)
        lengths.append(len(data) * path.endswith(".tfrecord"))
        return data

    monkeypatch.setattr(storage, "read", counting)
    monkeypatch.delattr(storage, "open_stream")
    page = report(huge)
    assert 0 < sum(lengths) <= 200e6 and (huge / "report.html").stat().st_size < 5e6
    assert len(pages.sheets(page)) == 120 and "880 more are left out" in text_of(page)
    assert len(rows(having(page, "balance")[1])) == 1000
    lengths.clear()
    assert "A larger --max_read" in text_of(report(huge, "--max_read", "1MB"))
    assert 0 < sum(lengths) <= 1e6


def test_in_a_bucket(faulty, fake_bucket, report, cli, tmp_path):
    local = report(faulty)
    folder = fake_bucket.upload(faulty, "records")
    fake_bucket.put("records/report.html", b"<title>Older: Shardwright report</title>")
    assert cli("report", folder).returncode == 0
    page = pages.parse(fake_bucket.get("records/report.html"))
    assert [i.attrib for i in page.iter("img")] == [i.attrib for i in local.iter("img")]
    assert cli("report", folder, "--output", tmp_path / "new/page.html").returncode == 0
    assert (tmp_path / "new/page.html").read_bytes() == fake_bucket.get("records/report.html")


def test_it_needs_neither_beam_nor_tensorflow(faulty):
    script = (
        "import sys; sys.modules.update(apache_beam=None, tensorflow=None, cykooz=None)\n"
        "from beam_pipeline.cli import run; run()"
    )
    subprocess.run([sys.executable, "-c", script, "report", faulty], check=True)


def test_clear_errors(faulty, tmp_path, cli):
    folder = Path(shutil.copytree(faulty, tmp_path / "copy", ignore=lambda *_: ["report.html"]))
    before = read_stats(folder)
    result = cli("report", folder, "--output", folder / "stats.json")
    assert result.returncode == 2 and read_stats(folder) == before
    shard = folder / before["shards"][0]["path"]
    whole = shard.read_bytes()
    for damaged in (whole[:500], whole[:100] + b"rot" + whole[103:]):
        shard.write_bytes(damaged)
        result = cli("report", folder)
        assert result.returncode == 1 and f"Error: {shard} " in result.stderr
    assert not (folder / "report.html").exists()
    assert "not a data set" in cli("report", tmp_path).stderr
