"""Storage goes away at each call of a small run in turn. The same run is then repeated."""

import itertools

import pytest

from beam_pipeline.dataset.framing import frame_payload
from beam_pipeline.dataset.layout import ShardLayout
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding.part_summary import Part
from beam_pipeline.errors import StorageError
from beam_pipeline.writing import commit, shards, staging
from beam_pipeline.writing.publish import publish_dataset
from beam_pipeline.writing.shards import Sharding
from tests.support.images import encoded, photo
from tests.support.parts import filled_with
from tests.support.places import prepared, visible

MINE = {"notes.txt": b"the user's own", "rejected/mine.txt": b"too"}


def check_promises(files, old, new, claim):
    shown = visible(files)
    assert shown.items() >= MINE.items()
    assert shown.items() <= old.items() or shown.items() <= new.items(), "partial, or mixed"
    if "stats.json" in shown:
        assert shown in (old, new)
    if claim not in files:
        assert shown == old


def plain_run(output, size, overwrite):
    """The steps of `WriteDataset` that touch the output, on made-up records and with no graph."""

    def describe(written):
        counts, splits = {"found": 4, "written": 4}, {"train": {"count": 4}}
        return Stats(classes=[], counts=counts, splits=splits, sizes={size: {}}, shards=written)

    def run():
        transaction = commit.begin(
            output, size, lambda last, _: None if last.fingerprint == size else "other", overwrite
        )
        if transaction.state != "to_do":
            return
        parts, staged = [], [transaction.stage("rejected/rejected-00000.jsonl", size.encode())]
        for unit in range(2):
            records = filled_with(
                [[frame_payload(f"{size} {unit} {n}".encode())] for n in range(2)]
            )
            path = transaction.parts.path_of(size, unit)
            parts.append(
                Part.of(path, ("train", unit), transaction.parts.ensure(path, 1, records)[0])
            )
        for plan in shards.plan_shards(
            "train", parts, Sharding(ShardLayout("standard", (size,)), 2, 1)
        ):
            staged += staging.stage_shard(transaction, plan)
        publish_dataset(transaction, staged, describe)

    return run


def graph_run(output, size, overwrite):
    options = {"input": output.removesuffix("out") + "in", "output": output, "max_rejected": 1}
    return prepared(**options, image_size=size, num_shards=2, overwrite=overwrite)


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True], ids=["first run", "overwrite"])
def test_publishing_fails_at_each_call(place, overwrite):
    # The mock of S3 is ten times slower than the others.
    step = 5 if place.url.startswith("s3:") else 1
    assert faults_survived(place, overwrite, plain_run, itertools.count(0, step)) > 30 // step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "overwrite"), [("disk", True), ("bucket", False)], indirect=["place"]
)
def test_the_whole_graph_fails_at_each_early_call_and_at_some_later(place, overwrite):
    """The early calls list and read the input. The later ones publish, as in the test above."""
    for name in ("cat/a.jpg", "dog/b.jpg"):
        place.put(f"in/{name}", encoded(photo(len(name) + ord(name[0]))))
    place.put("in/dog/bad.jpg", b"bad")
    calls = itertools.chain(range(0, 16, 1 + overwrite), itertools.count(16, 19))
    assert faults_survived(place, overwrite, graph_run, calls) > 9


def faults_survived(place, overwrite, make_run, calls):
    convert = make_run(f"{place.url}/out", "16x16", overwrite)
    place.restore("out", MINE)
    convert()
    new = visible(place.files("out"))
    place.restore("out", MINE)
    if overwrite:
        make_run(f"{place.url}/out", "24x24", False)()
    return survived(place, convert, place.files("out"), new, calls)


def survived(place, convert, before, new, calls):
    count, claim = 0, f"_commits/{1 + ('_commits/1.json' in before)}.json"
    for call in calls:
        place.restore("out", before)
        failed = place.fail_from(call)
        try:
            convert()
        except StorageError as error:
            assert place.url in error.message
        else:
            assert visible(place.files("out")) == new, "only cleaning up may fail quietly"
        place.fail_from(None)
        if not failed:
            break
        count += 1
        check_promises(place.files("out"), visible(before), new, claim)
        convert()
        after = place.files("out")
        assert visible(after) == new, call
        assert not [name for name in after if name.startswith("_work")], call
    print(f"{count} faults injected")
    return count


@pytest.mark.parametrize(
    ("place", "append", "step"),
    [
        pytest.param("disk", True, 19, marks=pytest.mark.slow),
        pytest.param("disk", False, 11, marks=pytest.mark.slow),
        pytest.param("bucket", True, 11, marks=pytest.mark.slow),
    ],
    indirect=["place"],
)
def test_an_update_in_place_fails_at_calls_throughout(place, append, step):
    for number in range(8):
        place.put(f"in/{'ab'[number % 2]}/{number}.jpg", encoded(photo(number)))
    paths = {"input": f"{place.url}/in", "output": f"{place.url}/out"}
    options = paths | {"splits": "train:0.75,test:0.25", "num_shards": 2}
    place.restore("out", MINE)
    prepared(**options)()
    before = place.files("out")
    place.put("in/c/new.jpg", encoded(photo(9)))
    update = prepared(**options, base=paths["output"], append=append)
    update()
    new = visible(place.files("out"))
    assert new != visible(before)
    assert survived(place, update, before, new, itertools.count(0, step)) > 4
