"""Defines `beam_pipeline.diff`, which compares two data sets."""

import os

from beam_pipeline.config.tools import DiffOptions
from beam_pipeline.tools.diff import Diff, compare, write_csv

_Path = str | os.PathLike[str]


def diff(old: _Path, new: _Path, output: _Path | None = None) -> Diff:
    """Counts how the data set `new` differs from the data set `old`.

    Args:
        old: The earlier data set's folder, local or in a bucket.
        new: The later data set's folder.
        output: A `.csv` file to write, with a row for each image that differs. By default, nothing
            is written.

    Returns:
        An object with the fields below. One image can be in several of the counts.

        - `added`, `removed`: The numbers of images that only `new` has, and that only `old` has.
        - `changed`: The number of images whose source file or stored pixels differ.
        - `relabelled`: The number of images whose labels or other annotations differ.
        - `moved`: The number of images that are in another split.
        - `renamed`: The number of images that have the same content under another id.
        - `unchanged`: The number of images that are the same in both.
        - `new_classes`, `removed_classes`: The classes that only `new` has, and only `old` has.
        - `renumbered_classes`: The classes whose label numbers differ.
        - `options`: The old and the new value of each option that differs, by the option's name.

    Raises:
        ShardwrightError: If a folder holds no readable data set, or `output` is not a `.csv` file.

    Example:
        >>> import os
        >>> from beam_pipeline import diff, update
        >>> os.remove("photos/cats/000.jpg")
        >>> _ = update("records", "records-v2")
        >>> changes = diff("records", "records-v2")
        >>> changes.added, changes.removed, changes.unchanged
        (0, 1, 14)
    """
    options = DiffOptions(old=old, new=new, output=output)
    difference, changed_images = compare(options.old, options.new)
    if options.output:
        write_csv(changed_images, options.output)
    return difference
