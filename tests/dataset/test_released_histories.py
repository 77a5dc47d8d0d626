"""Data sets that a release updated, appended to, cleaned or merged keep opening and updating."""

import pytest
from pyarrow import parquet

from beam_pipeline import open_dataset, update
from tests.support import released
from tests.support.annotated import lay_out
from tests.support.places import InBucket, OnDisk

pytestmark = pytest.mark.parametrize("name", released.HISTORIES)


def written(folder):
    """Returns each written image's split, source id and labels, as pyarrow reads the manifest."""
    rows = parquet.read_table(folder / "manifest").to_pylist()
    return {
        row["id"]: (row["split"], row["source_id"], row["labels"])
        for row in rows
        if row["status"] == "written"
    }


def test_it_opens_whole(name, cli):
    folder = released.DATA_SETS / name
    images = written(folder)
    assert cli("verify", folder, "--decode").stdout.startswith(f"OK: {len(images)} records")
    for split in {split for split, _, _ in images.values()}:
        ids = [example["id"] for example in open_dataset(folder, split, fields=["id", "image"])]
        assert sorted(ids) == sorted(i for i, row in images.items() if row[0] == split)


@pytest.mark.slow
def test_it_is_up_to_date_and_can_be_updated(name, fake_gcs, cli, tmp_path):
    bucket = InBucket(fake_gcs)
    command = released.relive(name, fake_gcs)
    if name == "1-copied":
        bucket.restore("first", OnDisk(released.DATA_SETS, None).files("1-original"))
    bucket.restore("out", files := OnDisk(released.DATA_SETS, None).files(name))
    assert "is up to date" in cli(*command).stderr
    assert bucket.files("out") == files

    update("gs://bucket/out", quality=50)
    updated = lay_out(tmp_path / "updated", bucket.files("out"))
    assert written(updated) == written(released.DATA_SETS / name)
