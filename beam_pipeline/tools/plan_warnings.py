"""What `convert` would refuse or warn of, and what else a user would regret."""

import os
from collections.abc import Iterator

from beam_pipeline.dataset.changes import UNCHANGED
from beam_pipeline.dataset.commits import Commit
from beam_pipeline.dataset.manifest import REJECTED
from beam_pipeline.dataset.side_files import side_files
from beam_pipeline.dataset.stats import Duplicates, Shard
from beam_pipeline.errors import DataError, OutputError
from beam_pipeline.sample.geometry import Size, fit_geometry
from beam_pipeline.sample.split_names import TRAIN
from beam_pipeline.stops import StopError
from beam_pipeline.tools.balance import balance_warnings
from beam_pipeline.tools.estimate import Estimate, Row
from beam_pipeline.tools.text import by_reason, byte_size, counted, shortened
from beam_pipeline.writing import overwrite, questions, replaced, validation
from beam_pipeline.writing.decision import Decision
from beam_pipeline.writing.summary import build_stats

# Shares of the images. Most sets of photos have a few small ones, and a few stray PNGs.
_MANY_UPSCALED, _MANY_SPRITES = 0.1, 0.25
_FAR_LARGER = 2
_LARGEST_SPRITE = 128
_SPRITE_MODES = {"mode/P", "mode/PA", "mode/RGBA", "mode/LA"}


def add_warnings(
    plan: Estimate, decision: Decision, last: Commit | None, difference: overwrite.Difference
) -> None:
    """`last` is the output's last commit."""
    wanted, update = decision.wanted, decision.update
    options, spec, needed = wanted.options, wanted.spec, []
    stats = None
    if plan.rows():
        shards = [
            Shard(path="planned", split=split, size=size, count=0, bytes=0, crc32c="")
            for split, size, count, _ in plan.shards
            for _ in range(count)
        ]
        stats = build_stats(wanted, plan.scan_result, plan.totals, Duplicates(), shards)
        stats.warnings += update.warnings(spec) if update else ()
        plan.warnings, needed = list(stats.warnings), list(side_files(stats))
        try:
            validation.check_strict(stats, options)
        except DataError:
            plan.warnings.append("convert would fail, as --strict allows no warning like these.")
            plan.would_fail = True
    plan.warnings += [*balance_warnings(plan.splits), *_upscaling(plan), *_sprites(plan)]
    plan.warnings += _growth(plan)
    try:
        if update:
            plan.totals.counts[TRAIN, f"{REJECTED}/{UNCHANGED}"] = update.base.stats.counts.rejected
        decision.ask()
        questions.ask_about_columns(spec.schema.column_types, wanted)
        validation.validate(plan.totals, plan.images, options)
        plan.warnings += _rejects(plan)
        if stats:
            questions.ask_before_publishing(stats, options)
    except StopError as error:
        plan.warnings.append(f"convert would stop: {error.message}")
        plan.would_fail = True
    except DataError as error:
        by_sample = f", to judge by {len(plan.tried):,} images" * (len(plan.tried) < plan.images)
        plan.warnings.append(f"convert would fail{by_sample}: {error.message}")
        plan.would_fail = True
    if options.output == os.devnull:
        return
    try:
        state = overwrite.check(
            options.output, last, difference, options.overwrite, needed, options.is_in_place
        )
    except OutputError as error:
        plan.warnings.append(f"convert would refuse: {error.message}")
        plan.would_fail = True
        return
    if state == "to_replace" and not options.is_in_place:
        old = None if update else overwrite.readable_stats(options.output)
        classes = replaced.count_renumbered(old, spec) if old else 0
        upset = replaced.warning(classes, 0, options.output, ("would renumber", "would move"))
        plan.warnings += [upset] if upset else []
        plan.warnings.append(f"{options.output} holds a data set, which --overwrite would replace.")


def _some(share: float) -> str:
    return "Nearly all images" if share > 0.97 else f"About {share:.0%} of the images"


def _source_size(row: Row) -> Size:
    return Size(row["source_width"], row["source_height"])


def _upscaling(plan: Estimate) -> Iterator[str]:
    for size in plan.config.image_size:
        factors = [
            (min(fit_geometry(_source_size(row), size, plan.schema.fit).scale), weight)
            for row, weight in plan.rows()
        ]
        share = sum(weight for factor, weight in factors if factor > 1) / plan.images
        if share >= _MANY_UPSCALED:
            yield (
                f"{_some(share)} would be upscaled to {size}, by up to "
                f"{max(factors)[0]:.1f} times. That adds bytes and no detail: lower --image_size."
            )


def _is_sprite(row: Row) -> bool:
    if row["source_format"] not in ("PNG", "GIF", "WEBP"):
        return False
    return (
        bool(dict(row["stat_counts"]).keys() & _SPRITE_MODES)
        or max(_source_size(row)) <= _LARGEST_SPRITE
    )


def _sprites(plan: Estimate) -> Iterator[str]:
    share = plan.share_like(_is_sprite)
    if plan.config.stored_format == "jpeg" and share >= _MANY_SPRITES:
        yield (
            f"{_some(share)} look like sprites or icons. JPEG smears their edges "
            "and has no transparency: use --image_format png, or --channels 4 to keep alpha."
        )


def _growth(plan: Estimate) -> Iterator[str]:
    config = plan.config
    if not plan.bytes_in or plan.bytes_out < _FAR_LARGER * plan.bytes_in:
        return
    jpeg_sources = plan.share_like(lambda row: row["source_format"] in ("JPEG", "MPO"))
    fixes = {
        "a smaller --image_size": config.image_size,
        "fewer sizes": config.image_size[1:],
        "JPEG in place of PNG": config.stored_format == "png" and jpeg_sources,
        "a lower --quality": config.stored_format == "jpeg" and not plan.copies_sources,
    }
    # Palette PNGs grow whatever the options, and then there is nothing to regret.
    if advice := " or ".join(fix for fix, applies in fixes.items() if applies):
        yield (
            f"The output would be {plan.bytes_out / plan.bytes_in:.1f} times larger than the input "
            f"({byte_size(plan.bytes_out)} from {byte_size(plan.bytes_in)}). Consider {advice}."
        )


def _rejects(plan: Estimate) -> Iterator[str]:
    if reasons := plan.totals.section("reject"):
        about = "About " * (len(plan.tried) < plan.images)
        heading = f"{about}{reasons.total():,} of {counted(plan.images, 'image')} would be rejected"
        examples = (f"{shortened(each.id)}: {each.detail}" for each in plan.totals.reject_examples)
        yield "\n  ".join([f"{heading} ({by_reason(reasons)}).", *examples])
