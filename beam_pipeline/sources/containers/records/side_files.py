"""What the files beside records declare: TFDS's features, label maps and lists of classes."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from beam_pipeline import storage
from beam_pipeline.dataset import keys
from beam_pipeline.errors import DataError
from beam_pipeline.sources.formats.parsing import fields
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.layout.class_names import given_class_names, read_names
from beam_pipeline.sources.layout.columns.cells import Declared
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.listing import paths

_LISTS = ("classes.txt", "labels.txt", "class_names.txt", "classnames.txt")
_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_TOKEN = re.compile(rf"#.*|(\w+)\s*:\s*({_STRING}|-?\d{{1,9}}\b)|([{{}}])")
_MOST_CLASSES = 100_000


def declared_beside(probe: InputProbe, folder: str, plan: ReadPlan) -> Declared:
    """In that folder, or in one above it in the input."""
    declared, files = Declared(), _files_near(probe, folder)
    if path := files.get("features.json"):
        plan.used.add(path)
        declared.is_tfds = True
        declared.classes |= _of_tfds(probe, path, files, plan)
    if path := next((p for name, p in sorted(files.items()) if name.endswith(".pbtxt")), None):
        plan.use(probe.text(path))
        declared.classes[keys.OBJECT_LABEL] = _label_map("".join(probe.text(path).lines()), path)
    names = given_class_names(probe.options)
    if not names and (path := next(filter(None, map(files.get, _LISTS)), None)):
        plan.use(probe.text(path))
        names = read_names(probe.text(path))
    if not all(map(str.isdecimal, names)):
        declared.listed = dict(enumerate(names))
    return declared


def _files_near(probe: InputProbe, folder: str) -> dict[str, str]:
    above = _files_near(probe, paths.parent(folder)) if len(folder) > len(probe.root) else {}
    # The Object Detection API's tutorials keep the label map in either place.
    maps = {file.uri.rpartition("/")[2]: file.uri for file in probe.files(".pbtxt")}
    own = {name: storage.join(folder, name) for name in probe.file_names(folder)}
    return (above or (maps if len(maps) == 1 else {})) | own


def _of_tfds(
    probe: InputProbe, path: str, files: dict[str, str], plan: ReadPlan
) -> Iterator[tuple[str, dict[int, str]]]:
    try:
        counts = list(_class_counts(json.loads("".join(probe.text(path).lines())), ""))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise DataError(f"{path} is damaged, or not TFDS's.\nRestore it, or remove it.") from None
    for key, count in counts:
        spellings = (f"{key.replace('/', mark)}.labels.txt" for mark in "-.")
        names = list(map(str, range(min(count, _MOST_CLASSES))))
        if listed := next(filter(None, map(files.get, spellings)), None):
            plan.use(probe.text(listed))
            names = [line.strip() for line in probe.text(listed).lines() if line.strip()]
        yield key, dict(enumerate(names))


def _class_counts(feature: Any, key: str) -> Iterator[tuple[str, int]]:
    if "classLabel" in feature:
        yield key, int(feature["classLabel"].get("numClasses", 0))
    for name, inner in feature.get("featuresDict", {}).get("features", {}).items():
        yield from _class_counts(inner, f"{key}/{name}".lstrip("/"))
    if "sequence" in feature:
        yield from _class_counts(feature["sequence"].get("feature", {}), key)


def _label_map(text: str, path: str) -> dict[int, str]:
    """An item's display name counts before its name, which may be a code."""
    names, depth, item = {}, 0, dict[str, str]()
    for key, value, brace in _TOKEN.findall(text):
        depth += {"{": 1, "}": -1}.get(brace, 0)
        if key and depth == 1:
            item[key] = value
        elif brace == "}" and not depth:
            try:
                spelt = (item.get("display_name") or item["name"])[1:-1].encode()
                names[int(item["id"])] = fields.class_name(_unescaped(spelt), "a name")
            except (KeyError, ValueError, fields.ParseError):
                raise DataError(
                    f"{path}: item {len(names) + 1} lacks a valid id or name.\nCorrect it."
                ) from None
            item = {}
    return dict(sorted(names.items()))


def _unescaped(text: bytes) -> str:
    return codecs.escape_decode(text)[0].decode()


def absent_splits(probe: InputProbe, folder: str, present: set[str | None]) -> Iterator[str]:
    """Those that TFDS's description has."""
    if "dataset_info.json" in probe.file_names(folder):
        file = probe.text(storage.join(folder, "dataset_info.json"))
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            for name in (each["name"] for each in json.loads("".join(file.lines()))["splits"]):
                if roles.read_name(name).split not in present:
                    yield f"{file.path} describes the split {name}, and its files are not there."
