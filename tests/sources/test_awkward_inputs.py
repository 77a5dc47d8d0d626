"""Inputs that could lose images, mislead or stall, and must each get a clear message instead."""

import errno
import itertools
import os

import pytest

from beam_pipeline import convert
from beam_pipeline.errors import DataError, OutputError, StorageError
from beam_pipeline.sources.layout import annotation_files
from tests.support.annotated import images, lay_out, read
from tests.support.records import read_list

PETS = images("cats/a.jpg", "dogs/b.jpg")


@pytest.mark.parametrize("output", ["dogs", "dogs/old"])
def test_an_output_folder_that_holds_input_images_is_refused(tmp_path, output):
    lay_out(tmp_path, PETS | images("dogs/old/c.jpg"))
    with pytest.raises(OutputError, match=f"{output} .* holds images"):
        convert(tmp_path, tmp_path / output)


def test_images_put_into_a_data_set_later_are_not_input(tmp_path):
    convert(lay_out(tmp_path, PETS), tmp_path / "out")
    lay_out(tmp_path, images("out/model/curves.png"))
    assert convert(tmp_path, tmp_path / "out").counts.found == 2


def test_a_missing_input(tmp_path, fake_bucket):
    for path in (f"{tmp_path}/fotos", "gs://bucket/fotos"):
        with pytest.raises(DataError, match=f"nothing at {path}: .*\n.*--input"):
            read(path)


def test_a_table_of_urls_is_told_that_they_are_not_fetched(tmp_path):
    lay_out(tmp_path, {"t.csv": "url,label\nhttps://example.test/a.jpg,cat\n"})
    with pytest.raises(DataError, match="not downloaded") as refusal:
        read(tmp_path / "t.csv")
    assert "\n  https://" not in refusal.value.message


@pytest.mark.parametrize("folder", [".Trash-0", "lost+found", "cats/.cache", "cats/private"])
def test_only_a_hidden_folder_may_be_unreadable(tmp_path, monkeypatch, folder):
    def scandir(path, real=os.scandir):  # Permissions do not bind root.
        if str(path).rstrip("/").endswith(folder):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    lay_out(tmp_path, PETS | images(f"{folder}/c.jpg"))
    monkeypatch.setattr(os, "scandir", scandir)
    if folder == "cats/private":
        with pytest.raises(StorageError, match="private/: Permission denied"):
            read(tmp_path)
    else:
        samples, scan_result = read(tmp_path)
        assert (list(samples), scan_result.diagnostics.ignored) == (list(PETS), {"hidden": 1})


def test_folders_that_all_link_to_each_other_are_refused(tmp_path):
    lay_out(tmp_path, images(*(f"{name}/a.jpg" for name in range(12))))
    for folder_number, target in itertools.permutations(range(12), 2):
        (tmp_path / f"{folder_number}/to{target}").symlink_to(tmp_path / str(target))
    with pytest.raises(StorageError, match="through links"):
        read(tmp_path)


def test_the_bytes_of_a_file_outside_the_root_are_not_quoted(tmp_path):
    lay_out(tmp_path, images("far/a.jpg") | {"far/key.jpg": "secret", "set/own.jpg": "<html>"})
    rows = "".join(f"{tmp_path}/{name}.jpg,cat\n" for name in ("far/a", "far/key", "set/own"))
    table = lay_out(tmp_path, {"set/t.csv": rows}) / "set/t.csv"
    convert(table, tmp_path / "out", max_rejected=2, allow_outside_root=True)
    details = str(read_list(tmp_path / "out", "rejected"))
    assert "secret" not in details and "<html>" in details


@pytest.mark.parametrize("rows_held", [1, 100])
def test_an_image_listed_twice_with_two_labels_is_mentioned(tmp_path, monkeypatch, rows_held):
    monkeypatch.setattr(annotation_files, "_ROWS_TO_HOLD", rows_held)
    rows = "a.jpg,cat\nb.jpg,cat,dog\nc.jpg,dog\nc.jpg,dog\nd.jpg,owl\nd.jpg,cat\n"
    source = lay_out(tmp_path / "in", images(*(f"{n}.jpg" for n in "abcd")) | {"t.csv": rows})
    [warning] = convert(source, tmp_path / "out").warnings
    assert "different labels: 1, such as d.jpg" in warning


def wide_table(folder, classes):
    header = ",".join(["file", *(f"c{n}" for n in range(classes))])
    row = ",".join(["a.jpg", "1", *"0" * (classes - 1)])
    return lay_out(folder, images("a.jpg") | {"t.csv": f"{header}\n{row}\n"})


@pytest.mark.slow
def test_a_table_with_a_column_for_each_of_imagenets_classes_is_read(tmp_path):
    assert read(wide_table(tmp_path, 21_841))[0]["a.jpg"].labels == ("c0",)


def test_a_wider_one_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"t\.csv has 50,000 columns"):
        read(wide_table(tmp_path, 49_999) / "t.csv")


def test_nested_aliases_in_a_config_file_are_refused(tmp_path, cli):
    levels = [f"  - &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)]
    lay_out(tmp_path, {"job.yaml": "class_names:\n  - &a0 x\n" + "".join(levels)})
    done = cli("convert", "--config", tmp_path / "job.yaml")
    assert (done.returncode, "class_names is nested too deeply" in done.stderr) == (2, True)


def test_jpeg_ls_is_unsupported_and_not_damaged(tmp_path):
    # Start of image, the frame marker SOF55, and the header of a scan.
    header = bytes.fromhex("ffd8 fff7000b080004000401011100 ffda0008010100000000")
    source = lay_out(tmp_path / "in", PETS | {"cats/ls.jpg": header + b"\xc0\0\0\x6c\xff\xd9"})
    assert convert(source, tmp_path / "out", max_rejected=1).rejects == {"unsupported": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (("PetImages/cat",), "only one class, cat"),
        (("bus", "car", "test_tube"), None),
        (("bus", "car", "freight_train"), None),
    ],
)
def test_only_a_lone_class_folder_draws_a_warning(tmp_path, folders, words):
    source = lay_out(tmp_path / "in", images(*(f"{name}/a.jpg" for name in folders)))

    def warnings(name):
        stats = convert(source, tmp_path / name, input_format=name)
        return [each for each in stats.warnings if "--input_format flat" in each]

    assert [words in each for each in warnings("auto")] == [True] * bool(words)
    assert warnings("folders") == []
