"""Reads the files beside records that name classes: TFDS's features, label maps and lists."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterable, Iterator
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

_CLASS_LISTS = ("classes.txt", "labels.txt", "class_names.txt", "classnames.txt")
_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# A token of a label map: a comment, a key with its value, or a brace.
_TOKEN = re.compile(rf"#.*|(\w+)\s*:\s*({_STRING}|-?\d{{1,9}}\b)|([{{}}])")
_MOST_CLASSES = 100_000


def declared_beside(probe: InputProbe, folder: str, plan: ReadPlan) -> Declared:
    """Returns what the files in a folder, or above it in the input, declare about the classes.

    --class_names replaces any list of classes there. Each file that is read is noted in the plan.
    """
    declared = Declared()
    files = _files_near(probe, folder)

    features = files.get("features.json")
    if features:
        plan.used.add(features)
        declared.is_tfds = True
        declared.classes |= _tfds_classes(probe, features, files, plan)

    label_maps = [files[name] for name in sorted(files) if name.endswith(".pbtxt")]
    if label_maps:
        file = probe.text(label_maps[0])
        plan.use(file)
        declared.classes[keys.OBJECT_LABEL] = _parse_label_map("".join(file.lines()), file.path)

    names = given_class_names(probe.options)
    class_list = _first_present(files, _CLASS_LISTS)
    if not names and class_list:
        plan.use(probe.text(class_list))
        names = read_names(probe.text(class_list))
    if not all(map(str.isdecimal, names)):
        declared.listed = dict(enumerate(names))
    return declared


def _files_near(probe: InputProbe, folder: str) -> dict[str, str]:
    """Maps the names of the files in a folder and above it to their paths. The nearest wins."""
    files = {}
    if len(folder) > len(probe.root):
        files = _files_near(probe, paths.parent(folder))
    if not files:
        # The Object Detection API's tutorials may keep the label map in another folder.
        label_maps = {file.uri.rpartition("/")[2]: file.uri for file in probe.files(".pbtxt")}
        if len(label_maps) == 1:
            files = label_maps
    return files | {name: storage.join(folder, name) for name in probe.file_names(folder)}


def _first_present(files: dict[str, str], names: Iterable[str]) -> str | None:
    return next((files[name] for name in names if name in files), None)


def _tfds_classes(
    probe: InputProbe, path: str, files: dict[str, str], plan: ReadPlan
) -> Iterator[tuple[str, dict[int, str]]]:
    """Yields each key of classes in TFDS's features.json, with the name of each class number."""
    try:
        features = json.loads("".join(probe.text(path).lines()))
        counts = list(_class_counts(features, ""))
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise DataError(
            f"{path} is damaged, or was not written by TFDS.\nRestore it, or remove it."
        ) from None
    for key, count in counts:
        file_names = [f"{key.replace('/', separator)}.labels.txt" for separator in "-."]
        class_list = _first_present(files, file_names)
        if class_list:
            plan.use(probe.text(class_list))
            names = [line.strip() for line in probe.text(class_list).lines() if line.strip()]
        else:
            names = [str(number) for number in range(min(count, _MOST_CLASSES))]
        yield key, dict(enumerate(names))


def _class_counts(feature: Any, key: str) -> Iterator[tuple[str, int]]:
    """Yields the key and the number of classes of each class label in a TFDS feature."""
    if "classLabel" in feature:
        yield key, int(feature["classLabel"].get("numClasses", 0))
    for name, inner in feature.get("featuresDict", {}).get("features", {}).items():
        yield from _class_counts(inner, f"{key}/{name}".lstrip("/"))
    if "sequence" in feature:
        yield from _class_counts(feature["sequence"].get("feature", {}), key)


def _parse_label_map(text: str, path: str) -> dict[int, str]:
    """Returns the class name for each id in a label map of the Object Detection API.

    An item's display name is preferred to its name, which may be a code.
    """
    names = {}
    depth = 0
    item: dict[str, str] = {}
    for key, value, brace in _TOKEN.findall(text):
        if brace == "{":
            depth += 1
        elif brace == "}":
            depth -= 1
        if key and depth == 1:
            item[key] = value
        elif brace == "}" and not depth:
            try:
                quoted_name = item.get("display_name") or item["name"]
                names[int(item["id"])] = fields.class_name(_unquote(quoted_name), "a name")
            except (KeyError, ValueError, fields.ParseError):
                raise DataError(
                    f"{path}: item {len(names) + 1} lacks a valid id or name.\nCorrect it."
                ) from None
            item = {}
    return dict(sorted(names.items()))


def _unquote(quoted: str) -> str:
    """Returns a string without its quotes, with its escapes decoded as UTF-8 bytes."""
    return codecs.escape_decode(quoted[1:-1].encode())[0].decode()


def absent_split_warnings(
    probe: InputProbe, folder: str, present: set[str | None]
) -> Iterator[str]:
    """Yields a warning for each split in a folder's TFDS description that is not `present`."""
    if "dataset_info.json" not in probe.file_names(folder):
        return
    file = probe.text(storage.join(folder, "dataset_info.json"))
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        description = json.loads("".join(file.lines()))
        for split in description["splits"]:
            name = split["name"]
            if roles.read_name(name).split not in present:
                yield f"{file.path} describes the split {name}, and its files are not there."
