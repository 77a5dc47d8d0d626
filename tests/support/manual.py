"""Takes examples from the manual, so that tests can run them."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    """All of a page's code blocks in one language."""
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def python_example(page, heading):
    """The first Python block under a heading."""
    section = (DOCS / page).read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
