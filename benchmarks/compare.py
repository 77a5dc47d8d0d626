"""Shardwright against other ways to make TFRecords, on the same photos and settings.

python -m benchmarks.compare PHOTOS [--camera DIR] [--coco DIR] [--against COMMIT] [--chart FILE]
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import corpus, tools
from benchmarks.measure import Cost, measure
from benchmarks.tools import Tool

_PHOTOS_FOR_PSNR = 40
_SIZES = (192, 224, 331, 512)


class Row(NamedTuple):
    work: str
    tool: str
    rate: float
    cpu_seconds: float
    peak_mb: float
    imbalance: float | None
    psnr: float | None


def median_row(work: str, tool: str, images: int, costs: list[Cost], *rest: float | None) -> Row:
    cost = Cost(*map(statistics.median, zip(*costs, strict=True)))
    return Row(work, tool, images / cost.seconds, cost.cpu_seconds, cost.peak_mb, *rest)


class Bench:
    def __init__(self, scratch: Path, runs: int) -> None:
        self._scratch = scratch
        self._target = scratch / "records"
        self._runs = runs

    def folder(self, photos: list[Path], count: int) -> Path:
        return corpus.class_folders(photos, count, Path(tempfile.mkdtemp(dir=self._scratch)))

    def run(self, tool: Tool, source: Path, image_format: str = "jpeg", copies: int = 1) -> Cost:
        cost = measure(tool.command(source, self._target, image_format))
        tools.check_complete(tool, source, self._target, copies)
        print(f"  {tool.name}: {cost.seconds:.1f} s", file=sys.stderr)
        return cost

    def race(
        self, work: str, source: Path, peers: list[Tool], sample: Path | None
    ) -> Iterator[Row]:
        """Interleaved, because a shared machine drifts."""
        psnr, imbalance, costs = {}, {}, {tool.name: [] for tool in peers}
        # PNG shows the resize without JPEG's own loss. This run also warms each tool's caches.
        for tool in peers if sample else ():
            self.run(tool, sample, "png")
            psnr[tool.name] = tools.mean_psnr(sample, self._target)
        for tool in peers * self._runs:
            costs[tool.name].append(self.run(tool, source))
            imbalance[tool.name] = tools.imbalance(self._target)
        images = len(list(source.glob("*/*.jpg")))
        for name, each in costs.items():
            yield median_row(work, name, images, each, imbalance[name], psnr.get(name))

    def resize(self, noun: str, photos: list[Path], count: int, peers: list[Tool]) -> Iterator[Row]:
        spread = photos[:: -(-len(photos) // _PHOTOS_FOR_PSNR)]
        source, sample = self.folder(photos, count), self.folder(spread, len(spread))
        return self.race(f"{count:,} {noun}", source, [tools.SHARDWRIGHT, *peers], sample)

    def coco(self, original: Path, count: int) -> Iterator[Row]:
        source = corpus.coco(original, count, self._scratch / "coco")
        ours = tools.shardwright("--include=boxes", "--num_shards=4")
        peers = [ours, tools.CHECK_AND_COPY, tools.MODEL_GARDEN]
        return self.race(f"{count:,} COCO photos with boxes", source, peers, None)

    def thumbnails(self, photos: list[Path], count: int, revision: str) -> Iterator[Row]:
        """Once all different, and once with so many look-alikes that most records must move."""
        small = corpus.thumbnails(photos, self._scratch / "thumbnails")
        sources = {
            "thumbnails": corpus.blends(photos, count, self._scratch / "different", (96, 72)),
            "thumbnails with copies": corpus.distinct_class_folders(
                small, count, self._scratch / "alike"
            ),
        }
        flags = "--image_size=64", "--splits=train:0.8,validation:0.1,test:0.1"
        peers = [tools.shardwright(*flags), tools.earlier(revision, *flags)]
        for noun, source in sources.items():
            for row in self.race(f"{count:,} {noun}", source, peers, None):
                # Each split is balanced by itself.
                yield row._replace(imbalance=None)

    def scaling(self, photos: list[Path], count: int) -> Iterator[Row]:
        """On 1, 4, 16 and 64 cores, as far as the machine has them, and on all that it has."""
        source = self.folder(photos, count)
        allowed = sorted(os.sched_getaffinity(0))
        for cores in sorted({min(cores, len(allowed)) for cores in (1, 4, 16, 64, len(allowed))}):
            os.sched_setaffinity(0, allowed[:cores])
            peers = [tools.SHARDWRIGHT, tools.BARE_POOL]
            yield from self.race(f"{count:,} photos, cores: {cores}", source, peers, None)

    def sizes(self, photos: list[Path], count: int) -> Iterator[Row]:
        source, together, apart = self.folder(photos, count), [], []
        for _ in range(self._runs):
            tool = tools.shardwright("--image_size", ",".join(map(str, _SIZES)))
            together.append(self.run(tool, source, copies=len(_SIZES)))
            costs = [self.run(tools.shardwright("--image_size", size), source) for size in _SIZES]
            seconds, cpu_seconds, peaks = zip(*costs, strict=True)
            apart.append(Cost(sum(seconds), sum(cpu_seconds), max(peaks)))
        for name, costs in {"Shardwright": together, "Four runs of Shardwright": apart}.items():
            yield median_row(f"{count:,} photos at four sizes", name, count, costs, None, None)


def all_rows(bench: Bench, asked: argparse.Namespace) -> Iterator[Row]:
    def count(full: int) -> int:
        return max(8, round(full * asked.scale))

    photos = corpus.photos_in(asked.photos, range(asked.sides[0], asked.sides[1] + 1))
    if "large" in asked.only:
        peers = [tools.BARE_POOL, tools.IMG2DATASET]
        yield from bench.resize("photos", photos, count(30_000), peers)
    if "small" in asked.only:
        peers = [tools.BILINEAR, tools.TF_DATA, tools.ANTIALIASED]
        peers += [tools.HF_DATASETS, tools.RAY_DATA, tools.TEXTBOOK_BEAM, tools.TFDS]
        yield from bench.resize("photos", photos, count(10_000), peers)
    if "camera" in asked.only and asked.camera:
        peers = [tools.TF_DATA, tools.IMG2DATASET]
        yield from bench.resize("camera photos", corpus.photos_in(asked.camera), count(400), peers)
    if "coco" in asked.only and asked.coco:
        yield from bench.coco(asked.coco, count(10_000))
    if "thumbnails" in asked.only and asked.against:
        yield from bench.thumbnails(photos, count(100_000), asked.against)
    if "sizes" in asked.only:
        yield from bench.sizes(photos, count(3_000))
    if "scaling" in asked.only:
        yield from bench.scaling(photos, count(100_000))


def table(rows: list[Row]) -> Iterator[str]:
    yield "| Work | Tool | Images/s | Our lead | CPU s | Peak MB | Imbalance | PSNR, dB |"
    yield "|---|---|--:|--:|--:|--:|--:|--:|"
    for row in rows:
        ours = next(other for other in rows if other.work == row.work)
        cells = [
            row.work if row is ours else "",
            f"**{row.tool}**" if row is ours else row.tool,
            f"{row.rate:.0f}" if row.rate >= 100 else f"{row.rate:.1f}",
            "" if row is ours else f"{ours.rate / row.rate:.2f}x",
            f"{row.cpu_seconds:.0f}",
            f"{row.peak_mb:,.0f}",
            f"{row.imbalance:.4f}" if row.imbalance else "",
            "reference" if row.psnr == 99 else f"{row.psnr:.1f}" if row.psnr else "",
        ]
        yield f"| {' | '.join(cells)} |"


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    works = {row.work: [other for other in rows if other.work == row.work] for row in rows}
    figure = Figure(figsize=(7, 0.26 * len(rows) + 0.42 * len(works)), layout="constrained")
    heights = [len(group) for group in works.values()]
    panels = figure.subplots(len(works), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (work, group) in zip(panels, works.items(), strict=True):
        colours = ["#1a73e8"] + ["#b0b6bd"] * (len(group) - 1)
        bars = axes.barh([row.tool for row in group], [row.rate for row in group], color=colours)
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set_title(f"{work}, images a second", loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], frame_on=False, xmargin=0.1)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parts = ["large", "small", "camera", "coco", "thumbnails", "sizes"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    corpus.add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=[*parts, "scaling"], default=parts)
    parser.add_argument("--against", help="an earlier commit, to race on thumbnails")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the image counts")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw")
    asked = parser.parse_args()
    tools.CACHE.mkdir(exist_ok=True)
    rows = []
    with tempfile.TemporaryDirectory(dir=tools.CACHE) as scratch:
        for row in all_rows(Bench(Path(scratch), asked.runs), asked):
            print(json.dumps(row), file=sys.stderr)
            rows.append(row)
    print("\n".join(table(rows)))
    if asked.chart:
        draw(rows, asked.chart)


if __name__ == "__main__":
    main()
