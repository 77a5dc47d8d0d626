"""Adds warnings to a plan: what `convert` would refuse or warn about, and poor option choices."""

import os
from collections.abc import Iterator

from beam_pipeline.dataset.changes import UNCHANGED
from beam_pipeline.dataset.commits import Commit
from beam_pipeline.dataset.manifest import REJECTED
from beam_pipeline.dataset.side_files import side_files
from beam_pipeline.dataset.stats import Duplicates, Shard, Stats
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

# The share of the images from which there is a warning. Most collections of photographs have a few
# small images and a few stray PNGs, and those deserve none.
_MANY_UPSCALED = 0.1
_MANY_SPRITES = 0.25
_NEARLY_ALL = 0.97
# There is a warning if the output is at least this many times as large as the input.
_FAR_LARGER = 2
# A PNG, GIF or WebP counts as a sprite if it is this small, or has a palette or an alpha channel.
_LARGEST_SPRITE_SIDE = 128
_SPRITE_MODES = {"mode/P", "mode/PA", "mode/RGBA", "mode/LA"}


def add_warnings(
    plan: Estimate, decision: Decision, last_commit: Commit | None, difference: overwrite.Difference
) -> None:
    """Fills in the plan's `warnings` and `would_fail`, by running the checks of `convert`.

    `last_commit` is the output folder's last commit, or None if the folder has none.
    """
    stats = None
    needed_files: list[str] = []
    if plan.written_rows():
        stats = _predicted_stats(plan, decision)
        plan.warnings = list(stats.warnings)
        needed_files = list(side_files(stats))
        try:
            validation.check_strict(stats, decision.wanted.options)
        except DataError:
            _add_failure(plan, "convert would fail, as --strict allows no warning like these.")
    plan.warnings += balance_warnings(plan.splits)
    plan.warnings += _upscaling_warnings(plan)
    plan.warnings += _sprite_warnings(plan)
    plan.warnings += _growth_warnings(plan)
    _check_data(plan, decision, stats)
    # A plan that was given no output folder has the null device as its output.
    if decision.wanted.options.output != os.devnull:
        _check_output(plan, decision, last_commit, difference, needed_files)


def _add_failure(plan: Estimate, warning: str) -> None:
    plan.warnings.append(warning)
    plan.would_fail = True


def _predicted_stats(plan: Estimate, decision: Decision) -> Stats:
    """Returns the `Stats` that the run would write, with placeholders for the shards."""
    shards = []
    for split, size, shard_count, _ in plan.shards:
        for _ in range(shard_count):
            shards.append(
                Shard(path="planned", split=split, size=size, count=0, bytes=0, crc32c="")
            )
    stats = build_stats(decision.wanted, plan.scan_result, plan.totals, Duplicates(), shards)
    if decision.update:
        stats.warnings += decision.update.warnings(decision.wanted.spec)
    return stats


def _check_data(plan: Estimate, decision: Decision, stats: Stats | None) -> None:
    """Warns about rejected images, and about the first stop or error that the data would cause."""
    wanted = decision.wanted
    update = decision.update
    try:
        if update:
            plan.totals.counts[TRAIN, f"{REJECTED}/{UNCHANGED}"] = update.base.stats.counts.rejected
        decision.ask()
        questions.ask_about_columns(wanted.spec.schema.column_types, wanted)
        validation.validate(plan.totals, plan.images, wanted.options)
        plan.warnings += _reject_warnings(plan)
        if stats:
            questions.ask_before_publishing(stats, wanted.options)
    except StopError as error:
        _add_failure(plan, f"convert would stop: {error.message}")
    except DataError as error:
        caveat = f", to judge by {len(plan.tried):,} images" if plan.is_sampled else ""
        _add_failure(plan, f"convert would fail{caveat}: {error.message}")


