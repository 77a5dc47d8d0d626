"""Gathers what the report shows, and fills in the templates."""

import base64
import functools
import hashlib
import posixpath
from importlib import resources
from typing import Any, NamedTuple

import jinja2

import beam_pipeline
from beam_pipeline.config.tools import ReportOptions
from beam_pipeline.config.values import parse_size
from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.published import one_version, read_stats
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import UsageError
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION
from beam_pipeline.tools import inspect, text
from beam_pipeline.tools.peek import ReadBudget
from beam_pipeline.tools.report import charts, problems, sheets, snippets, suspects, thumbnails
from beam_pipeline.tools.report.view import ViewPage, read_page

# The bytes that thumbnails may take up in the page, as base64.
_BYTES_FOR_ALL_SHEETS = 4_000_000
_BYTES_FOR_ALL_SUSPECTS = 1_500_000
_BYTES_PER_DUPLICATE = 10_000
# The longer side of a thumbnail, in pixels.
_DUPLICATE_SIDE = 160
_SUSPECT_SIDE = 256
# This share of --max_read is reserved for reading duplicates, and as much again for suspects.
_SEARCH_SHARE = 0.2

# The CSS classes in style.css that colour the splits. "" stands for all splits together.
_SPLIT_COLOURS = {"": "t0", TRAIN: "t0", VALIDATION: "t1", TEST: "t2"}
_FOLD_COLOURS = ("t0", "t3", "t4")


class Report(NamedTuple):
    """A self-contained HTML page."""

    # The page in UTF-8.
    html: bytes
    # What the page shows of the matching images, if there is a condition.
    view: ViewPage | None


def draw_page(options: ReportOptions) -> Report:
    """Returns the report on a data set, or on the images that match `--where`."""
    with one_version(options.folder):
        stats = read_stats(options.folder)
        size = _size_to_draw(options, stats)
        if options.where is None:
            view = None
            template = "page.html"
            variables = _whole_set_variables(options, stats, size)
        else:
            view = read_page(options, stats, options.where, size)
            template = "view.html"
            variables = _shared_variables(options.folder, stats, size, view.splits, view)
        page = templates().get_template(template).render(variables)
    return Report(page.encode(errors="backslashreplace"), view)


@functools.cache
def templates() -> jinja2.Environment:
    """Returns a Jinja environment that loads this package's templates and escapes all values."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "bytes": text.byte_size,
        "by_reason": text.by_reason,
        "counted": text.counted,
        "number": "{:,}".format,
        "percent_of": lambda part, whole: f"{100 * part / max(1, whole):.4g}",
        "short": text.shortened,
    }
    return environment


def _whole_set_variables(options: ReportOptions, stats: Stats, size: str) -> dict[str, Any]:
    """Reads the records to show, within `--max_read`, and returns all that `page.html` needs."""
    folder = options.folder
    # The contact sheets may read whatever the suspects leave and the duplicates do not reserve.
    search_bytes = int(options.max_read * _SEARCH_SHARE)
    duplicate_bytes = search_bytes if stats.duplicates.groups else 0
    suspect_budget = ReadBudget(search_bytes)
    issue_sheets = None
    if suspects.are_shown(options, stats):
        issue_sheets = suspects.find_worst(options, stats, size, suspect_budget)
    suspect_bytes = search_bytes - suspect_budget.left
    sheet_bytes = options.max_read - duplicate_bytes - suspect_bytes
    splits = sheets.choose_records(folder, stats, size, sheet_bytes)

    suspect_images = sum(sheet.image_count for sheet in issue_sheets or ())
    bytes_per_suspect = _BYTES_FOR_ALL_SUSPECTS // max(1, suspect_images)
    draw = functools.partial(thumbnails.draw, stats=stats, focus=None)
    source_sizes = []
    for split in splits:
        source_sizes += split.source_sizes
    return _shared_variables(folder, stats, size, splits, view=None) | {
        "draw_duplicate": functools.partial(
            draw, side=_DUPLICATE_SIDE, most_bytes=_BYTES_PER_DUPLICATE
        ),
        "suspects": issue_sheets,
        "describe_clusters": text.describe_clusters,
        "leaks": suspects.count_leaks(stats, issue_sheets),
        "draw_suspect": functools.partial(draw, side=_SUSPECT_SIDE, most_bytes=bytes_per_suspect),
        "notices": problems.notices(stats),
        "rejects": problems.reject_examples(folder, stats),
        "duplicates": problems.find_duplicates(folder, stats, size, duplicate_bytes, splits),
        "balances": list(charts.balances(stats)),
        "shard_rows": charts.shard_rows(stats),
        "scatter": charts.scatter(source_sizes, stats),
        "without_shardwright": snippets.without_shardwright(folder, stats, size),
    }


def _shared_variables(
    folder: str, stats: Stats, size: str, splits: list[sheets.SplitSheets], view: ViewPage | None
) -> dict[str, Any]:
    """Returns what the outline and the contact sheets need, with or without a condition."""
    grid = sheets.grid_for(stats)
    image_count = sum(split.image_count for split in splits)
    bytes_per_image = _BYTES_FOR_ALL_SHEETS // max(1, image_count)
    if view:
        split_counts = view.counts
        where = view.where
    else:
        split_counts = {name: split.count for name, split in stats.splits.items()}
        where = None
    script = resources.files(__package__).joinpath("script.js").read_text()
    return {
        "release": beam_pipeline.__version__,
        "folder": folder,
        "title": posixpath.basename(folder) or folder,
        "stats": stats,
        "version": inspect.shown_version(stats),
        "missing_values": {
            name: stats.missing_count(column) for name, column in stats.attached.items()
        },
        "view": view,
        "keys": keys,
        "layout": layout,
        "size": size,
        "grid": grid,
        "split_colours": _split_colours(stats),
        "split_counts": split_counts,
        "splits": splits,
        "draw": functools.partial(
            thumbnails.draw, stats=stats, side=grid.side, most_bytes=bytes_per_image
        ),
        "mask_legend": thumbnails.mask_legend(stats),
        "script": script,
        # The page's content security policy allows only the script with this digest.
        "script_digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "with_shardwright": snippets.with_shardwright(folder, stats, size, split_counts, where),
    }


def _size_to_draw(options: ReportOptions, stats: Stats) -> str:
    """Returns the requested stored size, the smallest that fills a thumbnail, or the largest."""
    if options.image_size:
        name = str(options.image_size[0])
        if name not in stats.sizes:
            raise UsageError(
                f"{options.folder} has no images of size {name}, only {', '.join(stats.sizes)}.\n"
                "Give --image_size one of those, or leave it out."
            )
        return name
    if len(stats.sizes) == 1:
        return next(iter(stats.sizes))
    ascending = sorted(stats.sizes, key=lambda name: max(parse_size(name)))
    for name in ascending:
        if max(parse_size(name)) >= sheets.grid_for(stats).side:
            return name
    return ascending[-1]


def _split_colours(stats: Stats) -> dict[str, str]:
    """Returns the CSS class that colours each split. Folds cycle through three colours."""
    colours = {
        name: _FOLD_COLOURS[index % len(_FOLD_COLOURS)] for index, name in enumerate(stats.splits)
    }
    return colours | _SPLIT_COLOURS
