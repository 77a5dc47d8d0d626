"""Files that let other tools open the data set, all derived from `stats.json`."""

from collections.abc import Iterable

from beam_pipeline.dataset import containers, framing, layout
from beam_pipeline.dataset.stats import Stats


def side_files(stats: Stats) -> dict[str, bytes]:
    texts = containers.named(stats.container).side_files(stats)
    files = {path: text.encode(errors="backslashreplace") for path, text in texts.items()}
    if stats.object_ids:
        files[layout.LABEL_MAP] = label_map(stats.classes, stats.object_ids)
    return files


def label_map(names: Iterable[str], ids: Iterable[int]) -> bytes:
    items = (
        f'item {{\n  id: {number}\n  name: "{_protobuf_text(name)}"\n}}\n'
        for name, number in zip(names, ids, strict=True)
    )
    return "".join(items).encode(errors="backslashreplace")


def record_index(payload_lengths: Iterable[int]) -> bytes:
    """The `offset length` lines that DALI and the `tfrecord` package read."""
    lines, offset = [], 0
    for length in payload_lengths:
        lines.append(f"{offset} {length + framing.OVERHEAD}\n")
        offset += length + framing.OVERHEAD
    return "".join(lines).encode()


def _protobuf_text(text: str) -> str:
    return "".join(
        f"\\{ord(char):03o}" if char < " " or char == "\x7f" else char
        for char in text.replace("\\", "\\\\").replace('"', '\\"')
    )
