"""The manual's examples run, and what it points to exists."""

import os
import re
import shlex
from pathlib import Path

import pytest
import torch

import loraga
from loraga.cli.main import main
from tests import tiny
from tests.ranks import run_ranks
from tests.trainers import ROWS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def follow(page, folder):
    """Returns the logits of the model that the page ends with."""
    os.chdir(folder)
    data = tiny.batches()
    names = {
        "load_base": tiny.llama,
        "dataloader": data,
        "dataset": ROWS,
        "train": lambda m: tiny.train(m, data),
    }
    names |= {"loraga": loraga, "model": tiny.llama()} if page.name == "README.md" else {}
    for code in blocks(page, "python"):
        exec(compile(code, page, "exec"), names)
    for line in "".join(blocks(page, "bash")).splitlines():
        assert not line.startswith("loraga ") or main(shlex.split(line)[1:]) == 0
    return tiny.logits(names["model"])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_examples(page, tmp_path):
    tiny.llama().save_pretrained(tmp_path / "base")
    for logits in run_ranks(2 if page.stem == "distributed" else 1, follow, page, tmp_path):
        # Each page ends with a model that is the base, or a few steps from it.
        assert torch.cosine_similarity(logits.flatten(), tiny.logits(tiny.llama()).flatten(), 0) > 0.3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text(encoding="utf-8")
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [title.lower().replace(" ", "-").replace("`", "") for title in titles]
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in source] == []
