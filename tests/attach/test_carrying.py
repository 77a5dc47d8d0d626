"""A new version of a data set keeps the values of unchanged images, and never a stale one."""

import random
import shutil

import pandas as pd
import pyarrow as pa
import pytest

from beam_pipeline import ShardwrightError, attach, convert, update
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.tools.verify import find_problems
from beam_pipeline.writing import summary, value_files
from beam_pipeline.writing.attach import begin
from tests.support import golden, released
from tests.support.attached import attach_values, source_of, stored_values
from tests.support.images import write
from tests.support.places import InBucket
from tests.support.versions import jpeg

IDS = [f"cats/{n:03d}.jpg" for n in range(6)] + [f"dogs/{n:03d}.jpg" for n in range(4)]
NUMBERS = {name: number for number, name in enumerate(IDS)}


def attach_as_table(folder, name, values):
    path = folder.parent / "table.csv"
    pd.DataFrame({"id": values.keys(), name: values.values()}).to_csv(path)
    attach(folder, table=path)


def is_sound(folder):
    return find_problems(str(folder), read_stats(str(folder))) == []


def commit_count(folder):
    return len(list((folder / "_commits").iterdir()))


def test_each_kind_of_change(tmp_path, caplog):
    photos = tmp_path / "photos"
    folder = tmp_path / "records"
    seeds = {"a/same": 0, "a/edited": 1, "a/renamed": 2, "a/relabelled": 3, "b/gone": 4}
    seeds |= {"b/twin1": 5, "b/twin2": 5}
    for name, seed in seeds.items():
        write(photos / f"{name}.jpg", jpeg(seed))
    convert(photos, folder, image_size=8, workers=1)
    by_content = {f"{name}.jpg": seed for name, seed in seeds.items()}
    attach_values(folder, {"pixels": by_content}, source_of("pixels"))
    attach_values(folder, {"loss": by_content}, source_of("loss", inputs=["labels"]))
    attach_as_table(folder, "row", {f"{name}.jpg": row for row, name in enumerate(seeds)})

    convert(photos, folder, image_size=8, workers=1)
    update(folder, workers=1)
    assert commit_count(folder) == 4

    write(photos / "a/edited.jpg", jpeg(6))
    write(photos / "a/copy.jpg", jpeg(0))
    (photos / "b/gone.jpg").unlink()
    (photos / "a/renamed.jpg").rename(photos / "a/new.jpg")
    (photos / "a/relabelled.jpg").rename(photos / "b/relabelled.jpg")
    (photos / "b/twin2.jpg").rename(photos / "b/twin3.jpg")
    update(folder, workers=1, accept="removals")

    kept = {"a/same.jpg": 0, "a/copy.jpg": 0, "a/new.jpg": 2, "b/twin1.jpg": 5, "b/twin3.jpg": 5}
    assert stored_values(folder, "loss") == kept
    assert stored_values(folder, "pixels") == kept | {"b/relabelled.jpg": 3}
    rows = {"a/same": 0, "a/new": 2, "b/relabelled": 3, "b/twin1": 5, "b/twin3": 6}
    assert stored_values(folder, "row") == {f"{name}.jpg": row for name, row in rows.items()}
    assert f"shardwright attach {folder} --function score.py:score" in caplog.text
    to_do = pa.concat_tables(begin(str(folder), source_of("pixels")).rows())
    assert [row["id"] for row in to_do.to_pylist() if not row["done"]] == ["a/edited.jpg"]
    assert is_sound(folder)


@pytest.mark.slow
def test_other_pixels_keep_a_tables_values_and_not_a_functions(records):
    attach_values(records, {"computed": NUMBERS})
    attach_as_table(records, "given", NUMBERS)
    update(records, image_size=8, workers=1)
    assert stored_values(records, "given") == NUMBERS
    assert read_stats(str(records)).attached["computed"].count == 0
    assert not (records / "attached/computed").exists()


@pytest.mark.slow
def test_a_new_folder_links_the_files_and_stays_up_to_date(records, tmp_path, monkeypatch):
    monkeypatch.setattr(value_files, "_SMALL_BYTES", 0)
    attach_values(records, {"score": NUMBERS})
    new = tmp_path / "new"
    update(records, output=new, workers=1)
    [old_file], [new_file] = ((folder / "attached/score").iterdir() for folder in (records, new))
    assert new_file.samefile(old_file)
    attach(records, remove="score")
    update(records, output=new, workers=1)
    assert commit_count(new) == 1
    assert stored_values(new, "score") == NUMBERS
    assert is_sound(new)


@pytest.mark.slow
def test_an_update_that_loses_to_an_attach_publishes_nothing(records, monkeypatch):
    build_stats = summary.build_stats

    def attach_first(*arguments):
        attach_values(records, {"score": NUMBERS})
        return build_stats(*arguments)

    monkeypatch.setattr(summary, "build_stats", attach_first)
    with pytest.raises(ShardwrightError, match="Another run published"):
        update(records, num_shards=2, workers=1)
    assert stored_values(records, "score") == NUMBERS
    assert is_sound(records)


