"""`beam_pipeline.audit`"""

import os

from beam_pipeline.config.tools import AuditOptions
from beam_pipeline.tools.audit import Audit, run_audit

_Path = str | os.PathLike[str]


def audit(
    folder: _Path,
    *,
    against: _Path | None = None,
    features: _Path | None = None,
    output: _Path | None = None,
) -> Audit:
    """Finds copies, leaks, junk and likely wrong labels. `output` is a CSV file of the suspects."""
    given = {"output": output} if output else {}
    options = AuditOptions(folder=folder, against=against, features=features, **given)
    found = run_audit(options.folder, options.against, options.features)
    if output:
        found.write(options.output)
    return found
