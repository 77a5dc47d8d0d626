"""Resolves the options that depend on a survey of the files, before anything is encoded.

The survey is a small, deterministic sample of the images and masks. The resolved values are
recorded in `stats.json` as if the user had given them. So `update` and `predict` keep them, and a
repeat of the command, which draws the same sample, finds the output up to date.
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


class SurveyedOptions(NamedTuple):
    """The run's options with the values that the survey decided, and what else it showed."""

    options: WriteOptions
    encode_options: EncodeOptions
    # The stats of the base. Without a base, those of the data set in the output, which are read
    # only if there are surveyed files or class edits to check against them.
    old: Stats | None
    # Whether `old` was made by an earlier decoder that got the surveyed images wrong.
    is_misread: bool


def resolve(
    options: WriteOptions,
    encode_options: EncodeOptions,
    surveyed: Survey,
    schema: Schema,
    scan_result: ScanResult,
    base: Stats | None,
) -> SurveyedOptions:
    """Returns the options with `--value_range auto` and the values of binary masks filled in.

    It reads the surveyed files where it needs them, and logs each value that it chooses.
    """
    fetch_options = FetchOptions(encode_options.max_file_bytes, options.unpacked)
    old = base
    if not base and (surveyed.images or surveyed.masked or schema.class_edits):
        old = readable_stats(options.output)

    resolved: dict[str, Any] = {}
    if encode_options.value_range == "auto":
        value_range = _range_of_base(base)
        if not value_range:
            inspected = survey.inspect_images(surveyed, encode_options, fetch_options)
            value_range = survey.auto_value_range(inspected)
        if value_range:
            _log.info("The values %g to %g become 0 to 255.", *value_range)
            encode_options = encode_options._replace(value_range=value_range)
            resolved["value_range"] = list(value_range)

    # If the input is a Shardwright data set, 255 in its masks may be padding and not white.
    is_from_data_set = "shardwright" in scan_result.metadata.input_formats
    may_be_binary = not encode_options.mask_values and not is_from_data_set
    if may_be_binary and survey.has_binary_masks(surveyed, encode_options, fetch_options):
        _log.info("The class masks are black and white, so white becomes class 1.")
        encode_options = encode_options._replace(mask_values=mask_kinds.BINARY)
        resolved["mask_values"] = mask_kinds.BINARY

    options = options._replace(recorded=options.recorded | resolved)
    is_misread = bool(old and _is_misread(old, surveyed, options, encode_options, fetch_options))
    return SurveyedOptions(
        options=options, encode_options=encode_options, old=old, is_misread=is_misread
    )


def _range_of_base(base: Stats | None) -> tuple[float, float] | None:
    """Returns the base's value range, which an update keeps so that all images are scaled alike."""
    if not base:
        return None
    recorded = base.options.get("value_range")
    if not isinstance(recorded, list):
        return None
    return recorded[0], recorded[1]


def _is_misread(
    old: Stats,
    surveyed: Survey,
    options: WriteOptions,
    encode_options: EncodeOptions,
    fetch_options: FetchOptions,
) -> bool:
    """Returns whether the survey has images that `old` stores wrongly, or had to reject."""
    if not migration.has_unchecked_pixels(old):
        return False
    if survey.RASTER_FORMATS.isdisjoint(old.sources.formats) and not old.rejects:
        return False
    counts = survey.count_notices(survey.inspect_images(surveyed, encode_options, fetch_options))
    notices = pixel_stops.DecoderNotices(len(surveyed.images), counts, examples={})
    stop = pixel_stops.stop_for_images(notices, options._replace(accept=()))
    return bool(stop or counts[raster.PACKED])


def ask_about_classes_and_masks(
    resolved: SurveyedOptions,
    surveyed: Survey,
    input_classes: set[str],
    schema: Schema,
    scan_result: ScanResult,
) -> None:
    """Raises the first stop about class edits or class masks that shows before encoding.

    `input_classes` are the classes before the edits. Raises UsageError if --mask_values is given
    and there are no class masks.
    """
    options = resolved.options
    old = resolved.old
    if schema.class_edits and input_classes:
        names = {*input_classes, *scan_result.metadata.declared_classes}
        class_stops.ask_about_misspellings(names, schema.class_edits, options, old)
    if options.recorded["mask_values"] and not surveyed.masked:
        raise UsageError("--mask_values does nothing without --class_masks. Add that.")
    # A panoptic mask is drawn from its objects, so its values follow their edited classes.
    if all(masks.is_panoptic(sample.objects) for sample in to_samples(surveyed.masked)):
        return
    base = old if options.base else None
    class_stops.ask_about_mask_numbers(input_classes, scan_result.metadata, schema, options, base)

    # A data set from an earlier version never had its mask values checked. It could pass as up to
    # date, and then the check after encoding would not run either.
    old_may_stay = base or not options.overwrite
    if not old or not old_may_stay:
        return
    if migration.has_unchecked_pixels(old) and not old.options.get("mask_values"):
        pixel_stops.ask_about_mask_values(pixel_stops.mask_values_in(old), Counter(), options)
