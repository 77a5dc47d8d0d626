"""Which files of a download are read, and into which splits."""

import pytest

from beam_pipeline.errors import DataError
from beam_pipeline.sources.containers.split_files import SplitFile, SplitFileCheck
from beam_pipeline.sources.layout.roles import read_name
from beam_pipeline.stops import StopError
from tests.support import containers
from tests.support.annotated import images, lay_out, shown
from tests.support.containers import files_of, jpeg, pack, write_parquet
from tests.support.records import by_name, read_records
from tests.support.stops import way_with

IMAGE = jpeg(0)


def parquet_files(folder, *names):
    """Each file has one record, whose id is the file's name."""
    for name in names:
        write_parquet(folder / name, [{"image": {"bytes": IMAGE, "path": None}, "id": name}])
    return folder


@pytest.mark.parametrize(
    ("names", "doubtful"),
    [
        ("train-0 holdout-0", "holdout-0"),
        ("train-0 test-0 extra-0", "extra-0"),
        ("query gallery", "query gallery"),
        (
            "support-00000-of-00001 novel-00000-of-00001",
            "support-00000-of-00001 novel-00000-of-00001",
        ),
        ("train val id_val test ood_test", "id_val ood_test"),
        ("train id_val", "id_val"),
        ("train test test_hard", "test_hard"),
        ("train val eval", "eval"),
        ("train eval", ""),
        ("train dev validation", ""),
        ("cats_train dogs_train cats_val dogs_val", ""),
        ("train_a train_b val", ""),
        ("gallery_train gallery_val", ""),
        ("train-3f2a9c val-77ab01 val-c0ffee val-00000-of-00001-abcdef", ""),
        ("cats dogs", ""),
        ("part-00000-of-00002 part-00001-of-00002", ""),
    ],
)
def test_which_names_stand_for_unknown_splits(names, doubtful):
    files = [SplitFile(name, read_name(name).split, f"{name}.parquet") for name in names.split()]
    found = filter(SplitFileCheck(files).is_doubtful, files)
    assert [file.path for file in found] == doubtful.split()


@pytest.mark.parametrize("kind", ["parquet", "tfrecord", "array_record"])
def test_records_of_an_unknown_split_stop(tmp_path, read, kind):
    for name in ("train", "holdout"):
        write = getattr(containers, f"write_{kind}")
        write(tmp_path / f"in/{name}-0.{kind}", [{"image": IMAGE, "id": name}])
    with pytest.raises(StopError, match=rf"holdout-0\.{kind} seems to be a split of its own"):
        read(tmp_path / "in")
    samples, _ = read(tmp_path / "in", accept="split_names")
    assert shown(samples, "split") == {"holdout": None, "train": "train"}


def test_one_odd_file_among_hundreds_is_found(tmp_path, read):
    data = (parquet_files(tmp_path, "model") / "model").read_bytes()
    names = [f"train-{number}.parquet" for number in range(300)] + ["extra.parquet"]
    with pytest.raises(StopError, match=r"extra\.parquet seems"):
        read(lay_out(tmp_path / "in", dict.fromkeys(names, data)))


def test_tables_and_shards_of_an_unknown_split_stop(tmp_path, read):
    for name in ("train", "holdout"):
        table = {f"annotations/{name}.csv": f"file_name,label\n{name[0]}.jpg,cat"}
        lay_out(tmp_path / "tables", images(f"{name[0]}.jpg") | table)
        pack(tmp_path / f"shards/{name}-000.tar", {"a.jpg": IMAGE, "a.cls": b"1"})
    for source in ("tables", "shards"):
        with pytest.raises(StopError, match=r"holdout\S* seems to be a split"):
            read(tmp_path / source)


FILES = ("full/train-0.parquet", "full/test-0.parquet", "small/a/x.parquet", "small/b/y.parquet")
CARD = """---
license: mit
configs:
- config_name: full
  data_files:
  - split: train
    path: full/train-*
  - split: test
    path: [full/test-*]
  {full}
- config_name: {small}
  data_dir: small
  data_files:
  - split: train
    path: "**/x.parquet"
  - split: validation
    path: b/*.parquet
---
# Pets
"""


def repository(folder, full="", small="small"):
    card = CARD.format(full=full, small=small)
    return lay_out(parquet_files(folder, *FILES), {"README.md": card})


