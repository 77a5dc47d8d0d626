"""Builds `stats.json` from what was written."""

from collections import Counter

from beam_pipeline import stops
from beam_pipeline.config.views import EncodeOptions
from beam_pipeline.dataset import version
from beam_pipeline.dataset.containers import RecordKinds, tfds
from beam_pipeline.dataset.manifest import REMOVED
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
    class_weights,
)
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.encoding.image import moments
from beam_pipeline.encoding.spec import EncodeSpec, library_versions
from beam_pipeline.sample.schema import Schema
from beam_pipeline.sample.split_names import TEST, VALIDATION, split_order
from beam_pipeline.sources.scan_result import ScanResult
from beam_pipeline.writing.identity import WantedDataset
from beam_pipeline.writing.warnings import find_warnings


def build_stats(
    wanted: WantedDataset,
    scan_result: ScanResult,
    totals: WriteStats,
    duplicates: Duplicates,
    shards: list[Shard],
) -> Stats:
    """Returns the content of `stats.json`, with its warnings.

    The caller still has to add the manifest's files, and what an update has changed.
    """
    encode_options = wanted.spec.options
    schema = wanted.spec.schema
    options = wanted.options
    diagnostics = scan_result.diagnostics
    rejects = totals.section("reject")
    drops = diagnostics.dropped + totals.section("drop")
    split_names = sorted({shard.split for shard in shards}, key=split_order)
    splits = {name: totals.split(name, schema.classes) for name in split_names}

    def shard_order(shard: Shard) -> tuple[int, int, str]:
        return (
            encode_options.size_names.index(shard.size),
            split_names.index(shard.split),
            shard.path,
        )

    stats = Stats(
        container=encode_options.container,
        layout=encode_options.layout,
        tfds_name=tfds.name_of(options.output, encode_options.layout),
        input_format="+".join(sorted(scan_result.metadata.input_formats)),
        image_format=encode_options.stored_format,
        channels=encode_options.channels,
        classes=list(schema.classes),
        label_offset=encode_options.label_offset,
        multi_label=schema.multi_label,
        target_column=options.recorded["target_column"] or None,
        object_ids=list(schema.object_ids),
        keypoint_names=list(schema.keypoint_names),
        keypoint_mirrors=list(schema.keypoint_mirrors),
        max_objects=totals.largest("objects"),
        max_captions=totals.largest("captions"),
        counts=Counts(
            found=totals.written() + rejects.total() + drops.total(),
            written=totals.written(),
            rejected=rejects.total(),
            dropped=drops.total(),
            ignored=diagnostics.ignored.total(),
        ),
        splits=splits,
        sizes=_sizes(encode_options, schema, totals),
        features=_feature_schema(totals),
        class_weights=_class_weights(splits),
        bytes_in=totals.section("source")["bytes"],
        bytes_out=sum(shard.bytes for shard in shards),
        sources=_sources(totals),
        rejects=rejects,
        repairs=dict(sorted((diagnostics.repairs + totals.section("repair")).items())),
        drops=dict(sorted(drops.items())),
        ignored=dict(sorted(diagnostics.ignored.items())),
        duplicates=duplicates,
        options=options.recorded | {"fit": schema.fit if encode_options.image_size else None},
        relative_paths=options.relative_paths,
        accepted=[name for name in options.accept if name not in stops.ASKED_EACH_TIME],
        versions=library_versions(),
        remembered=wanted.counts.rows[REMOVED],
        renamed_classes=schema.renamed_classes,
        exclude_digest=wanted.exclude_digest,
        shards=sorted(shards, key=shard_order),
    )
    stats.version = version.from_hash_sum(totals.hash_sum, stats)
    stats.warnings = list(find_warnings(stats, totals, diagnostics, options))
    return stats


def record_kinds(spec: EncodeSpec, totals: WriteStats) -> RecordKinds:
    """Returns what the encoded records hold, for containers that declare that in each shard."""
    return RecordKinds(
        layout=spec.options.layout,
        classes=spec.schema.classes,
        label_offset=spec.options.label_offset,
        multi_label=spec.schema.multi_label,
        image_format=spec.options.stored_format,
        features=_feature_schema(totals),
        records=totals.written(),
    )


def _feature_schema(totals: WriteStats) -> dict[str, Feature]:
    return {
        key: Feature.model_validate({"dtype": dtype, "is_list": is_list, "records": records})
        for (key, dtype, is_list), records in sorted(totals.features.items())
    }


def _sizes(
    encode_options: EncodeOptions, schema: Schema, totals: WriteStats
) -> dict[str, ImageSize]:
    """Returns the dimensions and the channel statistics of each stored image size."""
    has_fixed_shape = encode_options.image_size and schema.fit not in ("shorter", "longer")
    # `totals.moments` holds the values of one size after the other.
    moments_per_size = len(totals.moments) // len(encode_options.size_names)
    sizes = {}
    for index, name in enumerate(encode_options.size_names):
        start = index * moments_per_size
        size_moments = totals.moments[start : start + moments_per_size]
        mean, deviation = moments.mean_and_deviation(size_moments)
        width, height = encode_options.image_size[index] if has_fixed_shape else (None, None)
        sizes[name] = ImageSize(
            width=width, height=height, channel_mean=mean, channel_std=deviation
        )
    return sizes


def _class_weights(splits: dict[str, Split]) -> dict[str, float]:
    """Returns the weights that balance the classes over all splits that are trained on."""
    counts: Counter[str] = Counter()
    for name, split in splits.items():
        if name not in (VALIDATION, TEST):
            counts.update(split.class_counts)
    return class_weights(counts)


def _sources(totals: WriteStats) -> Sources:
    """Returns the summary of the source images' formats and dimensions."""

    def spread(measure: str) -> Spread:
        low, high = totals.ranges[measure]
        mean = totals.section("sum")[measure] / totals.written()
        return Spread(min=low, mean=round(mean, 1), max=high)

    # The shorter sides are counted by their bit length, which gives ranges such as 256-511.
    sides = sorted((int(bits), count) for bits, count in totals.section("side_bits").items())
    return Sources(
        formats=totals.section("format"),
        modes=totals.section("mode"),
        width=spread("width"),
        height=spread("height"),
        shorter_side={f"{2 ** (bits - 1)}-{2**bits - 1}": count for bits, count in sides},
        upscaled=totals.section("source")["upscaled"],
        copied=totals.section("source")["copied"],
    )
