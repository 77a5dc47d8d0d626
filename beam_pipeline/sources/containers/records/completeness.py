"""Stops the run if the containers that it would read are not exactly one whole data set."""

import posixpath
from collections import Counter
from typing import NamedTuple

from beam_pipeline import stops
from beam_pipeline.sources.containers import configurations
from beam_pipeline.sources.containers.archives import placing
from beam_pipeline.sources.containers.records.naming import has_records_name
from beam_pipeline.sources.containers.split_files import SHARD_NUMBER
from beam_pipeline.sources.layout.probe import InputProbe
from beam_pipeline.sources.listing import paths
from beam_pipeline.sources.listing.inventory import FileGroup

# Containers that are this many times larger than the loose images may be the real input.
_SIZE_RATIO = 100
_MOST_WAYS = 10


class _Series(NamedTuple):
    """A set of shards, such as those from `train-00000-of-00008` to `train-00007-of-00008`."""

    prefix: str
    total: int


def check_no_shard_is_missing(groups: list[FileGroup]) -> None:
    """Stops if fewer files are there than names such as `train-00000-of-00008` promise."""
    present: Counter[_Series] = Counter()
    examples: dict[_Series, str] = {}
    for group in groups:
        for file in group.files:
            name = posixpath.basename(file.uri)
            number = SHARD_NUMBER.search(name)
            if number and int(number[2]):
                series = _Series(prefix=name[: number.start()], total=int(number[2]))
                present[series] += 1
                examples[series] = min(file.uri, examples.get(series, file.uri))
    if all(group.is_whole for group in groups):
        # Several folders may each hold a whole series of one name.
        incomplete = [series for series, count in present.items() if count % series.total]
    elif sum(series.total for series in present) > sum(group.count for group in groups):
        # Only some names of a large folder are known, so only the totals can be compared.
        incomplete = [series for series, count in present.items() if count < series.total]
    else:
        incomplete = []
    if incomplete:
        series = max(incomplete, key=lambda series: (series.total, series.prefix))
        raise stops.stop(
            f"Some shards are not there. {examples[series]} is one of {series.total:,}.",
            stops.accepting("missing_shards", "To convert those that are there"),
            advice="If the input is still being copied, run the command again afterwards.",
        )


def check_one_tfds_version(probe: InputProbe, groups: list[FileGroup]) -> None:
    """Stops if the input has several versions or configurations that TFDS wrote."""
    all_folders = {group.folder for group in groups}
    folders = sorted(path for path in all_folders if "features.json" in probe.file_names(path))
    if len(folders) > 1:
        ways = [
            stops.Way(f"To read {probe.roles.relative(folder)}", {"input": folder})
            for folder in folders[:_MOST_WAYS]
        ]
        raise stops.stop(
            f"{probe.root} holds {len(folders)} versions or configurations that TFDS wrote.",
            *ways,
            stops.accepting(configurations.STOP_NAME, "To merge them all"),
        )


def check_loose_images_are_meant(probe: InputProbe) -> None:
    """Stops if a few loose images, such as a README's, would hide far larger containers."""
    options = probe.options
    if probe.is_file or options.image_root or "loose_images" in options.accept:
        return
    containers = []
    for group in probe.groups:
        if group not in probe.images and paths.is_inside(group.folder, probe.root):
            containers += [file for file in group.files if _is_container(file.uri)]
    image_bytes = 0
    for group in probe.images:
        sample_bytes = sum(file.size for file in group.files)
        image_bytes += group.count * sample_bytes // len(group.files)
    if image_bytes and sum(file.size for file in containers) > _SIZE_RATIO * image_bytes:
        largest = max(containers, key=lambda file: (file.size, file.uri))
        raise stops.stop(
            f"{probe.root} has {probe.image_count:,} loose images, and files such as "
            f"{largest.uri} that are over {_SIZE_RATIO} times as large and would not be read.",
            stops.accepting("loose_images", "To read only the loose images"),
            advice="To read those files, give them or their folder as --input, or move the loose "
            "images away.",
        )


def _is_container(path: str) -> bool:
    name = posixpath.basename(path)
    return placing.has_archive_name(name) or has_records_name(name)
