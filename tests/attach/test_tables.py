"""`attach --table` reads tables as people save them, and refuses what it would have to guess."""

import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from beam_pipeline import ShardwrightError, attach, convert
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.sources import value_table
from beam_pipeline.writing import table_column
from tests.support.attached import attach_values, stored_values
from tests.support.images import encoded, photo, write
from tests.support.stops import way_with

CAT = "cats/000.jpg"
DOG = "dogs/001.jpg"


def attach_text(records, text, name="table.csv", **options):
    path = records.parent / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return attach(records, table=path, **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", f"id,score\n{CAT},1.5\n{DOG},2\n"),
        ("t.csv", f"\ufeffid;score\r\n{CAT};1,5\r\n\r\n{DOG};2\r\n;\r\n"),
        ("t.txt", f"score\tfile\n1.5\t{CAT}\n2\t{DOG}".encode("utf-16")),
        ("t.csv", f'"id", "score"\n"{CAT}", "+1.5"\n"{DOG}", 2e0\ndogs/002.jpg,NaN\ncats/001.jpg,'),
        ("t.csv", f",id,score\n0,{CAT},1.5\n1,{DOG},2\n"),
        ("t.csv", f",score\n{CAT},1.5\n{DOG},2\n"),
        ("t.csv", f"what,score\ncats\\000.jpg,1.5\n./{DOG},2\n{DOG},2.0\n"),
        ("t.txt", f"id score\n{CAT} 1.5\n{DOG} 2\n"),
        ("t.jsonl", f'{{"id": "{CAT}", "score": 1.5}}\n\n{{"score": 2, "id": "{DOG}"}}\n'),
        ("t.json", f'[{{"id": "{CAT}", "score": 1.5}}, {{"id": "{DOG}", "score": 2}}]'),
    ],
)
def test_each_way_to_save_a_table_gives_the_same_values(records, name, text):
    result = attach_text(records, text, name)
    assert result.columns == {"score": ("float64", (), 2, 8)}
    assert stored_values(records, "score") == {CAT: 1.5, DOG: 2.0}


def test_accents_match_in_either_form_and_rejected_images_are_no_mismatch(tmp_path):
    write(tmp_path / "photos/a/e\u0301.jpg", encoded(photo(0)))
    for name in ("bad", "worse"):
        write(tmp_path / f"photos/a/{name}.jpg", b"no image")
    convert(tmp_path / "photos", tmp_path / "records", max_rejected=2, workers=1)
    text = "id,score\na/\u00e9.jpg,1\na/bad.jpg,2\na/worse.jpg,3\n"
    assert attach_text(tmp_path / "records", text).unmatched == ()
    assert list(stored_values(tmp_path / "records", "score").values()) == [1]


def test_a_table_may_name_images_by_their_addresses(records, converted_once):
    attach_text(records, f"path,score\n{converted_once}/photos/{CAT},1\n")
    assert stored_values(records, "score") == {CAT: 1}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_what_pandas_writes_keeps_its_types(records, suffix, monkeypatch):
    monkeypatch.setattr(value_table, "_CHUNK_ROWS", 1)
    columns = {
        "count": [3, -(2**55)],
        "tiny": [1e-120, 0.25],
        "ok": [True, False],
        "caption": ['a "cat",\nasleep', "NA"],
        "code": ["007", "12"],
        "grid": [[[1.5, 2], [3, 4]], [[5, 6.5], [7, 8]]],
    }
    frame = pd.DataFrame({"id": [CAT, DOG], **columns})
    path = records.parent / f"table.{suffix}"
    if suffix == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{suffix}")(path)
    found = attach(records, table=path).columns
    types = ["int64", "float64", "bool", "text", "text", "float64"]
    assert [(name, found[name].dtype) for name in found] == list(zip(columns, types, strict=True))
    assert found["grid"].shape == (2, 2)
    columns["grid"] = [[1.5, 2, 3, 4], [5, 6.5, 7, 8]]
    for name, (of_cat, of_dog) in columns.items():
        assert stored_values(records, name) == {CAT: of_cat, DOG: of_dog}


