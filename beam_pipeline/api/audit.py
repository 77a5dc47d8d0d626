"""Defines `beam_pipeline.audit`, which finds suspect images in a data set."""

import logging
import os

from beam_pipeline.config.tools import AuditOptions
from beam_pipeline.tools.audit import Audit, run_audit

_log = logging.getLogger(__name__)
_Path = str | os.PathLike[str]


def audit(
    folder: _Path,
    *,
    against: _Path | None = None,
    features: _Path | None = None,
    where: str | None = None,
    output: _Path | None = None,
) -> Audit:
    """Finds duplicates, leaks between splits, flawed images and likely wrong labels in a data set.

    The audit reads the manifest, and does not change the data set. To remove the suspects, write
    them to `output`, delete the rows that are fine, and call `update(folder, exclude=output)`.

    If the data set has the attached column `embedding`, the audit also finds cropped, tilted and
    recoloured copies, and labels that disagree with those of an image's nearest neighbours.

    Args:
        folder: The data set's folder, local or in a bucket.
        against: Another data set, such as a public test set. Copies of its images count as leaks.
        features: A feature set that `shardwright features` made from this data set. It takes the
            place of the `embedding` column in the search for wrong labels.
        where: A SQL condition on the manifest's columns. Only the images that match it are listed,
            but they are compared with all others.
        output: A `.csv` file to which the suspects are written. By default, nothing is written.

    Returns:
        An object with these fields:

        - `images`: The number of images that were audited.
        - `counts`: The number of suspects for each issue: `leak`, `wrong_label`, `duplicate`,
          `near_duplicate`, `blank`, `blurry`, `dark`, `bright`, `tiny`, `odd_shape` and `odd_box`.
        - `label_conflicts`: How many of the wrong labels differ from the label of a copy.
        - `suspects`: A list that is ordered by issue, with the worst of each issue first. A suspect
          has an `id`, a `split`, an `issue`, a `score` (higher is worse) and `other`, which is the
          id of the image's copy or the likelier class. An image can be listed for several issues.
        - `embedded`: How many of the images were also compared by their embeddings.
        - `notes`: Messages about embeddings that are missing, each with the command that adds them.

    Raises:
        ShardwrightError: If a folder holds no readable data set, an argument is invalid, or no
            image matches `where`.

    Example:
        >>> import shutil
        >>> from beam_pipeline import audit, update
        >>> _ = shutil.copy("photos/cats/000.jpg", "photos/cats/copy.jpg")
        >>> _ = update("records")
        >>> result = audit("records", output="suspects.csv")
        >>> result.images
        16
        >>> [(s.id, s.other) for s in result.suspects if s.issue == "duplicate"]
        [('cats/copy.jpg', 'cats/000.jpg')]
    """
    output_option = {"output": output} if output else {}
    options = AuditOptions(
        folder=folder, against=against, features=features, where=where, **output_option
    )
    result = run_audit(options)
    for note in result.notes:
        _log.warning("%s", note)
    if output:
        result.write(options.output)
    return result
