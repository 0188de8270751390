"""The demo's data: text that people wrote, and that every Python has, so nothing is downloaded or shipped."""

import ast
import random
import sysconfig
from pathlib import Path

# In characters. Short rows keep the demo quick.
LONGEST_SIGNATURE, LONGEST_SUMMARY = 44, 64


def docstring_rows(most: int) -> list[dict[str, str]]:
    """Signatures in the standard library, each with its docstring's first line. The sample is seeded."""
    rows = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                signature = f"{path.stem}.{node.name}({ast.unparse(node.args)})"
                summary = (ast.get_docstring(node) or "").partition("\n")[0]
                is_short = len(signature) <= LONGEST_SIGNATURE and len(summary) <= LONGEST_SUMMARY
                if is_short and summary.endswith("."):
                    rows[summary] = {"prompt": signature, "response": summary}  # so that none comes twice
    return random.Random(0).sample(list(rows.values()), min(most, len(rows)))
