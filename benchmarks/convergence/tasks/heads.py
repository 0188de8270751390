"""The tasks of an encoder with a new head."""

import math
import re
import string
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from benchmarks.convergence.tasks.generation import Cola, E2e, Nl2Bash, Utility, cola_pairs
from benchmarks.convergence.tasks.task import classifier_score
from benchmarks.convergence.tasks.text import Pairs, TextTask
from benchmarks.workloads import Batch
from loraga.data.encoding import Tokens
from loraga.statistics.batches import IGNORED_LABEL


class WithHead(TextTask):
    """The head starts random and trains whole."""

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch).loss


class Classifier(WithHead):
    """A response is one of `classes`."""

    model_class = AutoModelForSequenceClassification
    classes: list[str]

    def batches(self, rows: list[Tokens]) -> list[Batch]:
        return [batch | {"labels": batch["labels"][:, 0]} for batch in super().batches(rows)]

    def score(self, model: Any, batches: list[Batch]) -> dict[str, float]:
        return classifier_score(model, batches)

    def _pretrained(self, **options: Any) -> Any:
        padding = self.encoder.tokenizer.pad_token_id or 0  # a decoder finds each row's last token by it
        return super()._pretrained(num_labels=len(self.classes), pad_token_id=padding, **options)

    def _row(self, text: str, label: str) -> Tokens:
        return {"input_ids": self.encoder.tokenizer(text)["input_ids"], "labels": [self.classes.index(label)]}


class UtilityHead(Classifier, Utility):
    """The commonest utilities, and one class for all others. `find` is left out: it has most of the rows."""

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        train, test = ([pair for pair in pairs if pair[1] != "find"] for pairs in super().read(data))
        self.classes = ["", *(word for word, _ in Counter(word for _, word in train).most_common(31))]

        def classed(pairs: Pairs) -> Pairs:
            return [(text, word if word in self.classes else "") for text, word in pairs]

        return classed(train), classed(test)


class ColaHead(Classifier):
    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        self.classes = list(Cola.LABELS)
        return cola_pairs(data / "cola" / "train.tsv"), cola_pairs(data / "cola" / "dev.tsv")


class RatingHead(Classifier, E2e):
    """From a restaurant's description, the customer rating that its writer was given, if any.

    The two files have very different ratings, so they are pooled, and a fifth of the facts are the test.
    """

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        pairs = [pair for file in super().read(data) for pair in file]
        ratings = {facts: "".join(re.findall(r"customer rating\[(.*?)]", facts)) for facts, _ in pairs}
        tested, self.classes = set(list(ratings)[::5]), sorted(set(ratings.values()))
        return (
            [(text, ratings[facts]) for facts, text in pairs if facts not in tested],
            [(text, ratings[facts]) for facts, text in pairs if facts in tested],
        )


class LengthHead(Classifier, Nl2Bash):
    """Regression: from a description, the binary logarithm of its command's length. The loss is squared."""

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        self.classes = ["length"]
        return super().read(data)

    def score(self, model: Any, batches: list[Batch]) -> dict[str, float]:
        return TextTask.score(self, model, batches)

    def _row(self, text: str, command: str) -> dict[str, Any]:
        return {"input_ids": self.encoder.tokenizer(text)["input_ids"], "labels": [math.log2(len(command))]}


class SlotsHead(WithHead, Nl2Bash):
    """Token classification, labelled by a rule: where in the command each word of its description goes."""

    model_class = AutoModelForTokenClassification
    FLAGS = ("-name", "-iname", "-mtime", "-size", "-perm", "-user", "grep")
    NOWHERE, ELSEWHERE = len(FLAGS), len(FLAGS) + 1

    def _pretrained(self, **options: Any) -> Any:
        return super()._pretrained(num_labels=self.ELSEWHERE + 1, **options)

    def _row(self, text: str, command: str) -> Tokens:
        slots = {
            _bare(word): self.FLAGS.index(before) if before in self.FLAGS else self.ELSEWHERE
            for before, word in pairwise(command.split())
            if _bare(word) and not re.match("-[a-z-]", word)
        }
        words = text.split()
        found = self.encoder.tokenizer(words, is_split_into_words=True)
        # As is usual, a word's label is on its first token.
        labels = [
            IGNORED_LABEL if number in (None, before) else slots.get(_bare(words[number]), self.NOWHERE)
            for before, number in pairwise([None, *found.word_ids()])
        ]
        return {"input_ids": found["input_ids"], "labels": labels}


class SpanHead(SlotsHead):
    """Extractive question answering: which word of a description is the first to go into the command."""

    model_class = AutoModelForQuestionAnswering

    def batches(self, rows: list[Tokens]) -> list[Batch]:
        def with_positions(batch: Batch) -> Batch:
            start, end = batch.pop("labels").T
            return batch | {"start_positions": start, "end_positions": end}

        return list(map(with_positions, super().batches(rows)))

    def _pretrained(self, **options: Any) -> Any:
        return TextTask._pretrained(self, **options)

    def _row(self, text: str, command: str) -> Tokens:
        """As in SQuAD 2, no answer is the first token."""
        row = super()._row(text, command)
        words = [i for i, label in enumerate(row["labels"]) if label != IGNORED_LABEL]
        spans = pairwise([*words, len(row["labels"]) - 1])
        answers = ([start, after - 1] for start, after in spans if row["labels"][start] != self.NOWHERE)
        return row | {"labels": next(answers, [0, 0])}


def _bare(word: str) -> str:
    return word.strip(string.punctuation)
