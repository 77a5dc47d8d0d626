"""Every id survives the CSV files that we write, and a list leaves out only what it names."""

import random

from beam_pipeline import convert
from beam_pipeline.sources.formats.id_lists import read_ids
from beam_pipeline.storage.csv_file import write_csv
from tests.support.annotated import lay_out
from tests.support.records import read_manifest
from tests.support.stops import way_with
from tests.support.versions import jpeg


def test_any_id_is_read_as_it_was_written(tmp_path):
    rng = random.Random(0)
    letters = [*" \r\n\t'\"=+-@,;|1é", "id"]
    drawn = ("".join(rng.choices(letters, k=rng.randint(1, 5))) for _ in range(3000))
    ids = sorted({name for name in drawn if name.strip()})
    path = str(tmp_path / "suspects.csv")
    write_csv(path, [["id", "issue"], *([name, "dark"] for name in ids)])
    assert read_ids(path) == ids


def test_spaces_count_only_where_an_image_has_them(tmp_path):
    names = [" 1.jpg", "1.jpg", "2.jpg", "'=3.jpg", "=3.jpg", "4\r.jpg", "4\n.jpg"]
    source = lay_out(tmp_path / "in", {name: jpeg(n) for n, name in enumerate(names)})
    listed = [" 1.jpg", " 2.jpg ", "'=3.jpg", "4\r.jpg"]
    write_csv(str(tmp_path / "out.csv"), [["id"], *([name] for name in listed)])

    convert(source, tmp_path / "out", exclude=tmp_path / "out.csv")

    rows = read_manifest(tmp_path / "out")
    written = {name for name, row in rows.items() if row["status"] == "written"}
    assert written == {"1.jpg", "=3.jpg", "4\n.jpg"}


def test_a_new_list_that_matches_nothing_stops(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out(".", {"in/a/1.jpg": jpeg(1), "in/b/2.jpg": jpeg(2), "out.txt": "in/a/1.jpg\n"})

    stopped = cli("convert", "in", "out", "--exclude", "out.txt")

    assert stopped.returncode == 1 and "The nearest is a/1.jpg" in stopped.stderr
    assert not (tmp_path / "out/stats.json").exists()
    assert cli(*way_with("unmatched_ids", stopped.stderr)).returncode == 0


def test_deleting_the_excluded_files_interrupts_no_update(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out(".", {"in/1.jpg": jpeg(1), "in/2.jpg": jpeg(2), "out.txt": "1.jpg\n"})
    convert("in", "out", exclude="out.txt")
    (tmp_path / "in/1.jpg").unlink()
    assert cli("update", "out").returncode == 0