def test_a_copy_selects_by_a_column_and_keeps_it(records, tmp_path):
    attach_values(records, {"computed": NUMBERS})
    attach_as_table(records, "given", NUMBERS)
    convert(records, tmp_path / "copy", where="computed >= 8", workers=1)
    expected = {"dogs/002.jpg": 8, "dogs/003.jpg": 9}
    assert stored_values(tmp_path / "copy", "computed") == expected
    assert stored_values(tmp_path / "copy", "given") == expected


@pytest.mark.slow
def test_a_copy_does_not_guess_a_missing_value(records, tmp_path):
    attach_values(records, {"score": {IDS[0]: 1}})
    with pytest.raises(ShardwrightError, match=r"attach \S+ --function score.py:score"):
        convert(records, tmp_path / "copy", where="score > 0", workers=1)


@pytest.mark.slow
def test_merged_and_resized_images_keep_a_tables_values(records, tmp_path):
    other = shutil.copytree(records, tmp_path / "other")
    attach_as_table(records, "given", NUMBERS)
    attach_as_table(other, "given", {IDS[0]: 0.5})
    convert([records, other], tmp_path / "both", image_size=8, workers=1)
    expected = {f"records/{name}": number for name, number in NUMBERS.items()}
    assert stored_values(tmp_path / "both", "given") == expected | {f"other/{IDS[0]}": 0.5}
    assert is_sound(tmp_path / "both")


@pytest.mark.slow
def test_a_column_can_become_a_target_or_a_group(records, tmp_path):
    attach_as_table(records, "age", {name: n + 0.5 for name, n in NUMBERS.items()})
    attach_as_table(records, "cluster", {name: n % 2 for name, n in NUMBERS.items()})
    stats = convert(
        records, tmp_path / "ages", target_column="age", group_by="cluster", folds=2, workers=1
    )
    assert list(stats.attached) == ["cluster"]
    rows = pd.read_parquet(tmp_path / "ages/manifest").sort_values("id")
    assert rows.age.tolist() == [n + 0.5 for n in range(10)]
    assert rows.group.tolist() == ["0", "1"] * 5


@pytest.mark.slow
def test_a_new_column_of_the_same_name_is_refused(records):
    attach_values(records, {"Pet": NUMBERS})
    with pytest.raises(ShardwrightError, match="--remove Pet"):
        update(records, path_pattern="{label}/{pet}.jpg", workers=1)


@pytest.mark.slow
def test_the_update_of_a_released_folder_keeps_computed_values(fake_gcs, cli):
    bucket = InBucket(fake_gcs)
    released.conversion("2", bucket)
    for path in (released.DATA_SETS / "2").rglob("*.*"):
        bucket.put(f"out/{path.relative_to(released.DATA_SETS / '2')}", path.read_bytes())
    attach_values("gs://bucket/out", {"score": {golden.NAMES[13]: 7}})
    assert cli("update", "gs://bucket/out", "--output", "gs://bucket/new").returncode == 0
    assert read_stats("gs://bucket/new").attached["score"].count == 1
    assert is_sound("gs://bucket/new")


@pytest.mark.slow
def test_a_random_history(tmp_path, monkeypatch):
    """The value of an image is the seed that it was drawn from, so any stale one shows."""
    monkeypatch.setattr(value_files, "_SMALL_BYTES", 0)
    rng = random.Random(0)
    photos = tmp_path / "photos"
    folder = tmp_path / "v0"
    images = {f"{'ab'[n % 2]}/{n}.jpg": n for n in range(12)}

    def lay_out():
        shutil.rmtree(photos, ignore_errors=True)
        for name, content in images.items():
            write(photos / name, jpeg(content))

    lay_out()
    convert(photos, folder, image_size=8, container="parquet", splits="train:0.7,test:0.3")
    known = set()
    for step, way in enumerate(["in place", "append", "output", "in place", "append"], 1):
        given = {name: images[name] for name in rng.sample(sorted(images), 6)}
        attach_values(folder, {"seed": given})
        known |= set(given.values())
        images[f"a/new{step}.jpg"] = rng.choice([100 + step, *images.values()])
        if way != "append":
            edited, renamed, gone = rng.sample(sorted(images), 3)
            images[edited] = 200 + step
            images[f"b/renamed{step}.jpg"] = images.pop(renamed)
            del images[gone]
        lay_out()
        output = tmp_path / f"v{step}" if way == "output" else folder
        update(folder, output=output, append=way == "append", accept="removals", workers=1)
        folder = output
        known &= set(images.values())
        expected = {name: content for name, content in images.items() if content in known}
        assert stored_values(folder, "seed") == expected
        assert is_sound(folder)
