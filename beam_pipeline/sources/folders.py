"""Images in folders: `split/class/...`, `class/...`, or images only."""

from dataclasses import dataclass

from beam_pipeline import storage
from beam_pipeline.sample import Sample
from beam_pipeline.sample.split_names import split_named
from beam_pipeline.sources import listing, paths
from beam_pipeline.sources.probe import InputProbe
from beam_pipeline.sources.tasks import ReadPlan
from beam_pipeline.storage import Entry


@dataclass(frozen=True)
class FolderRule:
    root: str
    has_splits: bool
    has_classes: bool

    def __call__(self, entry: Entry) -> Sample:
        name = listing.image_id(entry.name)
        folders = [folder for folder in name.split("/")[:-1] if folder]
        uri = storage.join(self.root, entry.name)
        sample = Sample(name, uri, size=entry.size, version=entry.version)
        if self.has_splits:
            sample.split = split_named(folders.pop(0)) if folders else None
            if sample.split is None:
                detail = "it lies beside the split folders; move it into one, or out of the input"
                sample.problem = "outside_splits", detail
                return sample
        if self.has_classes and folders:
            sample.labels = (folders[0],)
        return sample


def has_split_folders(found: InputProbe, root: str) -> bool:
    """One `train` among `bus` and `car` is a class, unless it has class folders of its own."""
    folders = found.folders(root)
    named = [name for name in folders if split_named(name)]
    if not named or len(named) == len(folders):
        return bool(named)
    if len(set(map(split_named, named))) > 1:
        return True
    is_minority = len(folders) > 3 * len(named)
    return not is_minority and bool(found.folders(storage.join(root, named[0])))


def plan(found: InputProbe) -> tuple[str, ReadPlan]:
    """The format's name, and its plan."""
    config, root = found.config, found.root
    if config.class_masks and len(only := found.folders(root)) == 1 and paths.names_images(only[0]):
        # `images` beside `masks` is no class.
        root = storage.join(root, only[0])
    has_classes = config.input_format != "flat" and "labels" in config.include
    rule = FolderRule(root, has_split_folders(found, root), has_classes)
    made = ReadPlan([listing.ListImages(root, config.output, rule)], image_folders=[root])
    return "folders" if found.folders(root) and has_classes else "flat", made
