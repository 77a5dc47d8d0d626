"""Several inputs as one."""

import dataclasses
import posixpath
from collections.abc import Sequence

from beam_pipeline.sample.batches import Batch
from beam_pipeline.sources import inventory, listing, paths
from beam_pipeline.sources.containers.archives import placing
from beam_pipeline.sources.findings import Finding, SourceMetadata

# More than any place that an input gives a class.
_PLACES_PER_INPUT = 10**20


def names_of(inputs: Sequence[str]) -> list[str]:
    """What each one's ids start with: as much of the end of its path as tells it apart."""
    whole = [paths.parts(listing.image_id(each)) for each in inputs]
    short = [[*steps[:-1], _stem(steps[-1])] for steps in whole]
    steps = short if len(set(map(tuple, short))) == len(short) else whole
    names = []
    for number, own in enumerate(steps):
        others = steps[:number] + steps[number + 1 :]
        ends = (own[-n:] for n in range(1, len(own) + 1) if all(o[-n:] != own[-n:] for o in others))
        names.append("_".join(next(ends, [*own, str(number + 1)])))
    return [f"{name}_{n + 1}" if names.count(name) > 1 else name for n, name in enumerate(names)]


def _stem(name: str) -> str:
    is_known = inventory.kind_of(name) != inventory.OTHER and not placing.has_archive_name(name)
    return posixpath.splitext(name)[0] if is_known else placing.stem(name)


def named(samples: Batch, name: str) -> Batch:
    return samples.with_columns(id=[f"{name}/{each.lstrip('/')}" for each in samples["id"]])


def in_turn(finding: Finding, number: int) -> Finding:
    """The classes that an earlier input declares come first."""
    if not isinstance(finding, SourceMetadata):
        return finding
    places = {c: number * _PLACES_PER_INPUT + at for c, at in finding.declared_classes.items()}
    return dataclasses.replace(finding, declared_classes=places)
