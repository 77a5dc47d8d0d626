"""The flags that state a layout work together, in buckets, in every container and with `update`."""

import pyarrow.parquet as pq
import pytest

from beam_pipeline import convert, update
from beam_pipeline.stops import StopError
from tests.support.annotated import lay_out
from tests.support.images import encoded, photo

STATED = {"path_pattern": "{camera}/frames/*", "line_format": "x y w h _ label"}


def draw(folder):
    files = {"split.csv": "file,split\n"}
    for number in range(4):
        camera = "north" if number < 2 else "south"
        files[f"{camera}/frames/f{number}.jpg"] = encoded(photo(number, size=(100, 50)))
        files[f"{camera}/boxes/f{number}.txt"] = f"10,5,50,25,1,{'car' if number % 2 else 'bus'}\n"
        files["split.csv"] += f"f{number}.jpg,{'test' if number == 3 else 'train'}\n"
    return lay_out(folder, files | {"docs/banner.jpg": encoded(photo(9))})


def facts(folder):
    rows = pq.read_table(folder / "manifest").to_pylist()
    return sorted((row["id"], row["camera"], row["split"], *row["object_labels"]) for row in rows)


TRUE_FACTS = [
    ("north/frames/f0.jpg", "north", "train", "bus"),
    ("north/frames/f1.jpg", "north", "train", "car"),
    ("south/frames/f2.jpg", "south", "train", "bus"),
    ("south/frames/f3.jpg", "south", "test", "car"),
]


@pytest.mark.slow
@pytest.mark.parametrize("container", ["tfrecord", "array_record", "webdataset", "parquet"])
def test_a_pattern_a_line_format_and_a_table_in_a_bucket(container, tmp_path, emulator_bucket):
    emulator_bucket.upload(draw(tmp_path / "in"), "set")
    source, output = f"{emulator_bucket.url}/set", tmp_path / "out"
    with pytest.raises(StopError, match="--line_format"):
        convert(source, output)

    convert(source, output, table=f"{source}/split.csv", container=container, **STATED)
    assert facts(output) == TRUE_FACTS

    emulator_bucket.put("set/north/boxes/f0.txt", "10,5,50,25,1,car\n")
    changes = update(output).changes
    assert (changes.relabelled, changes.unchanged) == (1, 3)
    assert facts(output)[0] == ("north/frames/f0.jpg", "north", "train", "car")
