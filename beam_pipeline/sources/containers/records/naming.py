"""What the names of files of records say, together with a Hugging Face card."""

import posixpath
import re
from dataclasses import dataclass, replace

from beam_pipeline import storage
from beam_pipeline.sources.containers import configurations
from beam_pipeline.sources.containers.configurations import Configuration
from beam_pipeline.sources.containers.split_files import SplitFile
from beam_pipeline.sources.layout import roles
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.layout.roles import Roles
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import FileGroup

_RECORDS_NAME = re.compile(r"(?i)\.(tfrec|record|parquet|array_?record|riegeli)|\d-of-\d")


def has_records_name(path: str) -> bool:
    """Tells whether a file is named as files of records usually are."""
    return _RECORDS_NAME.search(posixpath.basename(path)) is not None


@dataclass(frozen=True)
class Naming:
    """Tells which files the input's card wants read, and the split that each is named for."""

    roles: Roles
    configuration: Configuration | None

    def is_wanted(self, path: str) -> bool:
        card = self.configuration
        return not card or not paths.is_inside(path, card.folder) or card.holds(path)

    def of(self, path: str) -> SplitFile:
        name = self.configuration and self.configuration.split_name(path)
        if name:
            # As a shard's name, it is compared with the names of the other splits.
            return SplitFile(path, roles.read_name(name).split, f"{name}-0-of-1")
        folder, name = posixpath.split(path)
        split = roles.read_name(name).split or self.roles.place(folder).split
        return SplitFile(path, split, self.roles.relative(path))


def find_configuration(probe: InputProbe, groups: list[FileGroup]) -> Configuration | None:
    """Returns the configuration to read, if the input is or wraps a Hugging Face repository."""
    if probe.is_file or configurations.STOP_NAME in probe.options.accept:
        return None
    known = [file.uri for group in groups for file in group.files if has_records_name(file.uri)]
    folder = paths.common_folder(known) if known else ""
    partly_seen = [group.folder for group in groups if not group.is_whole]
    while folder and paths.is_inside(folder, probe.root):
        if configurations.CARD in probe.file_names(folder):
            card = storage.join(folder, configurations.CARD)
            return configurations.choose(card, known, partly_seen)
        folder = folder.rpartition("/")[0]
    return None


def wanted_part(group: FileGroup, naming: Naming) -> FileGroup | None:
    """Returns the group without the files of other configurations, or None if none is left."""
    card = naming.configuration
    part = group.part(naming.is_wanted)
    if group.is_whole or not card:
        return part if part.files else None
    if not (part.files or card.may_use(group.folder)):
        return None
    # The share of a large folder is not known, and its sample may lack the wanted files.
    return replace(group, files=part.files or group.files)
