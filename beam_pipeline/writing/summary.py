"""Builds `stats.json` from what was written."""

from collections import Counter
from collections.abc import Iterator

from beam_pipeline.config.convert import Config
from beam_pipeline.dataset.stats import (
    Counts,
    Duplicates,
    Feature,
    ImageSize,
    Shard,
    Sources,
    Split,
    Spread,
    Stats,
)
from beam_pipeline.encoding.image import moments
from beam_pipeline.encoding.spec import library_versions
from beam_pipeline.encoding.write_stats import WriteStats
from beam_pipeline.sample.schema import Schema
from beam_pipeline.sample.split_names import TEST, VALIDATION, split_order
from beam_pipeline.sources.findings import Notes
from beam_pipeline.writing.warnings import annotation_warnings


def build_stats(
    config: Config,
    schema: Schema,
    notes: Notes,
    tally: WriteStats,
    duplicates: Duplicates,
    shards: list[Shard],
) -> Stats:
    rejects, drops = tally.section("reject"), notes.dropped + tally.section("drop")
    names = sorted({shard.split for shard in shards}, key=split_order)
    splits = {name: _split(tally, name, schema) for name in names}
    stats = Stats(
        layout=config.layout,
        input_format="+".join(sorted(notes.input_formats)),
        image_format=config.stored_format,
        channels=config.channels,
        classes=list(schema.classes),
        label_offset=config.label_offset,
        multi_label=schema.multi_label,
        object_ids=list(schema.object_ids),
        keypoint_names=list(schema.keypoint_names),
        max_objects=tally.largest("objects"),
        max_captions=tally.largest("captions"),
        counts=Counts(
            found=tally.written() + rejects.total() + drops.total(),
            written=tally.written(),
            rejected=rejects.total(),
            dropped=drops.total(),
            ignored=notes.ignored.total(),
        ),
        splits=splits,
        sizes=_sizes(config, schema, tally),
        features=feature_schema(tally),
        class_weights=_class_weights(splits),
        bytes_in=tally.section("source")["bytes"],
        bytes_out=sum(shard.bytes for shard in shards),
        sources=_sources(tally),
        rejects=rejects,
        repairs=dict(sorted((notes.repairs + tally.section("repair")).items())),
        drops=dict(sorted(drops.items())),
        ignored=dict(sorted(notes.ignored.items())),
        duplicates=duplicates,
        options=config.dataset_options() | {"fit": schema.fit if config.image_size else None},
        versions=library_versions(),
        shards=sorted(
            shards, key=lambda s: (config.size_names.index(s.size), names.index(s.split), s.path)
        ),
    )
    stats.warnings = [
        *sorted(notes.warnings),
        *annotation_warnings(stats, notes, config),
        *class_warnings(splits, schema.classes),
        *_shard_warnings(stats, config),
        *_lost_split_warnings(stats, tally),
    ]
    return stats


def feature_schema(tally: WriteStats) -> dict[str, Feature]:
    return {
        key: Feature.model_validate({"dtype": dtype, "is_list": is_list, "records": records})
        for (key, dtype, is_list), records in sorted(tally.features.items())
    }


def _split(tally: WriteStats, name: str, schema: Schema) -> Split:
    classes, objects = tally.section("class", name), tally.section("object", name)
    return Split(
        count=tally.written(name),
        class_counts={each: classes[each] for each in schema.classes} if classes else {},
        unlabelled=tally.section("images", name)["unlabelled"],
        object_counts={each: objects[each] for each in schema.classes} if objects else {},
    )


def _sizes(config: Config, schema: Schema, tally: WriteStats) -> dict[str, ImageSize]:
    fixed = schema.fit not in ("shorter", "longer")
    sizes = {}
    for place, name in enumerate(config.size_names):
        mean, deviation = moments.mean_and_deviation(tally.moments[place])
        width, height = config.image_size[place] if config.image_size and fixed else (None, None)
        sizes[name] = ImageSize(
            width=width, height=height, channel_mean=mean, channel_std=deviation
        )
    return sizes


def _class_weights(splits: dict[str, Split]) -> dict[str, float]:
    """Weights that give each class the same total in training, and an image 1 on average."""
    counts: Counter[str] = Counter()
    for name, split in splits.items():
        if name not in (VALIDATION, TEST):
            counts.update(split.class_counts)
    share = counts.total() / max(1, len(+counts))
    return {name: round(share / count, 6) if count else 0.0 for name, count in counts.items()}


def _sources(tally: WriteStats) -> Sources:
    def spread(measure: str) -> Spread:
        low, high = tally.ranges[measure]
        mean = tally.section("sum")[measure] / tally.written()
        return Spread(min=low, mean=round(mean, 1), max=high)

    sides = sorted((int(bits), count) for bits, count in tally.section("side_bits").items())
    return Sources(
        formats=tally.section("format"),
        modes=tally.section("mode"),
        width=spread("width"),
        height=spread("height"),
        shorter_side={f"{2 ** (bits - 1)}-{2**bits - 1}": count for bits, count in sides},
        upscaled=tally.section("source")["upscaled"],
        copied=tally.section("source")["copied"],
    )


def class_warnings(splits: dict[str, Split], classes: tuple[str, ...]) -> Iterator[str]:
    labelled = any(split.class_counts for split in splits.values())
    for name, split in splits.items():
        if missing := [c for c in classes if split.class_counts and not split.class_counts.get(c)]:
            more = f" and {len(missing) - 5} more" if missing[5:] else ""
            yield f"{name} has no image of class {', '.join(missing[:5])}{more}."
        if labelled and split.unlabelled and (split.class_counts or name != TEST):
            yield (
                f"{split.unlabelled:,} of {split.count:,} images in {name} have no label, "
                "and their records have no label key."
            )


def _shard_warnings(stats: Stats, config: Config) -> Iterator[str]:
    if config.num_shards and config.num_shards % config.hosts:
        yield f"--num_shards {config.num_shards} was rounded up for --hosts {config.hosts}."
    for name, split in stats.splits.items():
        count = min(len(stats.shards_of(name, size)) for size in stats.sizes)
        if count % config.hosts:
            yield (
                f"{name} has only {split.count} images, so {config.hosts} hosts cannot divide "
                "its shards evenly."
            )
        elif count < (config.num_shards or 0):
            yield (
                f"{name} has only {split.count} images, so it has {count} shards, "
                f"not {config.num_shards}: none may be empty."
            )


def _lost_split_warnings(stats: Stats, tally: WriteStats) -> Iterator[str]:
    for name in sorted({split for split, _ in tally.counts} - stats.splits.keys()):
        yield f"Every image of {name} was rejected or dropped, so there is no such split."