@pytest.mark.parametrize("settings", [{"full": "default: true"}, {"small": "default"}])
def test_the_default_configuration_is_what_datasets_loads(tmp_path, read, settings):
    import datasets

    source = repository(tmp_path / "pets", **settings)
    loaded = datasets.load_dataset(str(source), cache_dir=str(tmp_path / "cache"))
    expected = {name: split for split in loaded for name in loaded[split]["id"]}
    samples, found = read(source)
    assert shown(samples, "split") == expected and len(expected) == 2
    assert found.diagnostics.ignored["outside the configuration"] == 2
    zipped = pack(tmp_path / "a.zip", {f"pets/{n}": data for n, data in files_of(source).items()})
    assert shown(read(zipped)[0], "split") == expected


def test_without_a_default_the_run_offers_each_configuration(tmp_path, cli):
    stopped = cli("convert", repository(tmp_path / "pets"), tmp_path / "out")
    assert stopped.returncode == 1 and "--accept all_configurations" in stopped.stderr
    assert cli(*way_with("pets/full", stopped.stderr)).returncode == 0
    assert by_name(read_records(tmp_path / "out")).keys() == set(FILES[:2])


def test_the_only_configuration_that_was_downloaded_is_read(tmp_path, read):
    source = repository(tmp_path / "pets", full="default: true")
    assert len(read(source, accept="all_configurations,split_names")[0]) == 4
    for name in FILES[:2]:
        (source / name).unlink()
    assert list(read(source)[0]) == list(FILES[2:])


def test_a_card_chooses_among_archives_too(tmp_path, read):
    for name in ("default", "blurred"):
        pack(tmp_path / f"in/{name}/0000.tar", {f"{name}.jpg": IMAGE})
    entries = [f"- {{config_name: {n}, data_files: {n}/*.tar}}\n" for n in ("blurred", "default")]
    lay_out(tmp_path / "in", {"README.md": f"---\nconfigs:\n{''.join(entries)}---\n"})
    assert list(read(tmp_path / "in")[0]) == ["default/default.jpg"]


@pytest.mark.parametrize(
    "configs", ["[", "3", "[a]", "[{config_name: a, data_files: [{path: x}]}]"]
)
def test_a_damaged_card_is_an_error(tmp_path, read, configs):
    source = parquet_files(tmp_path / "in", "a.parquet")
    with pytest.raises(DataError, match=r"README\.md: the `configs`"):
        read(lay_out(source, {"README.md": f"---\nconfigs: {configs}\n---\n"}))


def test_two_versions_of_tfds_are_not_merged(tmp_path, read):
    for version in ("1.0.0", "2.0.0"):
        folder = parquet_files(tmp_path / "pets" / version, "pets-train.parquet")
        lay_out(folder, {"features.json": "{}"})
    with pytest.raises(StopError, match=r"--input=\S*pets/2\.0\.0"):
        read(tmp_path / "pets")


@pytest.mark.parametrize("count", [3, 80])
def test_a_missing_shard_stops(tmp_path, read, count):
    data = (parquet_files(tmp_path, "model") / "model").read_bytes()
    names = [f"train-{number:05d}-of-{count:05d}.parquet" for number in range(count)]
    source = lay_out(tmp_path / "in", dict.fromkeys([*names, "test-0-of-1.parquet"], data))
    assert len(read(source)[0]) == count + 1
    (source / names[1]).unlink()
    (source / names[2]).unlink()
    with pytest.raises(StopError, match="Some shards are not there"):
        read(source)
    assert len(read(source, accept="missing_shards")[0]) == count - 1


def test_a_readmes_images_do_not_replace_the_records(tmp_path, read):
    write_parquet(
        tmp_path / "in/train.parquet",
        [{"image": IMAGE}] * 900,
        compression="none",
        use_dictionary=False,
    )
    source = lay_out(tmp_path / "in", {f"assets/{number}.jpg": IMAGE for number in range(4)})
    with pytest.raises(StopError, match="4 loose images"):
        read(source)
    assert len(read(source, accept="loose_images")[0]) == 4


def test_parts_with_different_annotation_files_of_one_name_stop(tmp_path, read):
    for number, name in enumerate("ab"):
        files = {f"{name}.jpg": IMAGE, "labels.csv": f"file,label\n{name}.jpg,cat".encode()}
        pack(tmp_path / f"differ/part{number}.zip", files)
        files["labels.csv"] = b"file,label\na.jpg,cat\nb.jpg,dog"
        pack(tmp_path / f"same/part{number}.tar.gz", files)
    with pytest.raises(StopError, match=r"each have their own labels\.csv"):
        read(tmp_path / "differ")
    assert list(read(tmp_path / "differ", accept="repeated_files")[0]) == ["b.jpg"]
    assert list(read(tmp_path / "same")[0]) == ["a.jpg", "b.jpg"]
