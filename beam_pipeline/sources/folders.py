"""Images in folders: `split/class/...`, `class/...`, or images only."""

from collections.abc import Iterator
from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.sample import Blob, Sample, image_formats
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources import listing, paths
from beam_pipeline.sources.findings import Diagnostics
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.rows import extension
from beam_pipeline.sources.tasks import ReadPlan

# Others are counted together, so that the kinds stay few.
_NAMED_KINDS = set(
    ".txt .md .csv .tsv .json .jsonl .xml .yaml .yml .zip .tar .gz .tgz .7z .rar .pdf .svg .mp4 "  # noqa: SIM905
    ".mov .dcm .npy .parquet .tfrecord .tfrec .jxl .psd".split()
)


@dataclass(frozen=True)
class FolderRule:
    root: str
    has_splits: bool
    has_classes: bool

    def sort_out(self, files: list[Blob], diagnostics: Diagnostics) -> Iterator[Sample]:
        unclear = []
        for file in files:
            if image_formats.has_image_name(file.uri):
                yield self._sample(file)
            else:
                unclear.append(file)
        for file, is_image in zip(unclear, storage.overlapped(_sniff, unclear), strict=True):
            if is_image:
                yield self._sample(file)
            else:
                kind = extension(file.uri)
                diagnostics.ignored[kind if kind in _NAMED_KINDS else "other"] += 1

    def _sample(self, file: Blob) -> Sample:
        name = listing.image_id(file.uri[paths.id_start(file.uri, self.root) :])
        folders = [folder for folder in name.split("/")[:-1] if folder]
        sample = Sample(name, file.uri, size=file.size, version=file.version)
        if self.has_splits:
            sample.split = split_named(folders.pop(0)) if folders else None
            if sample.split is None:
                detail = "it lies beside the split folders; move it into one, or out of the input"
                sample.problem = "outside_splits", detail
                return sample
        if self.has_classes and folders:
            sample.labels = (folders[0],)
        return sample


def _sniff(file: Blob) -> str | None:
    length = min(file.size, image_formats.HEAD_BYTES)
    return image_formats.format_of(storage.read(file.uri, 0, length)) if length else None


def has_split_folders(probe: InputProbe, root: str) -> bool:
    """One `train` among `bus` and `car` is a class, unless it has class folders of its own."""
    folders = probe.folders(root)
    named = [name for name in folders if split_named(name)]
    if not named or len(named) == len(folders):
        return bool(named)
    if len(set(map(split_named, named))) > 1:
        return True
    is_minority = len(folders) > 3 * len(named)
    return not is_minority and bool(probe.folders(storage.join(root, named[0])))


def plan(probe: InputProbe) -> tuple[str, ReadPlan]:
    """The format's name, and its plan."""
    options, root = probe.options, probe.root
    if (
        options.class_masks
        and len(only := probe.folders(root)) == 1
        and paths.names_images(only[0])
    ):
        # `images` beside `masks` is no class.
        root = storage.join(root, only[0])
    has_classes = options.input_format != "flat" and "labels" in options.include
    rule = FolderRule(root, has_split_folders(probe, root), has_classes)
    made = ReadPlan(
        [listing.ListFiles(root, rule.sort_out, (options.output,))], image_folders=[root]
    )
    return "folders" if probe.folders(root) and has_classes else "flat", made
