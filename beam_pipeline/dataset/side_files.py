"""Builds the extra files with which other tools open a data set."""

import re
from collections.abc import Iterable

from beam_pipeline.dataset import containers, framing, layout
from beam_pipeline.dataset.stats import Stats


def side_files(stats: Stats) -> dict[str, bytes]:
    """Returns the contents of each extra file that is derived from `stats.json`, by its path.

    These are the container's own files and, if the data set has boxes, the label map.
    """
    texts = containers.named(stats.container).side_files(stats)
    files = {path: text.encode(errors="backslashreplace") for path, text in texts.items()}
    if stats.object_ids:
        files[layout.LABEL_MAP] = label_map(stats.classes, stats.object_ids)
    return files


def label_map(names: Iterable[str], ids: Iterable[int]) -> bytes:
    """Returns a `label_map.pbtxt` for TensorFlow's Object Detection API, with an id per class."""
    items = (
        f'item {{\n  id: {number}\n  name: "{_escape_for_pbtxt(name)}"\n}}\n'
        for name, number in zip(names, ids, strict=True)
    )
    return "".join(items).encode(errors="backslashreplace")


def record_index(payload_lengths: Iterable[int]) -> bytes:
    """Returns a TFRecord shard's index, with one `offset length` line for each record.

    This is the format that DALI and the `tfrecord` package read.
    """
    lines = []
    offset = 0
    for payload_length in payload_lengths:
        length = payload_length + framing.OVERHEAD
        lines.append(f"{offset} {length}\n")
        offset += length
    return "".join(lines).encode()


def _escape_for_pbtxt(text: str) -> str:
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    # Control characters become octal escapes.
    return re.sub(r"[\x00-\x1f\x7f]", lambda match: f"\\{ord(match[0]):03o}", text)
