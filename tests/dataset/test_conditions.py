"""Conditions on manifest rows, and the slices of a split."""

import pyarrow as pa
import pytest

from beam_pipeline.dataset.conditions import Condition
from beam_pipeline.dataset.slices import parse_slice
from beam_pipeline.errors import UsageError

ROWS = pa.table(
    {
        "id": ["a/1.jpg", "a/2.jpg", "B/3.jpg", "it's.jpg"],
        "score": [1.5, None, 7.0, 9.0],
        "labels": [["cat"], [], ["cat", "dog"], ["dog"]],
        "user": [0, 1, None, 1],
        "time of day": ["2020-01-05", "2021-02-03", None, "2021-07-07"],
    }
)


@pytest.mark.parametrize(
    ("text", "columns", "kept"),
    [
        ("score > 5", ["score"], [2, 3]),
        ("NOT SCORE > 5 -- NULL matches neither way", ["score"], [0]),
        ("score IS NULL OR id = 'it''s.jpg'", ["id", "score"], [1, 3]),
        ("list_contains(labels, 'dog') AND id <> ';)'", ["id", "labels"], [2, 3]),
        ("len([x FOR x IN labels IF x LIKE 'c%']) = 1", ["labels"], [0, 2]),
        ("id.lower().starts_with('b/')", ["id"], [2]),
        ("split_part(id, '/', 1) = 'a'", ["id"], [0, 1]),
        ("user", ["user"], [1, 3]),
        ('year("time of day"::DATE) - 1 = 2020', ["time of day"], [1, 3]),
        ("true", [], [0, 1, 2, 3]),
    ],
)
def test_a_condition_keeps_the_rows_for_which_it_is_true(text, columns, kept):
    condition = Condition(text, ROWS.schema)
    assert condition.columns == columns
    assert condition.mask(ROWS.select(columns)).nonzero()[0].tolist() == kept
    assert condition.mask(ROWS[:0]).tolist() == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("scroe > 5", "scroe"),
        ("", "must be text"),
        ("score >", "not one SQL expression"),
        ("true) OR (true", "not one SQL expression"),
        ("true; SELECT 1", "not one SQL expression"),
        ("true FROM manifest", "not one SQL expression"),
        ("id", "VARCHAR"),
        ("random() < 0.5", r"random\(\)"),
        ("now() > '2020-01-01'", r"now\(\)"),
        ("current_date > '2020-01-01'", "current_date"),
        ("score > avg(score)", r"avg\(\)"),
        ("row_number() OVER () < 3", "window"),
        ("unnest(labels) = 'cat'", r"unnest\(\)"),
        ("COLUMNS(*) IS NULL", "COLUMNS"),
        ("json_serialize_plan('SELECT 1') IS NULL", "json_serialize_plan"),
        ("id = '\udcff'", "Unicode"),
    ],
)
def test_a_bad_condition_names_its_fault_and_the_columns(text, cause):
    with pytest.raises(UsageError, match=f"(?s): [^\n]*{cause}.*id, score, labels"):
        Condition(text, ROWS.schema)


def test_a_value_that_a_condition_cannot_convert_is_an_error():
    with pytest.raises(UsageError, match=r"a/1\.jpg"):
        Condition("id::INTEGER > 1", ROWS.schema).mask(ROWS)


def test_a_condition_reads_no_file_even_if_subqueries_were_allowed(tmp_path, monkeypatch):
    (tmp_path / "ids.csv").write_text("id\na/1.jpg\n")
    text = f"id IN (SELECT id FROM '{tmp_path}/ids.csv')"
    with pytest.raises(UsageError, match="subquery"):
        Condition(text, ROWS.schema)
    monkeypatch.setattr(Condition, "_check_pure", lambda *_: None)
    with pytest.raises(UsageError, match="disabled"):
        Condition(text, ROWS.schema)


@pytest.mark.parametrize(
    ("text", "split", "ranks"),
    [
        ("train", "train", range(200)),
        ("val[:10%]", "validation", range(20)),
        ("fold1[ 2.5% : -10% ]", "fold1", range(5, 180)),
        ("train[150:1000]", "train", range(150, 200)),
        ("train[-3:]", "train", range(197, 200)),
        ("train[-0.1%:]", "train", range(0)),
    ],
)
def test_slices(text, split, ranks):
    part = parse_slice(text)
    assert (part.split, part.ranks(200)) == (split, ranks)
    assert parse_slice(str(part)) == part


@pytest.mark.parametrize("text", ["train[5]", "train[:101%]", "train[::2]", "train[:0.5]", "[:1]"])
def test_a_bad_slice_shows_good_ones(text):
    with pytest.raises(UsageError, match=r"train\[:10%\]"):
        parse_slice(text)
