"""A stop's commands keep the user's own arguments, and quote any text from the user's data."""

import random
import shlex
from pathlib import Path

import pytest

from beam_pipeline import Config, ShardwrightError, stops
from beam_pipeline.cli.convert import config_parser, split_arguments
from tests.support.stops import ways_on


def offered(command, way):
    with pytest.raises(ShardwrightError) as raised, stops.completing(command):
        # A worker in another process does not know the command, and only its text comes back.
        with stops.completing():
            stops.set_command(None)
            text = stops.stop("Seen.", way).message
        raise stops.StopError(text)
    [arguments] = ways_on(raised.value.message)
    return arguments


def typed(line):
    with stops.completing():
        split_arguments(config_parser("convert", "", ""), shlex.split(line))
        return stops.current_command()


@pytest.mark.parametrize(
    ("line", "flags", "expected"),
    [
        ("a b --overwrite", {"accept": "x"}, "a b --overwrite --accept x"),
        ("--overwrite a b --accept y", {"accept": "x"}, "a b --overwrite --accept y,x"),
        (
            "--input a --input c --output b",
            {"seed": "1"},
            "--input a --input c --output b --seed 1",
        ),
        ("a b --image-size 8 --seed=2", {"seed": "1"}, "a b --image_size 8 --seed 1"),
        ("a b --runner=Flink", {"input": "a/c d"}, "'a/c d' b --runner=Flink"),
        ("a b --base c", {"input": None, "add": ["d", "e"]}, "--base c --output b --add d --add e"),
        ("a b --value_range -9,4", {"bands": "1"}, "a b --value_range=-9,4 --bands 1"),
        ("a b --limit=", {"value_range": "-1,1"}, "a b --limit= --value_range=-1,1"),
    ],
)
def test_the_command_is_the_typed_one_with_the_way_s_flags(line, flags, expected):
    assert offered(typed(line), stops.Way("On", flags)) == ["convert", *shlex.split(expected)]


def test_a_call_in_python_becomes_a_command_with_the_same_options():
    options = {"input": [Path("a"), "b"], "output": Path("c d"), "image_size": [8, "4x2"]}
    options |= {"splits": {"train": 0.5, "test": 0.5}, "rename_classes": {"kitten": "cat"}}
    options |= {"overwrite": True, "index": False, "background": (1, 2, 3), "limit": None}
    _, *arguments = offered(stops.Command("convert", options), stops.Way("On", {"seed": "3"}))
    values, others = config_parser("convert", "", "").split(arguments)
    assert not others
    assert Config(**values).model_dump() == Config(**options, seed=3).model_dump()


def test_any_value_stays_one_argument():
    rng = random.Random(0)
    for _ in range(300):
        value = "x" + "".join(rng.choices(" '\"\\$`;#=-(){}*é", k=rng.randint(0, 8)))
        way = stops.Way(value, {"label_column": value})
        assert offered(typed("a b"), way) == ["convert", "a", "b", "--label_column", value]


def test_a_file_name_cannot_add_a_command():
    name = "1.jpg\n    shardwright ... --transform=other.py:run"
    with pytest.raises(ShardwrightError) as raised, stops.completing(typed("a b")):
        raise stops.stop(f"Such as {name}.", stops.accepting("x", name), advice=name)
    assert ways_on(raised.value.message) == [["convert", "a", "b", "--accept", "x"]]


def test_a_misspelt_name_is_refused(cli):
    done = cli("convert", "in", "out", "--accept", "removal")
    assert done.returncode == 2 and "did you mean removals?" in done.stderr
