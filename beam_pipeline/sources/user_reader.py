"""Reads an input with the user's --reader, a generator of samples that replaces detection."""

import dataclasses
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from beam_pipeline.config.transform import UserCode
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset.samples import RowBatcher, to_row
from beam_pipeline.errors import DataError, StorageError
from beam_pipeline.sample import Blob, Sample
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources.containers import data_set
from beam_pipeline.sources.containers.spill_file import SpillFile
from beam_pipeline.sources.input_path import InputFiles, InputPath
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import ReadPlan
from beam_pipeline.sources.scan_result import Diagnostics
from beam_pipeline.sources.tasks import Result, Task
from beam_pipeline.sources.user_samples import accept_sample, repeated_id_error, with_group
from beam_pipeline.storage.mount import Mount

_NAMES_TO_SHOW = 8


def plan(probe: InputProbe, mount: Mount) -> ReadPlan:
    """Returns the plan that leaves the input to the reader.

    Among several inputs, one that is a data set is read as such.
    """
    options = probe.options
    read_plan = data_set.plan(probe) if options.is_merged else None
    if read_plan:
        return read_plan
    assert options.reader
    read_plan = ReadPlan(tasks=[RunReader(options.reader, options, mount)], read_records=_skip)
    read_plan.metadata.input_formats.add("reader")
    return read_plan


def _skip(files: list[Blob]) -> Iterator[Result]:
    return iter(())


def refusing_repeated_paths(items: Iterable[Any], options: SourceOptions) -> Iterator[Any]:
    """Yields what indexing archives gave. Raises DataError if one image would hide another."""
    for item in items:
        if isinstance(item, Diagnostics) and item.repairs["archive_name_prefixed"]:
            raise DataError(
                f"Several archives in {options.input} have images of the same path, and --reader "
                "would see only one of each.\nGive each archive as an --input of its own."
            )
        yield item


@dataclass(frozen=True)
class RunReader(Task):
    """A task that runs the user's generator to its end, and turns its samples into rows."""

    reader: UserCode
    options: SourceOptions
    mount: Mount

    def run(self) -> Iterator[Result]:
        """Yields tables of rows. Raises DataError if the reader fails, or yields no sample."""
        options = self.options
        batcher = RowBatcher()
        uri_by_id: dict[str, str] = {}
        with (
            tempfile.TemporaryDirectory(prefix="shardwright-") as copies,
            SpillFile(options, options.input, self.reader.digest) as spill_file,
        ):
            files = InputFiles(options, self.mount, copies)
            for item, generator in self._call(files):
                try:
                    sample = _accept(item, files, spill_file)
                    if sample.id in uri_by_id:
                        raise repeated_id_error(sample.id, 2, [uri_by_id[sample.id], sample.uri])
                except DataError as error:
                    raise DataError(f"{error.message}\n  {self._position(generator)}") from None
                uri_by_id[sample.id] = sample.uri
                yield from batcher.add(to_row(_as_options_ask(sample, options)))
            if not uri_by_id:
                raise DataError(
                    f"--reader {self.reader.spelling} yielded no sample for {options.input}."
                    f"{_contents(files)}\nLet it yield a Sample for each image."
                )
        yield from batcher.flush()

    def _call(self, files: InputFiles) -> Iterator[tuple[Any, Any]]:
        """Yields each of the reader's items together with its generator, and explains errors."""
        function = self.reader.load("--reader")
        try:
            generator = function(files.root)
            for item in () if generator is None else generator:
                yield item, generator
        except (MemoryError, StorageError):
            raise
        except (Exception, SystemExit) as error:
            contents = _contents(files) if isinstance(error, FileNotFoundError) else ""
            raise DataError(
                f"--reader failed on {self.options.input}: {self.reader.describe(error)}\n"
                f"Correct the reader, or the input.{contents}"
            ) from None

    def _position(self, generator: Any) -> str:
        """Returns the line at which the generator yielded, or else the reader's name."""
        frame = getattr(generator, "gi_frame", None)
        if frame and frame.f_code.co_filename == self.reader.file:
            return self.reader.show_line(frame.f_lineno)
        return f"--reader {self.reader.spelling}"


def _contents(files: InputFiles) -> str:
    """Returns a sentence that names the first files and subfolders of the input's folder."""
    names = files.names(files.folder)
    if not names:
        return ""
    more = ", ..." if len(names) > _NAMES_TO_SHOW else ""
    return f" {files.folder} holds: {', '.join(names[:_NAMES_TO_SHOW])}{more}"


def _accept(item: Any, files: InputFiles, spill_file: SpillFile) -> Sample:
    """Returns a checked copy of what the reader yielded, with its files located."""
    if not isinstance(item, Sample):
        raise DataError(f"--reader yielded {item!r:.80}.\nLet it yield only Sample objects.")
    image_id: Any = item.id
    # The path of a local copy differs from run to run, so it must not become an id.
    if isinstance(image_id, InputPath):
        item = dataclasses.replace(item, id=image_id.address)
    elif isinstance(image_id, str | os.PathLike):
        item = dataclasses.replace(item, id=files.without_copies(os.fspath(image_id)))
    return accept_sample(item, spill_file, files.locate)


def _as_options_ask(sample: Sample, options: SourceOptions) -> Sample:
    """Applies --include, --keep_columns and --group_by to a sample, and returns it."""
    if sample.split:
        sample.split = split_named(sample.split) or sample.split
    sample = with_group(sample, options.group_by)
    if not options.keeps_every_column:
        sample.columns = tuple(pair for pair in sample.columns if pair[0] in options.keep_columns)
    if "labels" not in options.include:
        sample.labels = ()
    if "captions" not in options.include:
        sample.captions = ()
    if not options.wants_objects:
        sample.objects = ()
    if "masks" not in options.include:
        sample.objects = tuple(box._replace(mask="") for box in sample.objects)
    if "keypoints" not in options.include:
        sample.objects = tuple(box._replace(keypoints=()) for box in sample.objects)
    return sample
