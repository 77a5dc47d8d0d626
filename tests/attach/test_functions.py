"""`attach --function` on this machine: values, what is computed again, and failures."""

import functools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import beam_pipeline
from beam_pipeline.computing import stage
from tests.support.attached import stored_values
from tests.support.images import draw_folders, encoded, photo, write
from tests.support.records import by_name, pixels, published, read_records
from tests.support.stops import ways_on

# `Score` notes its own creation and each image that it is given in a file beside the code.
CODE = """
import os, signal
import numpy as np

def note(lines):
    with open(__file__ + ".log", "a") as file:
        file.writelines(line + "\\n" for line in lines)

class Score:
    def __init__(self):
        note(["created"])
        self.calls = 0
        self.buffer = np.zeros((100, 2), "int16")

    def __call__(self, batch):
        self.calls += 1
        if self.calls == int(os.environ.get("FAIL_AT", 0)):
            raise OSError("the disk is gone")
        if self.calls == int(os.environ.get("DIE_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        images = batch["image"][batch["valid"]]
        note(batch.get("id", ["?"] * len(images)))
        corners = self.buffer[: len(images)]
        corners[:] = images[:, 0, [0, -1], 0]
        return {"total": images.sum(axis=(1, 2, 3)) * 1, "corners": corners}

def describe(batch):
    return {"text": [f"{name} {label}" for name, label in zip(batch["id"], batch["label"])]}

def doubled(batch):
    return {"doubled": batch["corners"] * 2}
"""
IDS = [f"cats/{n:03d}.jpg" for n in range(6)] + [f"dogs/{n:03d}.jpg" for n in range(4)]


@pytest.fixture
def code(tmp_path):
    return write(tmp_path / "score.py", CODE.encode())


@pytest.fixture
def noted(code):
    """Gives a function that returns what `Score` has noted since the last call."""

    def take():
        log = code.with_name("score.py.log")
        log.touch()
        lines = log.read_text().splitlines()
        log.unlink()
        return sorted(lines)

    return take


@pytest.fixture
def own(tmp_path):
    """A data set of PNGs, whose pixels every decoder agrees on, and whose input may be changed."""
    draw_folders(tmp_path / "photos", {"cats": 6, "dogs": 4})
    options = {"image_size": 8, "image_format": "png", "splits": "train:0.6,test:0.4", "workers": 1}
    beam_pipeline.convert(tmp_path / "photos", tmp_path / "own", num_shards=2, **options)
    return tmp_path / "own"


def assert_scores(folder):
    images = {name: pixels(record) for name, record in by_name(read_records(folder)).items()}
    assert stored_values(folder, "total") == {name: int(x.sum()) for name, x in images.items()}
    corners = {name: [x[0, 0, 0], x[0, -1, 0]] for name, x in images.items()}
    assert stored_values(folder, "corners") == corners


def test_only_new_and_changed_images_are_computed(cli, own, code, noted, tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "_RECORDS_IN_A_LOCAL_TASK", 7)
    monkeypatch.setattr("beam_pipeline.computing.columns._UNSAVED_SHARE", 0.9)
    command = ["attach", own, "--function", f"{code}:Score", "--batch_size", 3]
    before = published(own)
    assert cli(*command).returncode == 0
    assert noted() == sorted(["created", *IDS])
    assert_scores(own)
    assert published(own).items() >= before.items()

    assert "up to date" in cli(*command).stdout
    assert noted() == []

    write(tmp_path / "photos/cats/001.jpg", encoded(photo(50)))
    write(tmp_path / "photos/dogs/new.jpg", encoded(photo(51)))
    beam_pipeline.update(own, workers=1)
    result = json.loads(cli(*command, "--json").stdout)
    assert noted() == ["cats/001.jpg", "created", "dogs/new.jpg"]
    assert (result["written"], result["columns"]["corners"]["shape"]) == (2, [2])
    assert_scores(own)

    code.write_text(CODE.replace("* 1,", "* 0,"))
    assert cli(*command).returncode == 0
    assert len(noted()) == 1 + 11
    assert set(stored_values(own, "total").values()) == {0}


def test_a_value_follows_the_fields_that_its_function_was_given(own, code, noted, tmp_path):
    beam_pipeline.attach(own, function=f"{code}:Score", fields="image")
    beam_pipeline.attach(own, function=f"{code}:describe")
    shutil.move(tmp_path / "photos/cats/002.jpg", tmp_path / "photos/dogs/moved.jpg")
    beam_pipeline.update(own, workers=1)

    assert_scores(own)
    assert "dogs/moved.jpg" not in stored_values(own, "text")
    assert beam_pipeline.attach(own, function=f"{code}:describe").written == 1
    assert stored_values(own, "text")["dogs/moved.jpg"] == "dogs/moved.jpg 1"


def test_a_function_of_an_array_column_follows_that_column(records, code):
    def attach_both(size):
        cats = "'cats' IN labels"
        beam_pipeline.attach(records, function=f"{code}:Score", image_size=size, where=cats)
        known = "corners IS NOT NULL"
        beam_pipeline.attach(records, function=f"{code}:doubled", fields="corners", where=known)
        corners = stored_values(records, "corners")
        assert stored_values(records, "doubled") == {
            name: [2 * a, 2 * b] for name, (a, b) in corners.items()
        }
        return corners

    assert attach_both(16) != attach_both(2)


