"""Gathers what the page shows, and fills in the templates."""

import base64
import functools
import hashlib
import posixpath
from importlib import resources
from typing import Any

import jinja2

import beam_pipeline
from beam_pipeline.config.tools import ReportOptions
from beam_pipeline.config.values import parse_size
from beam_pipeline.dataset import keys, layout
from beam_pipeline.dataset.published import one_version, read_stats
from beam_pipeline.dataset.stats import Stats
from beam_pipeline.errors import UsageError
from beam_pipeline.sample.split_names import TEST, TRAIN, VALIDATION
from beam_pipeline.tools import text
from beam_pipeline.tools.peek import Budget
from beam_pipeline.tools.report import charts, faults, sheets, snippets, suspects, thumbnails

# For all pictures together, as they stand in the page.
_PICTURE_BYTES = 4_000_000
_DUPLICATE_SIDE, _DUPLICATE_BYTES = 160, 10_000
_SUSPECT_SIDE, _SUSPECT_BYTES = 256, 1_500_000
# The share of --max_read that is kept for finding duplicates, and again for suspects.
_SEARCH_SHARE = 0.2


def draw_page(options: ReportOptions) -> bytes:
    with one_version(options.folder):
        stats = read_stats(options.folder)
        page = templates().get_template("page.html").render(_contents(options, stats))
    return page.encode(errors="backslashreplace")


def templates() -> jinja2.Environment:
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


def _contents(options: ReportOptions, stats: Stats) -> dict[str, Any]:
    folder, grid = options.folder, sheets.grid_for(stats)
    size = _size_to_draw(options, stats, grid.side)
    for_search = int(options.max_read * _SEARCH_SHARE) if stats.duplicates.groups else 0
    budget = Budget(for_suspects := int(options.max_read * _SEARCH_SHARE))
    found = (
        suspects.find(options, stats, size, budget) if suspects.are_shown(options, stats) else None
    )
    shown = sum(len(images) for sheet in found or () for _, images in sheet.cases)
    left = options.max_read - for_search - (for_suspects - budget.left)
    splits = sheets.choose(folder, stats, size, left)
    script = resources.files(__package__).joinpath("script.js").read_text()
    count = sum(len(sheet.records) for split in splits for sheet in split.sheets)
    draw = functools.partial(thumbnails.draw, stats=stats)
    return {
        "version": beam_pipeline.__version__,
        "folder": folder,
        "title": posixpath.basename(folder) or folder,
        "stats": stats,
        "keys": keys,
        "layout": layout,
        "size": size,
        "grid": grid,
        "tones": _tones(stats),
        "splits": splits,
        "draw": functools.partial(draw, side=grid.side, most_bytes=_PICTURE_BYTES // max(1, count)),
        "draw_duplicate": functools.partial(
            draw, side=_DUPLICATE_SIDE, most_bytes=_DUPLICATE_BYTES, focus=None
        ),
        "suspects": found,
        "leaks": suspects.count_leaks(stats, found),
        "draw_suspect": functools.partial(
            draw, side=_SUSPECT_SIDE, most_bytes=_SUSPECT_BYTES // max(1, shown), focus=None
        ),
        "mask_legend": thumbnails.mask_legend(stats),
        "script": script,
        "script_digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "notices": faults.notices(stats),
        "rejects": faults.reject_examples(folder, stats),
        "duplicates": faults.find_duplicates(folder, stats, size, for_search, splits),
        "balances": list(charts.balances(stats)),
        "shard_rows": charts.shard_rows(stats),
        "scatter": charts.scatter([each for s in splits for each in s.source_sizes], stats),
        "with_shardwright": snippets.with_shardwright(folder, stats, size),
        "without_us": snippets.without_us(folder, stats, size),
    }


def _size_to_draw(options: ReportOptions, stats: Stats, side: int) -> str:
    for name in map(str, options.image_size):
        if name not in stats.sizes:
            raise UsageError(
                f"{options.folder} has no images of size {name}, only {', '.join(stats.sizes)}.\n"
                "Give --image_size one of those, or leave it out."
            )
        return name
    if len(stats.sizes) == 1:
        return next(iter(stats.sizes))
    ascending = sorted(stats.sizes, key=lambda name: max(parse_size(name)))
    return next((name for name in ascending if max(parse_size(name)) >= side), ascending[-1])


def _tones(stats: Stats) -> dict[str, str]:
    """The CSS class that colours each split. Folds take turns."""
    fixed = {
        "": "t0",
        TRAIN: "t0",
        VALIDATION: "t1",
        TEST: "t2",
    }
    return {name: f"t{(0, 3, 4)[place % 3]}" for place, name in enumerate(stats.splits)} | fixed
