"""Chooses the source for an input."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from beam_pipeline.config.convert import Config
from beam_pipeline.errors import DataError
from beam_pipeline.sample import image_formats
from beam_pipeline.sources import annotation_files, class_masks, folders
from beam_pipeline.sources.formats import coco, table, vertex, voc, yolo, yolo_layout
from beam_pipeline.sources.parsing.json_stream import is_list
from beam_pipeline.sources.path_resolver import NoImagesError
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.rows import extension
from beam_pipeline.sources.tasks import ReadPlan, Result, Task


class Source(NamedTuple):
    # The files or folders of this format in a folder.
    find: Callable[[InputProbe], list[str]]
    plan: Callable[[InputProbe, list[str]], ReadPlan]
    # For the message if `find` finds none.
    looks_for: str


SOURCES = {
    "coco": Source(coco.find, coco.plan, "JSON file with `images` and `annotations`"),
    "voc": Source(voc.find, voc.plan, "XML file with an <annotation>"),
    "yolo": Source(yolo_layout.find, yolo.plan, "YAML file with `names`, or label file"),
    "vertex": Source(
        vertex.find,
        functools.partial(annotation_files.plan_files, read=vertex.read),
        "JSONL file with `imageGcsUri`",
    ),
    "table": Source(table.find, table.plan, "CSV, TSV or JSONL file that names its images"),
}
_FILE_FORMATS = (
    {".json": "coco", ".txt": "table"}
    | dict.fromkeys(table.EXTENSIONS, "table")
    | dict.fromkeys(yolo_layout.YAML, "yolo")
)


@dataclass(frozen=True)
class OpenInput(Task):
    """The first task of every run."""

    config: Config

    def run(self) -> Iterator[Task | Result]:
        config, found = self.config, InputProbe(self.config)
        name, plan = _plan_file(found) if found.is_file else _plan_folder(found)
        if name != "table":
            table.check_no_column_flags(config, f"{config.input} is read as {name}")
        plan.notes.input_formats.add(name)
        if masks := config.class_masks:
            if name not in SOURCES:
                plan.tasks = [class_masks.ThroughJoin(t, found.root, masks) for t in plan.tasks]
            plan.tasks.append(class_masks.scan_masks(found, masks, plan.image_folders))
        yield plan.notes
        yield from plan.tasks


def _plan_file(found: InputProbe) -> tuple[str, ReadPlan]:
    path, name = found.config.input, str(found.config.input_format)
    if name == "auto":
        name = _FILE_FORMATS.get(extension(path), "")
    if name in ("table", "vertex", "coco") and extension(path).startswith((".json", ".ndjson")):
        if found.config.input_format == "auto":
            name = "vertex" if vertex.is_vertex(path) else "table" if is_list(path) else name
    elif name == "vertex":
        # Vertex imports AutoML's CSV too.
        name = "table"
    if name not in SOURCES or name == "voc" or image_formats.has_image_name(path):
        raise DataError(
            f"{path} is a file, and not one of annotations that can be read"
            f"{f' as {name}' if name else ''}.\nPoint --input at a folder of images, or at a CSV, "
            "TSV, JSONL, COCO JSON or YOLO YAML file. For Pascal VOC, give the folder. Unpack "
            "archives, and save spreadsheets as CSV."
        )
    return name, SOURCES[name].plan(found, [path])


def _plan_folder(found: InputProbe) -> tuple[str, ReadPlan]:
    config = found.config
    if config.input_format in SOURCES:
        source = SOURCES[config.input_format]
        if not (evidence := source.find(found)):
            raise DataError(
                f"{config.input} has no {source.looks_for}, at its top or in a folder named for "
                "annotations or a split.\nGive the annotation file as --input, or choose another "
                "--input_format."
            )
        return config.input_format, source.plan(found, evidence)
    if config.input_format == "auto" and (detected := _detect(found)):
        return detected
    if config.image_root:
        raise DataError(
            f"--image_root is for annotation files, and none was found in {config.input}.\n"
            "Give the annotation file as --input, or drop --image_root."
        )
    return folders.plan(found)


def _detect(found: InputProbe) -> tuple[str, ReadPlan] | None:
    seen = {name: files for name, source in SOURCES.items() if (files := source.find(found))}
    if not seen:
        return None
    config = found.config
    if "table" in seen and table.column_flags(config):
        seen = {"table": seen["table"]}
    elif not config.image_root and found.has_class_folders():
        # A stray file that names none of these images leaves no doubt.
        if not (seen := {name: each for name, each in seen.items() if _fits(found, name, each)}):
            return None
        seen["folders"] = ["class folders"]
    if len(seen) > 1:
        sightings = "".join(f"  {name}: {', '.join(each[:3])}\n" for name, each in seen.items())
        raise DataError(
            f"{config.input} can be read in {len(seen)} ways:\n{sightings}"
            f"Choose with --input_format {' or --input_format '.join(seen)}."
        )
    [(name, evidence)] = seen.items()
    try:
        return name, SOURCES[name].plan(found, evidence)
    except NoImagesError as error:
        hint = f"To read the images without {evidence[0]}, set --input_format folders."
        raise DataError(f"{error.message}\n{hint}") from None


def _fits(found: InputProbe, name: str, evidence: list[str]) -> bool:
    """A faulty file may be the one that the user means, so it leaves the choice to them."""
    try:
        SOURCES[name].plan(found.inside_only(), evidence)
    except NoImagesError:
        return False
    except DataError:
        pass
    return True
