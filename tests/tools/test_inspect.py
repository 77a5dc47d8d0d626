import json
import shutil
import subprocess
import sys

import pytest

import beam_pipeline
from tests.support import pages, released
from tests.support.images import draw_folders
from tests.support.records import name_of, read_records, read_stats


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("inspect")
    counts = {"train/cats": 100, "train/\x1b[31m[red]dogs": 50, "val/cats": 1}
    beam_pipeline.convert(draw_folders(root / "in", counts), root / "out", num_shards=1)
    return root / "out"


def lines(result):
    assert result.returncode == 0, result.stderr
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_prints_the_first_records_of_each_split(folder, cli):
    printed = lines(cli("inspect", folder))
    records = [line.split()[:2] for line in printed if ", 64x48, " in line]
    expected = [["train", name_of(r)] for r in read_records(folder, "train")[:4]]
    expected = [[split, name.replace("\x1b", "\\x1b")] for split, name in expected]
    assert records == [*expected, ["validation", "val/cats/000.jpg"]]
    assert {"1 cats 100 1", "image/width int64 64 151"} <= set(printed)
    assert "\x1b" not in "".join(printed)


@pytest.mark.parametrize("count", [0, 20])
def test_records_flag(folder, cli, count):
    assert (
        sum(", 64x48, " in line for line in lines(cli("inspect", folder, "--records", count)))
        == count
    )


def test_json_is_stats_json(folder, cli):
    assert json.loads(cli("inspect", folder, "--json").stdout) == read_stats(folder)


def test_prints_the_version(folder, cli):
    assert f"Version: {read_stats(folder)['version']}" in lines(cli("inspect", folder))


def test_computes_the_version_of_a_released_set_only_if_it_is_small(cli, monkeypatch):
    old = released.DATA_SETS / "2"
    version = beam_pipeline.open_dataset(old).version
    assert f"Version: {version}" in lines(cli("inspect", old))
    assert json.loads(cli("inspect", old, "--json").stdout)["version"] == version
    monkeypatch.setattr("beam_pipeline.cli.inspect._MOST_BYTES_FOR_A_VERSION", 100)
    assert "Version: not stored" in cli("inspect", old).stdout


def test_objects_and_captions(tmp_path, cli):
    beam_pipeline.convert(pages.draw_coco(tmp_path / "in"), tmp_path / "out")
    printed = lines(cli("inspect", tmp_path / "out"))
    assert {"1 <script>", '"A <b>grey</b> wall" and 1 more'} <= set(printed)


def test_kaggle_layout(tmp_path, cli):
    images = draw_folders(tmp_path / "in", {"roses": 1})
    beam_pipeline.convert(images, tmp_path / "out", image_size=8, layout="kaggle")
    assert "train roses/000.jpg roses, " in "\n".join(lines(cli("inspect", tmp_path / "out")))


def test_reads_a_small_range_from_a_bucket(folder, fake_gcs, fake_bucket, cli, monkeypatch):
    url, served = fake_bucket.upload(folder, "records"), pages.count_served(fake_gcs, monkeypatch)
    assert sum(", 64x48, " in line for line in lines(cli("inspect", url))) == 5
    assert len(served) == 2 and sum(served) < read_stats(folder)["bytes_out"] / 15


def test_without_its_shards_it_still_prints_the_summary(folder, tmp_path, cli):
    shutil.copy(folder / "stats.json", tmp_path)
    printed = "\n".join(lines(cli("inspect", tmp_path)))
    assert "Written: 151 of 151" in printed and "no record is shown. Cannot read" in printed


def test_imports_nothing_heavy(folder):
    script = (
        "import sys; sys.modules.update(numpy=None, PIL=None, apache_beam=None, tensorflow=None)\n"
        "from beam_pipeline.cli import run; run()"
    )
    subprocess.run([sys.executable, "-c", script, "inspect", folder], check=True)
