"""Works out the split of each file of records, from its name or from a Hugging Face card."""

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
    """The rules for which files of records are read, and which split each belongs to."""

    roles: Roles
    # The chosen configuration, if the input has a Hugging Face card.
    configuration: Configuration | None

    def is_wanted(self, path: str) -> bool:
        """Tells whether a file belongs to the chosen configuration, or is not covered by a card."""
        configuration = self.configuration
        if not configuration or not paths.is_inside(path, configuration.folder):
            return True
        return configuration.holds(path)

    def split_file(self, path: str) -> SplitFile:
        """Returns a file with its split, which the card, the file's name or its folders give."""
        card_split = self.configuration.split_name(path) if self.configuration else None
        if card_split:
            # Written as a shard's name, it is compared with the names of the other splits.
            return SplitFile(path, roles.read_name(card_split).split, f"{card_split}-0-of-1")
        folder, name = posixpath.split(path)
        split = roles.read_name(name).split or self.roles.parse_path(folder).split
        return SplitFile(path, split, self.roles.relative(path))


def find_configuration(probe: InputProbe, groups: list[FileGroup]) -> Configuration | None:
    """Returns the configuration to read, if the input is or wraps a Hugging Face repository."""
    if probe.is_file or configurations.STOP_NAME in probe.options.accept:
        return None
    known = []
    for group in groups:
        known += [file.uri for file in group.files if has_records_name(file.uri)]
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
    configuration = naming.configuration
    part = group.part(naming.is_wanted)
    if group.is_whole or not configuration:
        return part if part.files else None
    if not (part.files or configuration.may_use(group.folder)):
        return None
    # Only a sample of this large folder is known. It may lack the wanted files, and it does not
    # show how many of those there are, so the count stays.
    return replace(group, files=part.files or group.files)