def _check_output(
    plan: Estimate,
    decision: Decision,
    last_commit: Commit | None,
    difference: overwrite.Difference,
    needed_files: list[str],
) -> None:
    """Warns if the run would refuse the output folder, or would replace a data set there."""
    options = decision.wanted.options
    output = options.output
    try:
        state = overwrite.check(
            output, last_commit, difference, options.overwrite, needed_files, options.is_in_place
        )
    except OutputError as error:
        _add_failure(plan, f"convert would refuse: {error.message}")
        return
    if state != "to_replace" or options.is_in_place:
        return
    old_stats = None if decision.update else overwrite.readable_stats(output)
    renumbered = replaced.count_renumbered(old_stats, decision.wanted.spec) if old_stats else 0
    renumbering_warning = replaced.warning(renumbered, 0, output, ("would renumber", "would move"))
    if renumbering_warning:
        plan.warnings.append(renumbering_warning)
    plan.warnings.append(f"{output} holds a data set, which --overwrite would replace.")


def _describe_share(share: float) -> str:
    if share > _NEARLY_ALL:
        return "Nearly all images"
    return f"About {share:.0%} of the images"


def _source_size(row: Row) -> Size:
    return Size(row["source_width"], row["source_height"])


def _upscaling_warnings(plan: Estimate) -> Iterator[str]:
    """Yields a warning for each stored size to which many of the images would be upscaled."""
    for size in plan.config.image_size:
        factors = [
            (min(fit_geometry(_source_size(row), size, plan.schema.fit).scale), weight)
            for row, weight in plan.written_rows()
        ]
        share = sum(weight for factor, weight in factors if factor > 1) / plan.images
        if share >= _MANY_UPSCALED:
            largest_factor, _ = max(factors)
            yield (
                f"{_describe_share(share)} would be upscaled to {size}, by up to "
                f"{largest_factor:.1f} times. That adds bytes and no detail: lower --image_size."
            )


def _is_sprite(row: Row) -> bool:
    if row["source_format"] not in ("PNG", "GIF", "WEBP"):
        return False
    if dict(row["stat_counts"]).keys() & _SPRITE_MODES:
        return True
    return max(_source_size(row)) <= _LARGEST_SPRITE_SIDE


def _sprite_warnings(plan: Estimate) -> Iterator[str]:
    """Yields a warning if many of the images look like sprites and would be stored as JPEG."""
    share = plan.share_where(_is_sprite)
    if plan.config.stored_format == "jpeg" and share >= _MANY_SPRITES:
        yield (
            f"{_describe_share(share)} look like sprites or icons. JPEG smears their edges "
            "and has no transparency: use --image_format png, or --channels 4 to keep alpha."
        )


def _growth_warnings(plan: Estimate) -> Iterator[str]:
    """Yields a warning if the output would be far larger than the input and a flag could help."""
    config = plan.config
    if not plan.bytes_in or plan.bytes_out < _FAR_LARGER * plan.bytes_in:
        return
    jpeg_share = plan.share_where(lambda row: row["source_format"] in ("JPEG", "MPO"))
    fixes = []
    if config.image_size:
        fixes.append("a smaller --image_size")
    if len(config.image_size) > 1:
        fixes.append("fewer sizes")
    if config.stored_format == "png" and jpeg_share:
        fixes.append("JPEG in place of PNG")
    if config.stored_format == "jpeg" and not plan.copies_sources:
        fixes.append("a lower --quality")
    # Palette PNGs grow whatever the options are. With nothing to advise, there is no warning.
    if fixes:
        advice = " or ".join(fixes)
        yield (
            f"The output would be {plan.bytes_out / plan.bytes_in:.1f} times larger than the input "
            f"({byte_size(plan.bytes_out)} from {byte_size(plan.bytes_in)}). Consider {advice}."
        )


def _reject_warnings(plan: Estimate) -> Iterator[str]:
    """Yields one warning, with reasons and examples, if any images would be rejected."""
    reasons = plan.totals.section("reject")
    if not reasons:
        return
    about = "About " if plan.is_sampled else ""
    heading = f"{about}{reasons.total():,} of {counted(plan.images, 'image')} would be rejected"
    examples = [
        f"{shortened(reject.id)}: {reject.detail}" for reject in plan.totals.reject_examples
    ]
    yield "\n  ".join([f"{heading} ({by_reason(reasons)}).", *examples])
