"""Storage goes away at each call of an `attach` in turn. The same command is then repeated."""

import itertools
import json

import pytest

from beam_pipeline import attach, convert
from beam_pipeline.errors import ShardwrightError, StorageError
from tests.support.images import encoded, photo
from tests.support.places import visible


def listed_files(files):
    """The data set as a reader finds it: without the files of values that no list names."""
    columns = json.loads(files.get("attached.json", '{"columns": {}}'))["columns"]
    listed = [file["path"] for column in columns.values() for file in column["files"]]
    others = [name for name in visible(files) if not name.startswith("attached/")]
    return {name: files[name] for name in [*others, *listed]}


@pytest.mark.slow
@pytest.mark.parametrize("action", ["table", "remove"])
def test_a_reader_finds_the_old_columns_or_the_new(place, action):
    folder = f"{place.url}/out"
    table = f"{place.url}/table.csv"
    for number in range(2):
        place.put(f"in/a/{number}.jpg", encoded(photo(number)))
    convert(f"{place.url}/in", folder, image_size=8, workers=1)
    place.put("table.csv", b"id,score\na/0.jpg,1\n")
    attach(folder, table=table)
    place.put("table.csv", b"id,score\na/0.jpg,2\na/1.jpg,3\n")
    options = {"table": table} if action == "table" else {"remove": "score"}
    before = place.files("out")
    attach(folder, **options)
    new = visible(place.files("out"))

    # The calls that come before the first write only read. The mock of S3 is slow.
    first = {"table": 24, "remove": 0}[action]
    step = {"s3": 23, "gs": 7}.get(place.url[:2], 1)
    states = set()
    for call in itertools.count(first, step):
        place.restore("out", before)
        failed = place.fail_from(call)
        try:
            attach(folder, **options)
        except StorageError as error:
            assert place.url in error.message
        place.fail_from(None)
        shown = listed_files(place.files("out"))
        assert shown in (visible(before), new), call
        states.add(shown == new)
        if not failed:
            break
        try:
            attach(folder, **options)
        except ShardwrightError as error:
            assert shown == new
            assert "no attached column" in error.message
        assert visible(place.files("out")) == new, call
    assert states == {False, True}
