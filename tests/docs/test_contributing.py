"""The example format in CONTRIBUTING.md works as that page says."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from beam_pipeline import open_dataset
from tests.support.images import encoded, photo, write

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "CONTRIBUTING.md").read_text()


def first_block(language):
    return re.search(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)[1]


def test_a_format_takes_one_module_and_one_line(tmp_path):
    package = shutil.copytree(ROOT / "beam_pipeline", tmp_path / "beam_pipeline")
    (package / "sources/formats/sightings.py").write_text(first_block("python"))
    values = package / "config/values.py"
    start = "AnnotationFormatName = Literal[\n"
    values.write_text(values.read_text().replace(start, f'{start}    "sightings",\n'))
    write(tmp_path / "trap/sightings.json", first_block("json").encode())
    for seed, name in enumerate(["a.jpg", "b.jpg"]):
        write(tmp_path / "trap" / name, encoded(photo(seed, size=(100, 50))))

    command = [sys.executable, "-m", "beam_pipeline", "convert", "trap", "records"]
    subprocess.run(command, cwd=tmp_path, check=True)

    records = open_dataset(tmp_path / "records", "train")
    assert sorted(records.ids) == ["a.jpg", "b.jpg"]
    assert records.classes == ["fox"]
    # Boxes are fractions of the image, with y first.
    assert records["a.jpg"]["boxes"][0].tolist() == pytest.approx([0.1, 0.1, 0.6, 0.6])
