import csv
import json

from beam_pipeline import convert
from tests.support.annotated import lay_out
from tests.support.versions import jpeg

OLD = {"train/a/same": 0, "train/a/gone": 1, "train/a/edited": 2, "train/a/x": 3, "train/a/y": 4}
NEW = {"train/a/same": 0, "train/a/edited": 5, "train/b/x": 3, "test/a/y": 4, "train/=c/z": 6}


def test_two_separate_conversions(tmp_path, cli):
    for name, seeds in {"old": OLD | {"test/b/t": 9}, "new": NEW | {"test/b/t": 9}}.items():
        source = lay_out(tmp_path / f"{name}_in", {f"{n}.jpg": jpeg(s) for n, s in seeds.items()})
        convert(source, tmp_path / name)
    paths = tmp_path / "old", tmp_path / "new"
    summary = json.loads(cli("diff", *paths, "--json", "--output", tmp_path / "c.csv").stdout)
    ones = dict.fromkeys(["added", "removed", "changed", "relabelled", "moved"], 1)
    assert summary.items() >= (ones | {"unchanged": 2, "new_classes": ["=c"]}).items()
    assert summary["renumbered_classes"] == ["a", "b"] and list(summary["options"]) == ["input"]
    with open(tmp_path / "c.csv") as file:
        assert list(csv.reader(file))[1:] == [
            ["test/a/y.jpg", "moved renamed", "test", "a", "train/a/y.jpg", "train", "a", ""],
            ["train/=c/z.jpg", "added", "train", "'=c", "", "", "", ""],
            ["train/a/edited.jpg", "changed", "train", "a", "train/a/edited.jpg", "train", "a", ""],
            ["train/a/gone.jpg", "removed", "", "", "train/a/gone.jpg", "train", "a", ""],
            [
                "train/b/x.jpg",
                "relabelled renamed",
                "train",
                "b",
                "train/a/x.jpg",
                "train",
                "a",
                "",
            ],
        ]
    assert "test/a/y.jpg (was train)" in cli("diff", *paths).stdout
    assert cli("diff", paths[0]).returncode == 2
