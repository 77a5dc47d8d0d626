"""Reads the MOTChallenge layout, in which each sequence has `img1/` and `gt/gt.txt`.

    shardwright convert MOT17.zip people --reader examples/readers/mot.py:read

A line of `gt.txt` is `frame, track, left, top, width, height, counts, class, visibility`. Only the
boxes that count in the benchmark are kept. The test sequences are shipped without boxes. To hold
out whole sequences, add `--splits train:0.8,validation:0.2 --group_by sequence`.
"""

import re
from collections import defaultdict

from beam_pipeline import Box, Sample

# MOT15 has a position in the world where later years have the class, and it has only pedestrians.
FIELDS_WITH_CLASS = 9


def boxes_by_frame(file):
    boxes = defaultdict(list)
    for line in filter(str.strip, file.read_text().splitlines()):
        fields = [float(field) for field in line.split(",")]
        frame, _, left, top, width, height, counts = fields[:7]
        number = int(fields[7]) if len(fields) == FIELDS_WITH_CLASS else 1
        label = "pedestrian" if number in (1, -1) else f"class_{number}"
        if counts:
            # The format counts pixels from 1.
            left, top = left - 1, top - 1
            boxes[int(frame)].append(Box(label, (left, top, left + width, top + height)))
    return boxes


def read(root):
    seen = set()
    for frames in sorted(root.rglob("img1")):
        folder = frames.parent
        # MOT17 has each sequence three times, once for each of its public detectors.
        sequence = re.sub("-(DPM|FRCNN|SDP)$", "", folder.name)
        if sequence in seen:
            continue
        seen.add(sequence)
        split = folder.parent.name if folder.parent.name in ("val", "test") else None
        truth = folder / "gt" / "gt.txt"
        boxes = boxes_by_frame(truth) if split != "test" or truth.exists() else {}
        for image in sorted(frames.glob("[0-9]*.*")):
            objects = boxes.get(int(image.stem), ())
            yield Sample(f"{sequence}/{image.name}", image, split, objects=objects, group=sequence)
