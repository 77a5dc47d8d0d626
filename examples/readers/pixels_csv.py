"""Reads a CSV like that of FER-2013, in which a cell holds the grey values of a square image.

    shardwright convert fer2013.csv faces --reader examples/readers/pixels_csv.py:read --channels 1

The input is the CSV, or a folder or an archive that holds no other CSV with pixels.
"""

import csv
import io
import math

from PIL import Image

from beam_pipeline import Sample

EMOTIONS = ["angry", "disgust", "fear", "happy", "sad", "surprise", "neutral"]
SPLITS = {"PublicTest": "validation", "PrivateTest": "test"}


def as_png(cell):
    values = bytes(map(int, cell.split()))
    side = math.isqrt(len(values))
    if side * side != len(values):
        raise ValueError(f"{len(values)} values do not make a square")
    png = io.BytesIO()
    Image.frombytes("L", (side, side), values).save(png, "PNG")
    return png.getvalue()


def read(root):
    for table in sorted(root.rglob("*.csv")) if root.is_dir() else [root]:
        with table.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(file, skipinitialspace=True)
            if "pixels" not in (rows.fieldnames or ()):
                continue
            for number, row in enumerate(rows):
                # Two tables would repeat these ids, and so stop the run. Kaggle's download has the
                # same faces in several.
                yield Sample(
                    id=f"{number:05}.png",
                    split=SPLITS.get(row.get("Usage")),
                    labels=[EMOTIONS[int(row["emotion"])]] if "emotion" in row else [],
                    data=as_png(row["pixels"]),
                )