def test_the_command_in_a_readers_error_fills_the_rest(cli, records, code, noted):
    options = {"function": f"{code}:Score", "image_size": "8x4", "fit": "pad", "channels": 1}
    result = beam_pipeline.attach(records, where="'dogs' IN labels", **options)
    assert (result.written, result.columns["total"].missing) == (4, 6)
    noted()
    with pytest.raises(beam_pipeline.ShardwrightError) as raised:
        beam_pipeline.open_dataset(records, fields=["total"])
    (line,) = [line for line in raised.value.message.splitlines() if "shardwright attach" in line]

    assert cli(*line.split()[1:]).returncode == 0
    assert noted() == sorted(["created", *IDS[:6]])


def test_a_failed_run_keeps_its_values_for_the_next(cli, own, code, noted, monkeypatch):
    command = ["attach", own, "--function", f"{code}:Score", "--batch_size", 1]
    monkeypatch.setenv("FAIL_AT", "8")
    failed = cli(*command)
    assert failed.returncode == 1
    assert "OSError: the disk is gone" in failed.stderr and "score.py, line 18" in failed.stderr
    assert not (own / "attached.json").exists()
    first = noted()

    assert cli(*command, "--batch_size", 2).returncode == 0
    assert sorted(first + noted()) == sorted(["created", "created", *IDS])
    assert_scores(own)


@pytest.mark.slow
def test_a_killed_run_resumes(cli, own, code, noted):
    command = ["attach", str(own), "--function", f"{code}:Score", "--batch_size", "2"]
    environment = os.environ | {"DIE_AT": "4"}
    killed = subprocess.run([sys.executable, "-m", "beam_pipeline", *command], env=environment)
    assert killed.returncode == -9
    assert cli("verify", own).returncode == 0
    assert len(noted()) == 1 + 6

    assert cli(*command).returncode == 0
    assert len(noted()) == 1 + 4
    assert_scores(own)


def test_every_step_may_run_twice(cli, own, code):
    repeat = "--direct_runner_bundle_repeat=1"
    done = cli("attach", repeat, own, "--function", f"{code}:Score")
    assert done.returncode == 0, done.stderr
    assert_scores(own)
    assert cli("verify", own).returncode == 0


def test_a_class_from_python_is_the_same_code_when_it_is_defined_again(records):
    def attach(factor):
        class Scale:
            def __init__(self, factor):
                self.factor = factor

            def __call__(self, batch):
                return {"scaled": batch["label"] * self.factor}

        return beam_pipeline.attach(records, function=functools.partial(Scale, factor)).written

    assert [attach(2), attach(2), attach(3)] == [10, 0, 10]
    assert stored_values(records, "scaled") == {name: 3 * (name[0] == "d") for name in IDS}


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("return batch['label']", "Return a dict"),
        ("return {'x': np.zeros(4)}", "shape (4,) for 2 images"),
        ("return {'x': np.zeros((n, n))}", "number[2]"),
        ("return {f'x{n}': np.zeros(n)}", "the same columns"),
        ("return {'x': [[1], [1, 2], [], []]}", "not an array"),
        ("return {'x': [None] * n}", "None is not allowed"),
        ("return {'split': np.zeros(n)}", "another name"),
        ("return {'x': batch['images']}", "A batch has id, image, label, valid"),
        ("raise SystemExit(0)", "SystemExit"),
        ("return {", "SyntaxError"),
    ],
)
def test_a_faulty_function_attaches_nothing(cli, records, tmp_path, body, said):
    text = f"import numpy as np\ndef f(batch):\n    n = len(batch['id'])\n    {body}\n"
    code = write(tmp_path / "faulty.py", text.encode())
    done = cli("attach", records, "--function", f"{code}:f", "--batch_size", 4)
    assert done.returncode and said in done.stderr, done.stderr
    assert not (records / "attached.json").exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--pooling none", "--pooling applies only to a --backbone"),
        ("--feilds image", "Did you mean --fields?"),
        ("--fields imag", "no field 'imag'"),
        ("--where false", "has no image where false"),
        ("--wait=false", "Only Dataflow"),
        ("another", "'another' belongs to no option"),
    ],
)
def test_wrong_flags_fail_before_the_model_is_loaded(cli, records, code, noted, flags, said):
    done = cli("attach", records, "--function", f"{code}:Score", *flags.split())
    assert done.returncode and said in done.stderr, done.stderr
    assert noted() == []


def test_images_of_several_sizes_stop_with_a_way_on(cli, code, tmp_path):
    for number, size in enumerate([(30, 20), (20, 30)]):
        write(tmp_path / f"photos/{number}.jpg", encoded(photo(number, size)))
    beam_pipeline.convert(tmp_path / "photos", tmp_path / "out", workers=1)
    (way,) = ways_on(cli("attach", tmp_path / "out", "--function", f"{code}:Score").stderr)

    assert cli(*way).returncode == 0
    mean = np.asarray(photo(0, (30, 20)))[:, 5:25].mean()
    total = stored_values(tmp_path / "out", "total")["0.jpg"]
    assert total / (224 * 224 * 3) == pytest.approx(mean, abs=3)
