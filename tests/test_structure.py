"""Rules of the package that import-linter cannot state."""

import ast
import re
from collections import Counter
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "beam_pipeline"
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_a_class_name_means_one_thing():
    classes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(n.name for n in classes if isinstance(n, ast.ClassDef) and n.name[0] != "_")
    assert [name for name, count in names.items() if count > 1] == []


def test_only_storage_tests_for_a_scheme():
    """Messages and examples may name one. They have a space in them."""
    for path, tree in TREES.items():
        texts = [n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)]
        tests = [text for text in texts if re.fullmatch(r"\S*\bgs:/\S*|gs", str(text))]
        assert not tests or path.parent.name == "storage", path
