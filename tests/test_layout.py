import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_imports_point_down_the_code_map():
    table = (ROOT / "docs/code-map.md").read_text(encoding="utf-8").partition("Imports point")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    levels = {name: level for level, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}
    upward = []
    for path in (ROOT / "loraga").rglob("*.py"):
        part = path.relative_to(ROOT / "loraga").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("loraga.") and part[0] != "_":
                upward += [(path.name, node.module)] * (levels[node.module.split(".")[1]] < levels[part])
    assert upward == []
