"""Settles the options that depend on a sample of the files, before anything is encoded.

What is settled is recorded in `stats.json` as if the user had given it. So `update` and `predict`
keep it, and the same command, which draws the same sample, is up to date.
"""

import logging
from collections import Counter
from typing import Any, NamedTuple

from beam_pipeline.config.views import EncodeOptions, FetchOptions, WriteOptions
from beam_pipeline.dataset import migration
from beam_pipeline.dataset.samples import to_samples
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.encoding import survey
from beam_pipeline.encoding.annotations import mask_kinds
from beam_pipeline.encoding.image import raster
from beam_pipeline.encoding.survey import Survey
from beam_pipeline.errors import UsageError
from beam_pipeline.sample import masks
from beam_pipeline.sample.schema import Schema
from beam_pipeline.sources.scan_result import ScanResult
from beam_pipeline.writing import class_stops, pixel_stops
from beam_pipeline.writing.overwrite import readable_stats

_log = logging.getLogger(__name__)


class Settled(NamedTuple):
    """What the sample decided."""

    options: WriteOptions
    stored: EncodeOptions
    # The base, or else the data set that the output holds, if the sample gave a reason to read it.
    old: Stats | None
    # This is for `WantedDataset`.
    is_misread: bool


def settle(
    options: WriteOptions,
    stored: EncodeOptions,
    sample: Survey,
    schema: Schema,
    scan_result: ScanResult,
    base: Stats | None,
) -> Settled:
    """Returns the options with `--value_range auto` and the values of binary masks filled in."""
    fetching = FetchOptions(stored.max_file_bytes, options.unpacked)
    old = base
    if not base and (sample.images or sample.masked or schema.class_edits):
        old = readable_stats(options.output)
    recorded: dict[str, Any] = {}
    if stored.value_range == "auto":
        value_range = _range_of_base(base) or _sampled_range(sample, stored, fetching)
        if value_range:
            _log.info("The values %g to %g become 0 to 255.", *value_range)
            stored = stored._replace(value_range=value_range)
            recorded["value_range"] = list(value_range)
    # In the masks of a data set of ours, 255 may be padding already.
    may_be_binary = (
        not stored.mask_values and "shardwright" not in scan_result.metadata.input_formats
    )
    if may_be_binary and survey.has_binary_masks(sample, stored, fetching):
        _log.info("The class masks are black and white, so white becomes class 1.")
        stored = stored._replace(mask_values=mask_kinds.BINARY)
        recorded["mask_values"] = mask_kinds.BINARY
    options = options._replace(recorded=options.recorded | recorded)
    is_misread = bool(old and _is_misread(old, sample, options, stored, fetching))
    return Settled(options, stored, old, is_misread)


def _range_of_base(base: Stats | None) -> tuple[float, float] | None:
    """An update keeps the range, or old and new images would be scaled differently."""
    recorded = base.options.get("value_range") if base else None
    return (recorded[0], recorded[1]) if isinstance(recorded, list) else None


def _sampled_range(
    sample: Survey, stored: EncodeOptions, fetching: FetchOptions
) -> tuple[float, float] | None:
    return survey.range_of(survey.look_at_images(sample, stored, fetching))


def _is_misread(
    old: Stats, sample: Survey, options: WriteOptions, stored: EncodeOptions, fetching: FetchOptions
) -> bool:
    """Returns whether the sample has images that `old` holds wrongly, or had to reject."""
    if not migration.has_unchecked_pixels(old):
        return False
    if survey.RASTER_FORMATS.isdisjoint(old.sources.formats) and not old.rejects:
        return False
    found = survey.count_notices(survey.look_at_images(sample, stored, fetching))
    scan_result = pixel_stops.DecoderNotices(len(sample.images), found, examples={})
    stop = pixel_stops.stop_for_images(scan_result, options._replace(accept=()))
    return bool(stop or found[raster.PACKED])


def ask(
    settled: Settled, sample: Survey, seen: set[str], schema: Schema, scan_result: ScanResult
) -> None:
    """Raises the stops about classes and masks. `seen` are the classes before their edits."""
    options, old = settled.options, settled.old
    if schema.class_edits and seen:
        names = {*seen, *scan_result.metadata.declared_classes}
        class_stops.ask_about_misspellings(names, schema.class_edits, options, old)
    if options.recorded["mask_values"] and not sample.masked:
        raise UsageError("--mask_values does nothing without --class_masks. Add that.")
    # A panoptic mask is drawn from its objects, so it follows their classes.
    if all(masks.is_panoptic(each.objects) for each in to_samples(sample.masked)):
        return
    base = old if options.base else None
    class_stops.ask_about_mask_numbers(seen, scan_result.metadata, schema, options, base)
    # An older data set was never asked about its masks, and could pass for up to date.
    is_kept = base or not options.overwrite
    if (
        old
        and is_kept
        and migration.has_unchecked_pixels(old)
        and not old.options.get("mask_values")
    ):
        values = {int(value) for split in old.splits.values() for value in split.mask_pixels}
        pixel_stops.ask_about_mask_values(values, Counter(), options)
