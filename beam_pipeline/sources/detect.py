"""Chooses the format of an input."""

import importlib
import typing
from collections.abc import Iterator
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.config.values import AnnotationFormatName
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import commits
from beam_pipeline.errors import DataError, OutputError
from beam_pipeline.sample import image_formats
from beam_pipeline.sources import class_masks, folders, listing
from beam_pipeline.sources.formats import AnnotationFormat, table
from beam_pipeline.sources.parsing.json_stream import is_json
from beam_pipeline.sources.path_resolver import NoImagesError
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.tasks import ReadPlan, Result, Task
from beam_pipeline.storage.base import is_hidden

FORMATS: dict[str, AnnotationFormat] = {
    name: importlib.import_module(f"beam_pipeline.sources.formats.{name}").FORMAT
    for name in typing.get_args(AnnotationFormatName)
}


@dataclass(frozen=True)
class OpenInput(Task):
    """The first task of every run."""

    options: SourceOptions

    def run(self) -> Iterator[Task | Result]:
        options, probe = self.options, InputProbe(self.options)
        if not probe.is_file:
            _check_folder(probe)
        name, plan = _plan_file(probe) if probe.is_file else _plan_folder(probe)
        if name != "table":
            table.check_no_column_flags(options, f"{options.input} is read as {name}")
        plan.metadata.input_formats.add(name)
        if masks := options.class_masks:
            if name not in FORMATS:
                plan.tasks = [class_masks.ThroughJoin(t, probe.root, masks) for t in plan.tasks]
            plan.tasks.append(class_masks.list_masks(probe, masks, plan.image_folders))
        yield plan.metadata
        yield plan.diagnostics
        yield from plan.tasks


def _check_folder(probe: InputProbe) -> None:
    root, output = probe.root, probe.options.output
    if not probe.holds_anything(root):
        raise DataError(f"There is nothing at {root}.\nCheck the spelling of --input.")
    # Nothing in the output is read. Pictures in a data set were put there after it was written.
    if listing.excluded_prefix(root, output) and not commits.last_number(output):
        for name in (entry.name for entry in storage.walk(output)):
            if image_formats.has_image_name(name) and not is_hidden(name):
                raise OutputError(
                    f"--output {output} lies in the input and holds images, such as {name}, which "
                    "would be left out.\nChoose a new or an empty folder."
                )


def _plan_file(probe: InputProbe) -> tuple[str, ReadPlan]:
    path, name = probe.options.input, probe.options.input_format
    if name == "auto":
        # A tool's own sign says more than an extension.
        claimants = [n for n, each in FORMATS.items() if each.claims and each.claims(path)]
        name = max(claimants, key=lambda n: FORMATS[n].is_last_resort, default="")
    elif name == "vertex" and not is_json(path):
        # Vertex imports AutoML's CSV too.
        name = "table"
    if name not in FORMATS or not FORMATS[name].claims or image_formats.has_image_name(path):
        raise DataError(
            f"{path} is a file, and not one of annotations that can be read"
            f"{f' as {name}' if name else ''}.\nPoint --input at a folder of images, or at a CSV, "
            "JSON, XML or YAML file that annotates many. Where each image has a file of its own, "
            "as in Pascal VOC, give the folder. Unpack archives, and save spreadsheets as CSV."
        )
    return name, FORMATS[name].plan(probe, [path])


def _plan_folder(probe: InputProbe) -> tuple[str, ReadPlan]:
    options = probe.options
    if options.input_format in FORMATS:
        source = FORMATS[options.input_format]
        if not (evidence := source.find(probe)):
            raise DataError(
                f"{options.input} has no {source.looks_for}, at its top or in a folder named for "
                "annotations or a split.\nGive the annotation file as --input, or choose another "
                "--input_format."
            )
        return options.input_format, source.plan(probe, evidence)
    if options.input_format == "auto" and (detected := _detect(probe)):
        return detected
    if options.image_root:
        raise DataError(
            f"--image_root is for annotation files, and none was found in {options.input}.\n"
            "Give the annotation file as --input, or drop --image_root."
        )
    return folders.plan(probe)


def _detect(probe: InputProbe) -> tuple[str, ReadPlan] | None:
    seen = _sightings(probe, last_resort=False)
    if not seen and not probe.has_class_folders():
        found = _sightings(probe, last_resort=True).items()
        seen = {name: each for name, each in found if _fits(probe, name, each)}
    if not seen:
        return None
    options = probe.options
    if "table" in seen and table.column_flags(options):
        seen = {"table": seen["table"]}
    elif not options.image_root and probe.has_class_folders():
        # A stray file that names none of these images leaves no doubt.
        if not (seen := {name: each for name, each in seen.items() if _fits(probe, name, each)}):
            return None
        seen["folders"] = ["class folders"]
    if len(seen) > 1:
        sightings = "".join(f"  {name}: {', '.join(each[:3])}\n" for name, each in seen.items())
        raise DataError(
            f"{options.input} can be read in {len(seen)} ways:\n{sightings}"
            f"Choose with --input_format {' or --input_format '.join(seen)}."
        )
    [(name, evidence)] = seen.items()
    try:
        return name, FORMATS[name].plan(probe, evidence)
    except NoImagesError as error:
        hint = f"To read the images without {evidence[0]}, set --input_format folders."
        raise DataError(f"{error.message}\n{hint}") from None


def _sightings(probe: InputProbe, last_resort: bool) -> dict[str, list[str]]:
    asked = (name for name, each in FORMATS.items() if each.is_last_resort == last_resort)
    return {name: files for name in asked if (files := FORMATS[name].find(probe))}


def _fits(probe: InputProbe, name: str, evidence: list[str]) -> bool:
    """A faulty file may be the one that the user means, so it leaves the choice to them."""
    try:
        FORMATS[name].plan(probe.inside_only(), evidence)
    except NoImagesError:
        return False
    except DataError:
        pass
    return True
