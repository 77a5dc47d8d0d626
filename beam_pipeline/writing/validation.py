"""Checks the totals of a run for reasons to publish nothing.

`plan` makes the same checks on the totals that it estimates.
"""

from collections import Counter
from collections.abc import Callable, Iterable

from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import changes, keys
from beam_pipeline.dataset.duplicate_warnings import duplicate_warnings
from beam_pipeline.dataset.manifest import REJECTED
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.errors import DataError
from beam_pipeline.selection.checks import all_dropped_error, check_boxes
from beam_pipeline.writing import pixel_stops, warnings

# Writes a file that lists all rejects, and returns its path. It is None if no file may be written.
_ListRejects = Callable[[], str] | None


def check_all_came_back(totals: WriteStats, expected: int, input: str) -> None:
    """Raises DataError unless every selected image was written, rejected or dropped."""
    count = totals.written() + totals.section("reject").total() + totals.section("drop").total()
    if count != expected:
        raise DataError(
            f"{expected} images of {input} were chosen, but {count} came back from the workers.\n"
            "Run the command again. If this happens again, try another runner."
        )


def validate(
    totals: WriteStats, expected: int, options: WriteOptions, list_rejects: _ListRejects = None
) -> None:
    """Raises DataError or a stop if the encoded images should not be published.

    The causes are too many rejects, wrongly stored pixels or masks, columns of mixed types,
    implausible boxes, and an empty data set or split. `expected` is the number of selected images.
    """
    _check_rejects(totals, expected, options, list_rejects)
    pixel_stops.ask_about_images(totals, expected, options)
    pixel_stops.ask_about_masks(totals, options)
    _check_what_is_left(totals, options)
    pixel_stops.ask_about_unused_bands(totals, options)
    boxes = totals.section("boxes")
    check_boxes(boxes["implausible"], boxes["read"], options.input)
    empty = [split for split in options.requested_splits if not totals.written(split)]
    if empty and options.base:
        raise DataError(
            f"The split {empty[0]} would be empty: the images of {options.base} keep their splits, "
            "and too few are new.\n"
            "To assign every image to a split again, use `convert --overwrite`."
        )
    if empty:
        items = "images or groups" if options.recorded["group_by"] else "different images"
        raise DataError(
            f"The split {empty[0]} would be empty: {options.input} has too few {items} for it.\n"
            "Give it a larger share of --splits, or ask for fewer --folds. Copies of an image "
            "count as one, and follow any split that the input states for one of them."
        )


def _check_what_is_left(totals: WriteStats, options: WriteOptions) -> None:
    """Raises DataError if no image was written, or if a user's column has several types."""
    if not totals.written():
        raise all_dropped_error(totals.section("drop"), options.input)
    type_counts = Counter(key for key, _, _ in totals.features)
    for key, type_count in type_counts.items():
        if type_count > 1 and key.startswith(keys.COLUMN_PREFIX):
            raise DataError(
                f"--transform gave {key} values of several types.\nKeep to one, as with float()."
            )


def _check_rejects(
    totals: WriteStats, expected: int, options: WriteOptions, list_rejects: _ListRejects
) -> None:
    """Raises DataError if every image is rejected, or more images than --max_rejected allows."""
    reasons = totals.section("reject")
    rejected = reasons.total()
    limit = options.max_rejected
    is_percentage = limit.endswith("%")
    allowed = float(limit[:-1]) * expected / 100 if is_percentage else int(limit)
    # The base was published with these rejects, so they do not count against the limit.
    already_rejected = totals.section(REJECTED)[changes.UNCHANGED]
    if rejected < expected and rejected - already_rejected <= allowed:
        return
    listed = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
    fix = "Fix those files"
    if rejected < expected:
        fix += f", or raise --max_rejected (now {limit}); finished parts are reused"
    examples = "".join(f"  {reject.id}: {reject.detail}\n" for reject in totals.reject_examples)
    if list_rejects:
        examples += f"All are listed in {list_rejects()}\n"
    raise DataError(
        f"{rejected:,} of {expected:,} images in {options.input} are rejected ({listed}), "
        f"so nothing is published. For example:\n{examples}{fix}."
    )


def check_strict(stats: Stats, options: WriteOptions) -> None:
    """Raises DataError if --strict is set and there is a warning other than about shard counts."""
    allowed = set(warnings.shard_warnings(stats, options))
    all_warnings = [*duplicate_warnings(stats), *stats.warnings]
    refuse_warnings((warning for warning in all_warnings if warning not in allowed), options)


def refuse_warnings(messages: Iterable[str], options: WriteOptions) -> None:
    """Raises DataError that lists the warnings, if there are any and --strict is set."""
    if not options.strict:
        return
    listed = "".join(f"  {message}\n" for message in messages)
    if listed:
        raise DataError(
            f"--strict allows no warning about {options.input}:\n{listed}"
            "Fix the input, or drop --strict."
        )
