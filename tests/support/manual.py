"""Takes examples from the manual, so that tests can run them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def python_example(page, heading):
    """The first Python block under a heading."""
    section = (DOCS / page).read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
