"""PyPI shows the README by itself, where relative links lead nowhere."""

import os
import re
from pathlib import Path

from setuptools import setup

# GitHub's workflows set both. A build without them has no address to link to, and keeps only the text.
REPOSITORY, COMMIT = os.environ.get("GITHUB_REPOSITORY"), os.environ.get("GITHUB_SHA")


def for_pypi(link: re.Match[str]) -> str:
    if not (REPOSITORY and COMMIT):
        return "" if link["picture"] else link["text"]
    view = "raw" if link["picture"] else "blob"
    return (
        f"{link['picture']}[{link['text']}](https://github.com/{REPOSITORY}/{view}/{COMMIT}/{link['path']})"
    )


readme = Path("README.md").read_text(encoding="utf-8")
setup(
    long_description=re.sub(
        r"(?P<picture>!?)\[(?P<text>[^]]*)\]\((?P<path>(?!http)[^)]*)\)", for_pypi, readme
    ),
    long_description_content_type="text/markdown",
)
