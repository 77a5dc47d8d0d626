"""A store that refuses to publish a file loses no data set, and never blocks a folder forever."""

import pytest

from beam_pipeline import storage
from beam_pipeline.errors import OutputError, StorageError
from beam_pipeline.writing import commit
from tests.reliability.test_every_call import MINE, plain_run
from tests.support.images import draw_folders
from tests.support.places import visible


@pytest.fixture
def refused(monkeypatch):
    """Gives a list of suffixes. Storage refuses to promote a file to a name that has one."""
    endings, promote = [], storage.promote

    def refusing(source, target):
        if target.endswith(tuple(endings)):
            raise StorageError(f"Cannot write {target}: the store refuses.")
        promote(source, target)

    monkeypatch.setattr(storage, "promote", refusing)
    return endings


def files_of_a_run(place, size):
    place.restore("expected", MINE)
    plain_run(f"{place.url}/expected", size, overwrite=False)()
    return visible(place.files("expected"))


@pytest.fixture
def half_published(place, refused):
    """A folder whose first data set is gone, and whose second lacks a shard that is refused."""
    output = f"{place.url}/out"
    place.restore("out", MINE)
    plain_run(output, "24x24", overwrite=False)()
    refused.append("out/train-00001-of-00002.tfrecord")
    with pytest.raises(StorageError, match=r"(?s)the store refuses.*safe in .*--overwrite"):
        plain_run(output, "16x16", overwrite=True)()
    assert "train-00000-of-00002.tfrecord" in place.files("out")
    return output


@pytest.mark.parametrize("action", ["copy", "delete"])
@pytest.mark.parametrize("place", ["bucket"], indirect=True)
def test_a_bucket_that_cannot_publish_keeps_the_old_data_set(place, fake_gcs, action):
    output = f"{place.url}/out"
    plain_run(output, "24x24", overwrite=False)()
    before = visible(place.files("out"))

    def fault(request):
        # The commit record is small enough for any store.
        return 400 if request.action == action and "_commits" not in request.name else None

    fake_gcs.fault = fault
    with pytest.raises(StorageError):
        plain_run(output, "16x16", overwrite=True)()

    assert visible(place.files("out")) == before
    assert "_commits/2.json" not in place.files("out")


def test_the_same_run_finishes_once_the_cause_is_gone(place, refused, half_published):
    stuck = place.files("out")
    for size, overwrite in [("16x16", True), ("32x32", False)]:
        with pytest.raises(StorageError, match="the store refuses"):
            plain_run(half_published, size, overwrite)()
        assert place.files("out") == stuck

    refused.clear()
    plain_run(half_published, "16x16", overwrite=True)()

    assert visible(place.files("out")) == files_of_a_run(place, "16x16")
    assert "_commits/3.json" not in place.files("out")


def test_another_data_set_replaces_one_that_cannot_finish(
    place, refused, half_published, monkeypatch
):
    stuck, claim = place.files("out"), commit._claim
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(commit, "publish", lambda *_: 1 / 0)
        plain_run(half_published, "32x32", overwrite=True)()
    assert place.files("out").items() >= stuck.items(), "nothing is given up before the claim"

    def claim_and_wake_the_earlier_run(*arguments):
        earlier = commit.commits.last(half_published)
        won = claim(*arguments)
        refused.clear()
        for file in earlier.files:
            if file.name not in place.files("out"):
                with pytest.raises(StorageError):
                    commit._publish_file(half_published, file, is_name_taken=False)
        return won

    with monkeypatch.context() as patch:
        patch.setattr(commit, "_claim", claim_and_wake_the_earlier_run)
        plain_run(half_published, "32x32", overwrite=True)()

    after = place.files("out")
    assert visible(after) == files_of_a_run(place, "32x32")
    assert not [name for name in after if name.startswith("_work")]


def test_deleting_the_work_folder_gives_the_data_set_up(place, refused, half_published):
    left = {name: data for name, data in place.files("out").items() if "_work/" not in name}
    place.restore("out", left)
    refused.clear()

    plain_run(half_published, "16x16", overwrite=False)()

    assert visible(place.files("out")) == files_of_a_run(place, "16x16")


def test_the_advice_works_on_the_command_line(cli, tmp_path, refused):
    command = "convert", draw_folders(tmp_path / "in", {"cat": 2, "dog": 2}), tmp_path / "out"
    refused.append("00001-of-00002.tfrecord")

    assert "other options and --overwrite" in cli(*command, "--num_shards=2").stderr
    done = cli(*command, "--num_shards=1", "--overwrite")

    assert done.returncode == 0, done.stderr
    assert cli("verify", tmp_path / "out").stdout.startswith("OK: 4 records in 1 shard")


@pytest.mark.parametrize("place", ["disk"], indirect=True)
def test_a_file_in_the_place_of_a_folder_is_refused_before_the_claim(place):
    place.put("out/rejected", b"the user's own")

    with pytest.raises(OutputError, match="holds rejected"):
        plain_run(f"{place.url}/out", "16x16", overwrite=True)()

    assert "_commits/1.json" not in place.files("out")
