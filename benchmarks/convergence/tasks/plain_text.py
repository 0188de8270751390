"""The tasks with a loss on every token, which is what Trainer and TRL do with a column of text."""

import re
from abc import abstractmethod
from pathlib import Path

from benchmarks.convergence.tasks.generation import Gsm8k, Nl2Bash
from benchmarks.convergence.tasks.text import Pairs, TextTask
from loraga.data.encoding import Tokens

FEWEST_WORDS = 12


class PlainText(TextTask):
    def _row(self, prompt: str, response: str) -> Tokens:
        return self.encoder.text(prompt + response)


class WholeNl2Bash(PlainText, Nl2Bash):
    """The descriptions are learned too."""


class PackedGsm8k(PlainText, Gsm8k):
    """The texts are joined and cut into rows of `longest` tokens, as by TRL's wrapped packing."""

    def _encoded(self, pairs: Pairs) -> list[Tokens]:
        ids = [token for row in super()._encoded(pairs) for token in row["input_ids"]]
        size = self.setting.longest
        rows = [ids[end - size : end] for end in range(size, len(ids) + 1, size)]
        return [{"input_ids": row, "labels": row} for row in rows]


class WikiText(PlainText):
    """Prose of the kind that the model was pretrained on. The dev file has enough rows for training."""

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        def pairs(name: str) -> Pairs:
            paragraphs = (data / "wikitext" / name).read_text(encoding="utf-8").split("\n")
            return [("", text) for paragraph in paragraphs for text in self.texts(_sentences(paragraph))]

        return pairs("valid.txt"), pairs("test.txt")

    @abstractmethod
    def texts(self, sentences: list[str]) -> list[str]:
        """The rows that a paragraph gives."""


class WikiSentences(WikiText):
    def texts(self, sentences: list[str]) -> list[str]:
        return sentences


class WikiParagraphs(WikiText):
    def texts(self, sentences: list[str]) -> list[str]:
        return [" ".join(sentences)] if len(sentences) > 1 else []


def _sentences(paragraph: str) -> list[str]:
    """As they were before the corpus was cut into words. Those that cannot be put back are left out."""
    found = []
    for words in paragraph.strip().removesuffix(" .").split(" . "):
        if not re.search('<unk>|["=]', words) and len(words.split()) >= FEWEST_WORDS:
            joined = re.sub(r" @(.)@ ", r"\1", words).replace("( ", "(")
            found.append(re.sub(r" ([,;:)%]|'s)", r"\1", joined) + ".")
    return found
