"""Part files of made-up records."""

from beam_pipeline.dataset import manifest
from beam_pipeline.encoding.parts import spans_in_part


def filled_with(records):
    """A part's `fill`. Each of the records is a list with a frame for each size."""

    def fill(add):
        for frames in records:
            add(frames)
        rows = [{"status": "written", "spans": spans_in_part(frames)} for frames in records]
        return manifest.from_dicts(rows)

    return fill
