"""The worked example in docs/architecture.md names the functions that really handle an image."""

import pkgutil
import re
import sys
import threading
from pathlib import Path

import pyarrow.parquet as pq

from tests.support.images import encoded, photo, write

PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
# Each is a function, and the text of its cell of columns.
STEPS = re.findall(r"(?m)^\| `([\w.]+)` \|.*\|(.*)\|$", PAGE)


def run_and_trace(program):
    """Returns the program's variables, and the code objects of the functions that it called."""
    variables, called = {}, set()

    def note_call(frame, event, argument):
        called.add(frame.f_code)

    threading.settrace(note_call)
    sys.settrace(note_call)
    try:
        exec(program, variables)
    finally:
        sys.settrace(None)
        threading.settrace(None)
    return variables, called


def test_the_example_calls_each_function_and_fills_each_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(10):
        name = f"photos/{'cats' if number < 5 else 'dogs'}/{number:03d}.jpg"
        write(tmp_path / name, encoded(photo(number, size=(500, 375))))

    variables, called = run_and_trace(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])

    assert variables["batch"]["image"].shape == (8, 224, 224, 3)
    assert len(STEPS) > 20
    functions = {name: pkgutil.resolve_name(f"beam_pipeline.{name}") for name, _ in STEPS}
    assert [name for name, function in functions.items() if function.__code__ not in called] == []
    [row] = pq.read_table("records/manifest", filters=[("id", "=", "cats/001.jpg")]).to_pylist()
    columns = {column for _, cell in STEPS for column in re.findall(r"`(\w+)`", cell)}
    # The page says that only a dropped image gets a reason, and only a moved one an old split.
    assert {column for column in columns if row[column] is None} == {"reason", "moved_from"}
