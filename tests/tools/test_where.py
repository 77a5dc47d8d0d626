"""`--where` on inspect, report and extract selects the images that the input's table says."""

import json
import shlex

import numpy as np
import pytest
from PIL import Image

from beam_pipeline import convert, update
from beam_pipeline.tools.report.view import cut_pages
from tests.support import pages, released
from tests.support.images import draw_folders, psnr, write
from tests.support.records import name_of, read_records, read_stats

# Every fifth image has no score.
SCORES = {f"{number:03d}.jpg": number % 7 + 0.5 if number % 5 else None for number in range(24)}
HIGH = {name for name, score in SCORES.items() if score and score > 3}
VALIDATION = set(list(SCORES)[::3])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A data set of two sizes, with a rejected image and a removed one that both score high."""
    root = tmp_path_factory.mktemp("where")
    images = draw_folders(root / "in", {"": len(SCORES) + 1})
    write(images / "empty.jpg", b"")
    lines = ["file,label,split,score,note", "empty.jpg,cat,train,9,"]
    for name, score in SCORES.items():
        split = "validation" if name in VALIDATION else "train"
        lines.append(f"{name},cat,{split},{score or ''},<script>\x1b[31m")
    table = write(images / "table.csv", "\n".join([*lines, "024.jpg,cat,train,9,"]).encode())
    convert(table, root / "out", keep_columns="score,note", image_size="16,32", num_shards=2)
    (images / "024.jpg").unlink()
    table.write_text("\n".join(lines))
    update(root / "out")
    return root / "out"


def result_of(cli, *arguments):
    result = cli(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def drawn_ids(path):
    return [image.get("alt") for image in pages.parse(path.read_bytes()).iter("img")]


def test_inspect_counts_the_written_matches_and_lists_the_first(folder, cli):
    found = result_of(cli, "inspect", folder, "--where", "score > 3", "--records", 100)
    assert (found["count"], found["total"]) == (len(HIGH), 24)
    assert found["splits"] == {
        "train": len(HIGH - VALIDATION),
        "validation": len(HIGH & VALIDATION),
    }
    assert {row["id"]: row["score"] for row in found["rows"]} == {n: SCORES[n] for n in HIGH}

    printed = cli(
        "inspect", folder, "--where", "score IS NULL AND note != ''", "--records", 2
    ).stdout
    assert "Matches: 5 of 24 images" in printed and "And 3 more" in printed
    assert printed.count("NULL") == 2 and "\x1b" not in printed


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("status = 'rejected'", ["empty.jpg"]),
        ("status = 'removed'", ["024.jpg"]),
        ("score > 8", []),
    ],
)
def test_inspect_lists_left_out_images_only_if_asked_about_them(folder, cli, where, ids):
    assert [row["id"] for row in result_of(cli, "inspect", folder, "--where", where)["rows"]] == ids


def test_report_draws_exactly_the_matches(folder, cli, tmp_path):
    where = "score > 3 AND note != '</code><img src=x>'"
    result = result_of(cli, "report", folder, "--where", where, "--output", tmp_path / "a.html")
    page = pages.parse((tmp_path / "a.html").read_bytes())

    assert (result["count"], result["page"], result["pages"]) == (len(HIGH), 1, 1)
    assert sorted(drawn_ids(tmp_path / "a.html")) == sorted(HIGH)
    assert page.findtext(".//*[@id='condition']/code") == where
    assert len(list(page.iter("script"))) == 1
    assert f"where={where!r}" in pages.text_of(pages.section(page, "load"))
    for figure in page.iter("figure"):
        image = figure.find(".//img")
        source = Image.open(folder.parent / "in" / image.get("alt")).crop((8, 0, 56, 48))
        assert psnr(pages.picture(image.get("src")), source.resize((32, 32))) > 20
        assert f"cat note <script>\\x1b[31m score {SCORES[image.get('alt')]}" == pages.text_of(
            figure
        )


def test_the_printed_commands_page_through_every_match_once(
    folder, cli, tmp_path, fake_gcs, fake_bucket, monkeypatch
):
    url = fake_bucket.upload(folder, "records")
    served = pages.count_served(fake_gcs, monkeypatch)
    output = tmp_path / "page.html"
    arguments = ["report", url, "--where", "score > 3", "--max_read", "6kB", "--output", output]
    ids_by_page = []
    while arguments:
        served.clear()
        printed = cli(*arguments).stdout
        ids_by_page.append(drawn_ids(output))
        assert 0 < sum(served) <= 6000
        arguments = shlex.split(printed.partition("For the next page: shardwright ")[2])
        assert ("--page" in output.read_text().partition("<body>")[2]) == bool(arguments)
    assert len(ids_by_page) > 1
    assert sorted(name for ids in ids_by_page for name in ids) == sorted(HIGH)


def test_pages_are_as_full_as_both_limits_allow():
    rng = np.random.default_rng(0)
    for _ in range(200):
        lengths = rng.integers(1, 30, rng.integers(1, 40))
        most_images, most_bytes = rng.integers(1, [10, 100])
        cut = cut_pages(lengths, most_images, most_bytes)
        assert [index for page in cut for index in page] == list(range(len(lengths)))
        for page in cut:
            assert len(page) == 1 or (
                len(page) <= most_images and lengths[page].sum() <= most_bytes
            )
        for page in cut[:-1]:
            assert (
                len(page) == most_images or lengths[page.start : page.stop + 1].sum() > most_bytes
            )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], HIGH),
        (["--split", "val"], HIGH & VALIDATION),
        (["--ids", "001.jpg,003.jpg,004.jpg"], {"003.jpg", "004.jpg"}),
    ],
)
def test_extract_writes_what_passes_every_flag(folder, cli, tmp_path, flags, expected):
    result = result_of(cli, "extract", folder, "--where", "score > 3", "--output", tmp_path, *flags)
    assert {path.name for path in tmp_path.rglob("*.jpg")} == expected
    assert result["images"] == len(expected)


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["folders", "coco"])
def test_a_target_is_shown_and_converts_back(folder, cli, tmp_path, output_format):
    made, page, files = tmp_path / "made", tmp_path / "page.html", tmp_path / "files"
    convert(folder.parent / "in/table.csv", made, target_column="score")
    result_of(cli, "report", made, "--where", "id = '001.jpg'", "--output", page)
    flags = ["--where", "score > 3", "--format", output_format, "--output", files]
    _, *command = shlex.split(result_of(cli, "extract", made, *flags)["convert_back"])
    command[command.index("NEW")] = tmp_path / "back"
    result_of(cli, *command)

    assert "Target: the column score" in cli("inspect", tmp_path / "back").stdout
    assert list(map(pages.text_of, pages.parse(page.read_bytes()).iter("figure"))) == ["score 1.5"]
    records = read_records(tmp_path / "back", "validation")
    targets = {name_of(each)[-7:]: each["image/column/score"][0] for each in records}
    assert targets == {name: SCORES[name] for name in HIGH & VALIDATION}


@pytest.mark.slow
def test_a_view_in_kaggles_layout_verifies_without_its_columns(folder, cli, tmp_path):
    convert(folder, tmp_path / "made", where="score > 3", layout="kaggle", image_size=16)
    assert result_of(cli, "verify", tmp_path / "made")["records"] == len(HIGH)


@pytest.mark.parametrize("name", ["1", "1-sizes", "2", "2-appended", "2-array_record"])
def test_a_released_set(name, cli, tmp_path):
    old = released.DATA_SETS / name
    where = ["--where", "list_contains(labels, 'cat')"]
    count = sum(split["class_counts"]["cat"] for split in read_stats(old)["splits"].values())
    result_of(cli, "report", old, *where, "--output", tmp_path / "page.html")
    assert ["cat/" in image_id for image_id in drawn_ids(tmp_path / "page.html")] == [True] * count
    assert result_of(cli, "extract", old, *where, "--output", tmp_path / "files")["images"] == count


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["inspect", "--where=scor > 3"], 2, "columns are note, score, id"),
        (["inspect", "--where=true", "--id=001.jpg"], 2, "only one"),
        (["report", "--where="], 2, "columns are"),
        (["report", "--where=score > 8"], 1, "No image"),
        (["report", "--where=true", "--page=2"], 2, "fill 1 page"),
        (["report", "--page=2"], 2, "needs --where"),
        (["report", "--where=true", "--features=other"], 2, "shardwright audit"),
        (["audit", "--where=score > 8"], 1, "No image"),
        (["extract", "--where=score > 8", "--output=files"], 1, "No image"),
        (["extract", "--where=score > 3", "--ids=001.jpg", "--output=files"], 1, "--ids select"),
    ],
    ids=str,
)
def test_a_clear_error_and_no_output(
    folder, cli, tmp_path, monkeypatch, arguments, status, message
):
    monkeypatch.chdir(tmp_path)
    result = cli(arguments[0], folder, *arguments[1:])
    assert result.returncode == status and message in result.stderr
    assert not list(tmp_path.iterdir()) and not (folder / "report.html").exists()
