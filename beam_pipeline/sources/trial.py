"""Tries a reading of the input on the sample of its listing, and counts what that would give."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pydantic

from beam_pipeline import stops
from beam_pipeline.config import values
from beam_pipeline.config.views import SourceOptions
from beam_pipeline.dataset import manifest
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.sample import Sample
from beam_pipeline.sample.split_names import TRAIN, split_order
from beam_pipeline.sources.joining import join, losses
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.read_plan import FileSorter, ReadPlan
from beam_pipeline.sources.listing import FileBatch, ListFiles
from beam_pipeline.sources.rows import Joinable
from beam_pipeline.sources.scan_result import Diagnostics
from beam_pipeline.sources.tasks import Task
from beam_pipeline.storage.mount import Mount

# The parser of each flag that a reading may set, if the flag's value is not plain text.
_FLAG_TYPES: dict[str, Any] = {
    "accept": values.StopNames,
    "box_columns": values.Names,
    "caption_column": values.Names,
    "class_names": values.NamesOrFile,
    "drop_classes": values.NamesOrFile,
    "include": values.Kinds,
    "label_column": values.Names,
    "label_pattern": values.LabelPattern,
    "line_format": values.LineFormat,
    "path_pattern": values.PathPatterns,
    "table": values.Locations,
}
# A trial reads at most this many rows of each annotation file.
_MOST_RESULTS_PER_TASK = 200_000
_CLASSES_SHOWN = 3


def with_flags(options: SourceOptions, flags: stops.Flags) -> SourceOptions:
    """Returns the options that the user's command would have with the flags of a way.

    Flags that reading does not use, such as --mask_values, are left out.
    """
    changes = {}
    for name, value in flags.items():
        if name in _FLAG_TYPES:
            changes[name] = pydantic.TypeAdapter(_FLAG_TYPES[name]).validate_python(value)
        elif name in options._fields:
            changes[name] = value
    changes["accept"] = (*options.accept, *changes.get("accept", ()))
    return options._replace(**changes)


@dataclass
class Outcome:
    """What one reading gives. The counts are estimates, unless `is_exact` is set."""

    is_exact: bool
    images_by_split: Counter[str] = field(default_factory=Counter)
    # The numbers of boxes, masks and captions.
    annotations: Counter[str] = field(default_factory=Counter)
    classes: set[str] = field(default_factory=set)
    rejected: int = 0
    # The names of the stops at which a run would ask about lost images or annotations.
    doubts: list[str] = field(default_factory=list)

    @property
    def works(self) -> bool:
        """Returns whether a run would find images, reject none of them, and not stop to ask."""
        return bool(self.images_by_split) and not self.rejected and not self.doubts

    def add(self, sample: Sample, weight: float) -> None:
        """Counts a sample, which stands for `weight` images."""
        lacks_mask = bool(sample.problem and sample.problem[0] == "no_class_mask")
        if lacks_mask and self.is_exact:
            # `mask_evidence` adds --max_rejected to a reading that leaves images out.
            return
        # In a partial sample, an image's mask may just not be among the examples.
        if sample.problem and not lacks_mask:
            self.rejected += 1
            return
        # A Counter holds floats just as well, though its type says otherwise.
        share: Any = weight
        self.images_by_split[sample.split or TRAIN] += share
        self.annotations["box"] += share * len(sample.objects)
        self.annotations["mask"] += share * bool(sample.class_mask or lacks_mask)
        self.annotations["caption"] += share * len(sample.captions)
        self.classes.update(sample.labels, (box.label for box in sample.objects))

    def __str__(self) -> str:
        """Returns a phrase such as "8 images (6 train, 2 test), 2 classes (cat, dog)"."""
        images = _counted(self.images_by_split.total(), "image")
        if not self.is_exact:
            images = f"about {images}"
        splits = sorted(self.images_by_split, key=split_order)
        if splits != [TRAIN]:
            counts = (f"{round(self.images_by_split[split]):,} {split}" for split in splits)
            images += f" ({', '.join(counts)})"

        classes = "no classes"
        if self.classes:
            shown = sorted(self.classes)[:_CLASSES_SHOWN]
            if len(self.classes) > _CLASSES_SHOWN:
                shown.append("...")
            classes = f"{_counted(len(self.classes), 'class')} ({', '.join(shown)})"
        annotations = [_counted(count, kind) for kind, count in self.annotations.items() if count]
        return ", ".join([images, classes, *annotations])


def _counted(count: float, noun: str) -> str:
    if round(count) == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("s", "x")) else "s"
    return f"{round(count):,} {noun}{ending}"


def read_sample(probe: InputProbe, plan: ReadPlan) -> Outcome:
    """Returns what a plan gives for the example files of the listing, scaled to all files.

    It reads them as a run would, and raises DataError wherever that run would. No image is decoded.
    """
    options = probe.options
    diagnostics = Diagnostics()
    diagnostics.merge(plan.diagnostics)
    samples: list[Sample] = []
    items_by_key = defaultdict(list)
    for result in _results(probe, plan):
        if isinstance(result, Joinable):
            items_by_key[result.key].append(result)
        elif isinstance(result, pa.Table):
            samples += to_samples(result)
        elif isinstance(result, Diagnostics):
            diagnostics.merge(result)
    rows = [
        row for items in items_by_key.values() for row in join.join(items, options, diagnostics)
    ]
    samples += to_samples(manifest.from_dicts(rows))

    # Each example file stands for an equal share of its group.
    weights = {
        file.uri: group.count / len(group.files) for group in probe.groups for file in group.files
    }
    is_exact = not probe.is_file and all(group.is_whole for group in probe.groups)
    outcome = Outcome(is_exact)
    dropped = set() if isinstance(options.drop_classes, str) else set(options.drop_classes)
    for sample in samples:
        if sample.labels and dropped.issuperset(sample.labels):
            continue
        if sample.uri in weights:
            outcome.add(sample, weights[sample.uri])
        elif not probe.is_listed(sample.uri):
            outcome.add(sample, 1)
        elif is_exact:
            # An annotation names an image that is not there.
            outcome.rejected += 1
    # In a partial sample, many annotations lack their images, and that is no loss.
    if is_exact:
        doubts = losses.doubts(diagnostics, options.splits.keys())
        outcome.doubts = [doubt.name for doubt in doubts if doubt.name not in options.accept]
    return outcome


def _results(probe: InputProbe, plan: ReadPlan) -> Iterator[Any]:
    """Yields the results of sorting out the example files, and of running the plan's tasks."""
    sorter = FileSorter(plan, probe.roles, probe.options, join_buckets=1, mount=Mount(""))
    examples = FileBatch.of([file for group in probe.groups for file in group.files])
    waiting = [*sorter.sort_out(examples), *plan.tasks]
    while waiting:
        item = waiting.pop()
        if not isinstance(item, Task):
            yield item
        elif not isinstance(item, ListFiles):
            waiting += itertools.islice(item.run(), _MOST_RESULTS_PER_TASK)
