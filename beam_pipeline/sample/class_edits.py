"""Renaming, merging and leaving out classes."""

from collections.abc import Iterable
from typing import NamedTuple

from beam_pipeline.sample import Box


class ClassEdits(NamedTuple):
    renames: dict[str, str]
    # By their new names. Without any to keep, all are kept.
    keep: dict[str, None]
    drop: dict[str, None]

    def of(self, name: str) -> str | None:
        name = self.renames.get(name, name)
        return None if name in self.drop or (self.keep and name not in self.keep) else name

    def of_names(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self.of, names))))

    def of_objects(self, objects: Iterable[Box]) -> tuple[Box, ...]:
        return tuple(box._replace(label=new) for box in objects if (new := self.of(box.label)))
