"""Applies `--rename_classes`, `--keep_classes` and `--drop_classes` to labels and boxes."""

from collections.abc import Iterable
from typing import NamedTuple

from beam_pipeline.sample import Box


class ClassEdits(NamedTuple):
    """The classes to rename, to keep and to drop."""

    # The new name for each old name. Classes that get the same new name are merged.
    renames: dict[str, str]
    # These two are ordered sets of names after renaming. If `keep` is empty, all classes are kept.
    keep: dict[str, None]
    drop: dict[str, None]

    def apply_to_name(self, name: str) -> str | None:
        """Returns a class's name after renaming, or None if the class is left out."""
        name = self.renames.get(name, name)
        if name in self.drop:
            return None
        if self.keep and name not in self.keep:
            return None
        return name

    def apply_to_names(self, names: Iterable[str]) -> tuple[str, ...]:
        """Returns the new names of the classes that are kept, in order and without repeats."""
        return tuple(dict.fromkeys(filter(None, map(self.apply_to_name, names))))

    def apply_to_objects(self, objects: Iterable[Box]) -> tuple[Box, ...]:
        """Returns the objects whose classes are kept, with their labels renamed."""
        kept = []
        for box in objects:
            new_name = self.apply_to_name(box.label)
            if new_name:
                kept.append(box._replace(label=new_name))
        return tuple(kept)
