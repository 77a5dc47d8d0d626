"""Reasons to publish nothing. `plan` asks the same of the totals that it foresees."""

from collections import Counter
from collections.abc import Callable, Iterable

from beam_pipeline.config.views import WriteOptions
from beam_pipeline.dataset import changes, keys
from beam_pipeline.dataset.duplicate_warnings import duplicate_warnings
from beam_pipeline.dataset.manifest import REJECTED
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.dataset.write_stats import WriteStats
from beam_pipeline.errors import DataError
from beam_pipeline.selection.checks import check_boxes, nothing_left
from beam_pipeline.writing import pixel_stops, warnings

# Writes a file of all rejects, and gives its path.
_Lister = Callable[[], str] | None


def check_all_came_back(totals: WriteStats, expected: int, input: str) -> None:
    count = totals.written() + totals.section("reject").total() + totals.section("drop").total()
    if count != expected:
        raise DataError(
            f"{expected} images of {input} were chosen, but {count} came back from the workers.\n"
            "Run the command again, on another runner if it recurs."
        )


def validate(
    totals: WriteStats, expected: int, options: WriteOptions, list_rejects: _Lister = None
) -> None:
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
            "and too few are new.\nTo deal all of them anew, use `convert --overwrite`."
        )
    if empty:
        raise DataError(
            f"The split {empty[0]} would be empty: {options.input} has too few images"
            f"{' or groups' if options.recorded['group_by'] else ''} for it.\n"
            "Give it a larger share of --splits, or ask for fewer --folds."
        )


def _check_what_is_left(totals: WriteStats, options: WriteOptions) -> None:
    if not totals.written():
        raise nothing_left(totals.section("drop"), options.input)
    for key, count in Counter(key for key, _, _ in totals.features).items():
        if count > 1 and key.startswith(keys.COLUMN_PREFIX):
            raise DataError(
                f"--transform gave {key} values of several types.\nKeep to one, as with float()."
            )


def _check_rejects(
    totals: WriteStats, expected: int, options: WriteOptions, list_rejects: _Lister
) -> None:
    reasons, limit = totals.section("reject"), options.max_rejected
    allowed = float(limit[:-1]) * expected / 100 if limit.endswith("%") else int(limit)
    # The base was published with these.
    known = totals.section(REJECTED)[changes.UNCHANGED]
    if reasons.total() < expected and reasons.total() - known <= allowed:
        return
    listed = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
    fix = "Fix those files"
    if reasons.total() < expected:
        fix += f", or raise --max_rejected (now {limit}); finished parts are reused"
    examples = "".join(f"  {reject.id}: {reject.detail}\n" for reject in totals.reject_examples)
    examples += f"All are listed in {list_rejects()}\n" if list_rejects else ""
    raise DataError(
        f"{reasons.total():,} of {expected:,} images in {options.input} are rejected ({listed}), "
        f"so nothing is published. For example:\n{examples}{fix}."
    )


def check_strict(stats: Stats, options: WriteOptions) -> None:
    of_shards = set(warnings.of_shards(stats, options))
    found = [*duplicate_warnings(stats), *stats.warnings]
    refuse_warnings((each for each in found if each not in of_shards), options)


def refuse_warnings(found: Iterable[str], options: WriteOptions) -> None:
    if options.strict and (listed := "".join(f"  {each}\n" for each in found)):
        raise DataError(
            f"--strict allows no warning about {options.input}:\n{listed}"
            "Mend the input, or drop --strict."
        )
