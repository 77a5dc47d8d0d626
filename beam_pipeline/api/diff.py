"""`beam_pipeline.diff`"""

import os

from beam_pipeline.config.tools import DiffOptions
from beam_pipeline.tools.diff import Diff, compare, write_csv

_Path = str | os.PathLike[str]


def diff(old: _Path, new: _Path, output: _Path | None = None) -> Diff:
    """Counts how the data set `new` differs from `old`. `output` is a CSV file of the images."""
    options = DiffOptions(old=old, new=new, output=output)
    found, images = compare(options.old, options.new)
    if options.output:
        write_csv(images, options.output)
    return found
