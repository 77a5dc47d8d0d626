import contextlib
import functools
import os

import pytest

from beam_pipeline import ShardwrightError, convert
from beam_pipeline.encoding import encoder, pool, units
from beam_pipeline.errors import OutputError
from beam_pipeline.writing import commit, staging, transaction
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.places import visible
from tests.support.records import published

SHARD = "train-00000-of-00001.tfrecord"


@pytest.fixture
def into(place):
    for number in range(5):
        place.put(f"in/cat/{number}.jpg", encoded(photo(number % 4)))
    return lambda output, **options: convert(f"{place.url}/in", f"{place.url}/{output}", **options)


@pytest.mark.slow
def test_another_data_set_needs_overwrite_and_leaves_no_old_file(place, into):
    into("expected", image_size=16)
    into("out", image_size="16,24", index=True, num_shards=2)
    place.put("out/16x16/mine.txt", b"mine")
    before = place.files("out")
    with pytest.raises(OutputError, match="--overwrite"):
        into("out", image_size=16)
    assert place.files("out") == before
    into("out", image_size=16, overwrite=True)
    assert visible(place.files("out")) == visible(place.files("expected")) | {
        "16x16/mine.txt": b"mine"
    }


@pytest.mark.parametrize("name", ["old.tfrecord", "224x224/a.tfrec", "stats.json", "features.json"])
def test_files_that_the_tool_did_not_write_stop_the_run(tmp_path, name):
    write(tmp_path / "out" / name, b"theirs")
    with pytest.raises(OutputError, match=name):
        convert(draw_folders(tmp_path / "in", {"": 1}), tmp_path / "out", overwrite=True)
    assert published(tmp_path / "out") == {name: b"theirs"}


@pytest.mark.slow
def test_the_same_data_set_is_up_to_date_or_is_repaired(tmp_path, cli):
    out = tmp_path / "out"
    command = "convert", "--input", draw_folders(tmp_path / "in", {"cat": 3}), "--output", out
    cli(*command)
    expected, inode = published(out), os.stat(out / SHARD).st_ino
    for flags in ([], ["--overwrite", "--workers=1"]):
        result = cli(*command, *flags)
        assert (result.returncode, "up to date" in result.stderr) == (0, True)
    assert os.stat(out / SHARD).st_ino == inode

    (out / SHARD).unlink()
    assert (cli(*command).returncode, published(out)) == (0, expected)
    write(out / SHARD, expected[SHARD][::-1])
    assert (cli(*command, "--overwrite").returncode, published(out)) == (0, expected)
    write(out / "stats.json", b"{}")
    assert "was changed" in cli(*command).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "step"),
    [(pool, "encode_unit"), (staging, "stage_shard"), (commit, "publish")],
)
def test_of_two_runs_one_wins_and_the_other_says_so(place, into, monkeypatch, module, step):
    into("expected", image_size=24)
    original = getattr(module, step)

    def after_the_rival(*arguments, **named):
        monkeypatch.setattr(module, step, original)
        into("out", image_size=24)
        return original(*arguments, **named)

    monkeypatch.setattr(module, step, after_the_rival)
    with pytest.raises(OutputError, match="Another run"):
        into("out", image_size=16, overwrite=True)
    assert visible(place.files("out")) == visible(place.files("expected"))


@pytest.mark.slow
def test_every_bundle_run_twice(place, into):
    options = {"splits": "train:0.6,test:0.4", "duplicates": "drop", "num_shards": 2, "limit": 9}
    into("expected", **options)
    into("out", beam_args=["--direct_runner_bundle_repeat=1"], **options)
    assert visible(place.files("out")) == visible(place.files("expected"))


@pytest.mark.slow
def test_each_task_replayed_after_a_later_run_has_published(place, into, monkeypatch):
    tasks = []

    def record(owner, name, replay=None):
        original = getattr(owner, name)

        def recording(*arguments, **named):
            tasks.append((functools.partial(replay or original, **named), arguments))
            return original(*arguments, **named)

        patch.setattr(owner, name, recording)

    def encode_again(_, context, *arguments):
        with contextlib.closing(encoder.Encoder(context.spec, 1)) as fresh:
            units.encode_unit(fresh, context, *arguments)

    with monkeypatch.context() as patch:
        record(pool, "encode_unit", encode_again)
        for owner, name in [
            (staging, "stage_shard"),
            (transaction.Transaction, "stage"),
            (commit, "begin"),
        ]:
            record(owner, name)
        # A late task may also wake up in the middle of publishing.
        for name in ("publish", "_finish", "_clear", "_clean_up"):
            record(commit, name)
        into("out", image_size=16, num_shards=3)
        into("out", image_size=20, num_shards=2, overwrite=True)
    into("out", image_size=24, num_shards=2, overwrite=True)
    expected = visible(place.files("out"))

    assert len(tasks) > 25
    for task, arguments in tasks + tasks[::-1]:
        with contextlib.suppress(ShardwrightError):
            task(*arguments)
        assert visible(place.files("out")) == expected, task
