"""PyPI shows the README by itself, where relative links lead nowhere."""

import re
from pathlib import Path

from setuptools import setup

# Where the repository's files are served, ending in "/". Until it has a public home, links become plain text.
FILES_URL = ""


def for_pypi(link: re.Match[str]) -> str:
    if FILES_URL:
        return f"{link['picture']}[{link['text']}]({FILES_URL}{link['path']})"
    return "" if link["picture"] else link["text"]


readme = Path("README.md").read_text(encoding="utf-8")
setup(
    long_description=re.sub(
        r"(?P<picture>!?)\[(?P<text>[^]]*)\]\((?P<path>(?!http)[^)]*)\)", for_pypi, readme
    ),
    long_description_content_type="text/markdown",
)
