import ast
from collections import Counter
from pathlib import Path

import mm_assets


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in Path(mm_assets.__file__).parent.rglob("*.py"))
    names = Counter(n.name for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