def test_values_are_stored_in_the_order_of_the_records(records, monkeypatch):
    monkeypatch.setattr(value_table, "_CHUNK_ROWS", 2)
    monkeypatch.setattr(table_column, "_MOST_IMAGES", 4)
    ids = pd.read_parquet(records / "manifest").id.tolist()
    # The first chunk has only whole numbers.
    values = {name: [n, n if n < 5 else n / 2] for n, name in enumerate(sorted(ids))}
    lines = [json.dumps({"id": name, "v": value}) for name, value in values.items()]
    attach_text(records, "\n".join(lines), "t.jsonl")
    assert list(stored_values(records, "v").items()) == [(name, values[name]) for name in ids]


def test_numpys_way_to_print_an_array_is_read(records):
    arrays = [np.array([1.0, -2.5e-7, 3]), np.array([4.0, -5, 6])]
    attach_text(records, pd.DataFrame({"id": [CAT, DOG], "v": arrays}).to_csv())
    assert stored_values(records, "v") == {CAT: [1, -2.5e-7, 3], DOG: [4, -5, 6]}


def test_a_folder_of_parquet_files_with_rarer_types(records):
    (records.parent / "parts").mkdir()
    for number, image in enumerate([CAT, DOG]):
        tensor = np.full((1, 2, 3), number, np.float16)
        columns = {
            "id": pa.array([image]).dictionary_encode(),
            "latent": pa.FixedShapeTensorArray.from_numpy_ndarray(tensor),
            "day": [datetime.date(2020, 1, 1 + number)],
            "price": [decimal.Decimal("0.10")],
        }
        parquet.write_table(pa.table(columns), records.parent / f"parts/{number}.parquet")
    result = attach(records, table=records.parent / "parts")
    assert result.columns["latent"] == ("float16", (2, 3), 2, 8)
    assert stored_values(records, "latent") == {CAT: [0] * 6, DOG: [1] * 6}
    assert stored_values(records, "day") == {CAT: "2020-01-01", DOG: "2020-01-02"}
    assert stored_values(records, "price") == {CAT: 0.1, DOG: 0.1}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "id,score\n", "has no rows"),
        ("t.csv", f"{CAT},1\n{DOG},2\n", "has no header"),
        ("t.csv", f"id\n{CAT}\n", "no column besides"),
        ("t.csv", f"id,score\n{CAT},\n", "no value for any image"),
        ("t.csv", f"id,score\n{CAT},1\n{CAT},2\n", f"several rows for '{CAT}'"),
        ("t.csv", f"id,score\n{CAT},1,2\n", "line 2"),
        ("t.csv", f"id,score,Score\n{CAT},1,2\n", "letter case"),
        ("t.csv", f"id,Split\n{CAT},1\n", "a column or a field of that name"),
        ("t.csv", "id,score\n000.jpg,1\n", "ids such as '(cats|dogs)/00"),
        ("t.csv", f'id,v\n{CAT},"[1, 2]"\n{DOG},[1]\n', "lists of the length 2 and 1"),
        ("t.jsonl", f'{{"id": "{CAT}", "v": 1}}\n{{"id": "{DOG}", "v": "a"}}', "different types"),
        ("t.jsonl", f'{{"id": "{CAT}", "v": ["a"]}}', "--keep_columns"),
        ("t.jsonl", f'{{"id": "{CAT}", "v": {{"a": 1}}}}', "--keep_columns"),
        ("t.jsonl", f'{{"id": "{CAT}", "v": [1, null]}}', "a null"),
        ("t.jsonl", f'{{"id": "{CAT}", "v": 1', "line 1"),
        ("t.parquet", "PAR1 and no more", "cannot be read as Parquet"),
        ("t.xlsx", "PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_faulty_table_is_named_and_nothing_is_published(records, name, text, cause):
    before = sorted(records.rglob("*"))
    with pytest.raises(ShardwrightError, match=cause) as raised:
        attach_text(records, text, name)
    assert name in raised.value.message
    assert sorted(records.rglob("*")) == before


def test_a_few_unmatched_ids_are_reported(records, cli):
    (records.parent / "t.csv").write_text(f"id,score\n{CAT},1\nowl.jpg,2\n")
    result = cli("attach", records, "--table", records.parent / "t.csv", "--json")
    assert "1 of the 2 ids" in result.stderr
    assert "owl.jpg" in result.stderr
    assert json.loads(result.stdout)["unmatched"] == ["owl.jpg"]


@pytest.mark.parametrize(
    ("text", "flag"),
    [
        (f"id,score\n{CAT},1\nowl.jpg,2\nbat.jpg,3\n", "unmatched_ids"),
        (f"id,filename,label,score\n1,{CAT},cat,1\n", "--keep_columns"),
    ],
)
def test_a_stop_offers_a_command_that_works(records, cli, text, flag):
    (records.parent / "t.csv").write_text(text)
    stopped = cli("attach", records, "--table", records.parent / "t.csv")
    assert stopped.returncode == 1
    assert not (records / "attached.json").exists()
    assert cli(*way_with(flag, stopped.stderr)).returncode == 0
    assert stored_values(records, "score") == {CAT: 1}


def test_rows_outside_the_condition_are_skipped_and_are_no_mismatch(records):
    text = f"id,score\n{CAT},1\ncats/001.jpg,2\n{DOG},3\n"
    assert attach_text(records, text, where="id LIKE 'dogs/%'").unmatched == ()
    assert stored_values(records, "score") == {DOG: 3}


def test_a_later_table_writes_only_what_differs(records):
    attach_text(records, f"id,score\n{CAT},1\n")
    [first_file] = (records / "attached/score").iterdir()
    assert attach_text(records, f"id,score\n{CAT},1\n{DOG},2\n").written == 1
    assert first_file.exists()

    commits = len(list((records / "_commits").iterdir()))
    assert attach_text(records, f"id,score\n{DOG},2\n{CAT},1\n").written == 0
    assert len(list((records / "_commits").iterdir())) == commits

    assert attach_text(records, f"id,score\n{CAT},0.5\n").columns["score"].dtype == "float64"
    assert stored_values(records, "score") == {CAT: 0.5, DOG: 2}


def test_a_column_changes_between_text_and_numbers_only_as_a_whole(records, caplog):
    attach_text(records, f"id,score\n{CAT},1.5\ncats/001.jpg,2.5\n{DOG},oops\n")
    assert "'oops' among its numbers" in caplog.text
    with pytest.raises(ShardwrightError, match="--remove score"):
        attach_text(records, f"id,score\n{DOG},3\n")
    attach_text(records, f"id,score\n{CAT},1.5\ncats/001.jpg,2.5\n{DOG},3\n")
    assert stored_values(records, "score") == {CAT: 1.5, "cats/001.jpg": 2.5, DOG: 3}


def test_paths_need_not_be_utf8(records):
    folder = records.rename(records.with_name("caf\udce9"))
    attach_text(folder, f"id,score\n{CAT},1\n", "th\udce9.csv")
    source = read_stats(str(folder)).attached["score"].source
    assert source.arguments == ["--table", str(folder.parent / "th\udce9.csv")]


def test_a_table_does_not_replace_what_a_function_computed(records):
    attach_values(records, {"score": {CAT: 1}})
    with pytest.raises(ShardwrightError, match="--remove score"):
        attach_text(records, f"id,score\n{CAT},2\n")


@pytest.mark.parametrize(
    "flags",
    ["", "--table t.csv --remove a", "--remove a --where true", "--remove a --encoding gbk"],
)
def test_flags_that_do_not_go_together(records, cli, flags):
    assert cli("attach", records, *flags.split()).returncode == 2
