"""What a user would regret after converting, and can still change."""

import os
from collections import Counter
from collections.abc import Iterator

from beam_pipeline import storage
from beam_pipeline.dataset import layout
from beam_pipeline.dataset.published import read_stats
from beam_pipeline.dataset.stats import Counts, Stats
from beam_pipeline.errors import DataError
from beam_pipeline.sample.geometry import Size, fit_geometry
from beam_pipeline.tools.balance import balance_warnings
from beam_pipeline.tools.estimate import Estimate, Trial
from beam_pipeline.tools.text import by_reason, byte_size, counted, shortened
from beam_pipeline.writing.summary import class_warnings, feature_schema
from beam_pipeline.writing.warnings import annotation_warnings

# Shares of the images. Most sets of photos have a few small ones, and a few stray PNGs.
_MANY_UPSCALED, _MANY_SPRITES = 0.1, 0.25
_FAR_LARGER = 2
_LARGEST_SPRITE = 128
_MOST_REJECTS_SHOWN = 5
_SPRITE_MODES = {"mode/P", "mode/PA", "mode/RGBA", "mode/LA"}


def find_warnings(plan: Estimate) -> Iterator[str]:
    yield from sorted(plan.notes.warnings)
    yield from _annotations(plan)
    yield from class_warnings(plan.splits, plan.schema.classes)
    yield from balance_warnings(plan.splits)
    for check in (_empty_splits, _few_shards, _upscaling, _sprites, _growth, _rejects, _occupied):
        yield from check(plan)


def _some(share: float) -> str:
    return "Nearly all images" if share > 0.97 else f"About {share:.0%} of the images"


def _annotations(plan: Estimate) -> Iterator[str]:
    """What `convert` says at its end, as far as the sample shows it."""
    tally = plan.sample_tally()
    if not tally.written():
        return
    boxes = tally.section("boxes")
    if 2 * boxes["implausible"] > boxes["read"]:
        yield (
            "Most boxes in the sample lie far outside their image, so convert would fail. "
            "Check --box_format and --box_units."
        )
    scale = plan.images / len(plan.trials)
    foreseen = Stats.model_construct(
        layout=plan.config.layout,
        classes=list(plan.schema.classes),
        object_ids=list(plan.schema.object_ids),
        counts=Counts(found=plan.images, written=plan.images),
        splits=plan.splits,
        features=feature_schema(tally),
        repairs={name: round(count * scale) for name, count in tally.section("repair").items()},
        shards=[],
    )
    yield from annotation_warnings(foreseen, plan.notes, plan.config)


def _empty_splits(plan: Estimate) -> Iterator[str]:
    if empty := [name for name in plan.config.requested_splits if name not in plan.splits]:
        yield (
            f"The split {empty[0]} would be empty, so convert would fail. "
            "Give it a larger share of --splits, or ask for fewer --folds."
        )


def _few_shards(plan: Estimate) -> Iterator[str]:
    config = plan.config
    for name, split in plan.splits.items():
        if split.count < (wanted := max(config.num_shards or 1, config.hosts)):
            yield (
                f"{name} has only {counted(split.count, 'image')}, so it gets fewer than "
                f"{wanted:,} shards: none may be empty."
            )


def _upscaling(plan: Estimate) -> Iterator[str]:
    def enlargement(trial: Trial, size: Size) -> float:
        return 0 if trial.reject else min(fit_geometry(trial.source, size, plan.schema.fit).scale)

    for size in plan.config.image_size:
        factors = [(enlargement(trial, size), trial.weight) for trial in plan.trials]
        share = sum(weight for factor, weight in factors if factor > 1) / plan.images
        if share >= _MANY_UPSCALED:
            yield (
                f"{_some(share)} would be upscaled to {size}, by up to "
                f"{max(factors)[0]:.1f} times. That adds bytes and no detail: lower --image_size."
            )


def _is_sprite(trial: Trial) -> bool:
    if not trial.has("format/PNG", "format/GIF", "format/WEBP"):
        return False
    return trial.has(*_SPRITE_MODES) or max(trial.source) <= _LARGEST_SPRITE


def _sprites(plan: Estimate) -> Iterator[str]:
    share = plan.images_like(_is_sprite) / plan.images
    if plan.config.stored_format == "jpeg" and share >= _MANY_SPRITES:
        yield (
            f"{_some(share)} look like sprites or icons. JPEG smears their edges "
            "and has no transparency: use --image_format png, or --channels 4 to keep alpha."
        )


def _growth(plan: Estimate) -> Iterator[str]:
    config = plan.config
    if not plan.bytes_in or plan.bytes_out < _FAR_LARGER * plan.bytes_in:
        return
    jpeg_sources = plan.images_like(lambda trial: trial.has("format/JPEG", "format/MPO"))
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
    if not (rejects := sorted(trial.reject for trial in plan.trials if trial.reject)):
        return
    expected = round(plan.images_like(lambda trial: trial.reject))
    heading = (
        f"{len(rejects):,} of {counted(len(plan.trials), 'image')} in the sample would be rejected "
        f"({by_reason(Counter(reject.reason for reject in rejects))})"
    )
    if len(plan.trials) < plan.images:
        heading += f", so about {expected:,} of all {plan.images:,}"
    if expected == plan.images:
        heading += ". With none left, convert would fail"
    elif expected > plan.config.rejects_allowed(plan.images):
        heading += f". That is over --max_rejected {plan.config.max_rejected}: convert would fail"
    examples = (f"{shortened(each.id)}: {each.detail}" for each in rejects[:_MOST_REJECTS_SHOWN])
    yield "\n  ".join([f"{heading}.", *examples])


def _occupied(plan: Estimate) -> Iterator[str]:
    config = plan.config
    if config.output == os.devnull:
        return
    if storage.stat(config.output):
        yield f"{config.output} is a file, so convert would fail. Give --output a folder."
    elif storage.stat(storage.join(config.output, layout.STATS)):
        if config.overwrite:
            yield f"{config.output} holds a data set, which --overwrite would replace."
        elif not _has_same_options(plan):
            yield (
                f"{config.output} holds another data set, so convert would refuse. "
                "Pass --overwrite to replace it, or choose another --output."
            )


def _has_same_options(plan: Estimate) -> bool:
    config = plan.config
    options = config.dataset_options() | {"fit": plan.schema.fit if config.image_size else None}
    try:
        return read_stats(config.output).options == options
    except DataError:
        return False
