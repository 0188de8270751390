"""Each task's rows, model, loss and score."""

import csv
import json
import random
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from benchmarks.convergence.notes import delivery_notes
from benchmarks.convergence.quick import LastBlocks
from benchmarks.convergence.study import Setting
from benchmarks.convergence.t5.cross_attention import project_queries_only
from benchmarks.convergence.t5.packing import packed_logits
from benchmarks.convergence.t5.sparsity import skip_zeros
from benchmarks.workloads import Batch
from loraga.data.encoding import Encoder, Tokens
from loraga.statistics.batches import IGNORED_LABEL, moved

Pairs = Iterable[tuple[str, str]]


def supervised_tokens(batch: Batch) -> int:
    return int((batch["labels"] != IGNORED_LABEL).sum())


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


class Task(ABC):
    """Prompts and responses for a causal model. `train`, `tune` and `test` share no row."""

    model_class: Any = AutoModelForCausalLM

    def __init__(self, setting: Setting, data: Path, device: str = "cpu") -> None:
        self.setting, self.device = setting, device
        tokenizer = AutoTokenizer.from_pretrained(setting.model)
        self.encoder = Encoder(tokenizer, 1024, self.model_class is AutoModelForSeq2SeqLM)
        train, test = (self._encoded(pairs) for pairs in self.read(data))
        self.tune, self.train = train[: setting.tune_rows], train[setting.tune_rows :]
        self.test = test[: setting.test_rows]
        self._quick = None
        if setting.last_blocks:
            self._quick = LastBlocks(self._pretrained(), setting.last_blocks, train + self.test)

    @abstractmethod
    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        """For training and for the test."""

    def model(self) -> Any:
        return self._quick.model() if self._quick else self._pretrained()

    def batches(self, rows: list[Tokens]) -> list[Batch]:
        """Micro-batches, each of rows with about the same length."""
        by_length = sorted(rows, key=lambda row: len(row["input_ids"]))
        batches = self.encoder.batches(by_length, self.setting.micro_batch)
        on_device = [moved(batch, torch.device(self.device)) for batch in batches]
        return list(map(self._quick.batch, on_device)) if self._quick else on_device

    def speed_up(self, model: Any) -> None:  # noqa: B027
        """Called after the init. The loss and the gradients must stay the same."""

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The mean over the supervised tokens. The head is large, so it is run on those alone."""
        inputs = {key: tensor[:, :-1] for key, tensor in batch.items() if key != "labels"}
        hidden = model.get_decoder()(**inputs, use_cache=False).last_hidden_state
        labels = batch["labels"][:, 1:]
        supervised = labels != IGNORED_LABEL
        return cross_entropy(model.get_output_embeddings()(hidden[supervised]), labels[supervised])

    def score(self, model: Any, batches: list[Batch]) -> dict[str, float]:
        total = sum(float(self.loss(model, batch)) * supervised_tokens(batch) for batch in batches)
        return {"loss": total / sum(map(supervised_tokens, batches))}

    def _pretrained(self, **options: Any) -> Any:
        model = self.model_class.from_pretrained(self.setting.model, dtype=torch.float32, **options)
        return model.to(self.device)

    def _row(self, prompt: str, response: str) -> Tokens:
        return self.encoder.pair(prompt, response)

    def _encoded(self, pairs: Pairs) -> list[Tokens]:
        rows = (self._row(*pair) for pair in dict.fromkeys(pairs))
        short = [row for row in rows if len(row["input_ids"]) <= self.setting.longest]
        return random.Random(0).sample(short, len(short))


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").rstrip("\n").split("\n")


class Gsm8k(Task):
    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        def pairs(name: str) -> Pairs:
            for row in map(json.loads, _lines(data / "gsm8k" / name)):
                yield f"{row['question']}\n", re.sub("<<.*?>>", "", row["answer"])  # the calculator's notes

        return pairs("train.jsonl"), pairs("test.jsonl")


class Nl2Bash(Task):
    """The corpus has no split, so a tenth of its commands, with all their descriptions, is the test."""

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        descriptions, commands = (_lines(data / "nl2bash" / name) for name in ("all.nl", "all.cm"))
        tested = set(sorted(set(commands))[::10])
        pairs = [(f"{text}\n", command) for text, command in zip(descriptions, commands, strict=True)]
        return [p for p in pairs if p[1] not in tested], [p for p in pairs if p[1] in tested]


class Utility(Nl2Bash):
    """Classification by a causal model: the answer is the command's first word."""

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        def first_words(pairs: Pairs) -> Pairs:
            return [(text, word) for text, command in pairs if (word := command.split()[0]).isalpha()]

        train, test = super().read(data)
        return first_words(train), first_words(test)


class E2e(Task):
    """The dev file has more rows than a run reads, so it serves for training."""

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        def pairs(name: str) -> Pairs:
            return [(f"{row['mr']}\n", row["ref"]) for row in csv.DictReader(_lines(data / "e2e" / name))]

        return pairs("devset.csv"), pairs("testset_w_refs.csv")


class Notes(Task):
    """Generated from model-written templates. The prompt decides every token, so the loss can reach zero."""

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        pairs = [(f"{row['note']}\n", row["record"]) for row in delivery_notes(600)]
        return pairs[:500], pairs[500:]


def _cola_pairs(path: Path) -> Pairs:
    rows = csv.reader(_lines(path), delimiter="\t", quoting=csv.QUOTE_NONE)
    return [(text, Cola.LABELS[int(label)]) for _, label, _, text in rows]


class Cola(Task):
    """GLUE publishes no test labels, so the dev file is the test."""

    model_class = AutoModelForSeq2SeqLM
    PROMPT = "classify the grammaticality of the text: {}\nresult: "
    LABELS = ("unacceptable", "acceptable")

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        def pairs(name: str) -> Pairs:
            return [(self.PROMPT.format(text), label) for text, label in _cola_pairs(data / "cola" / name)]

        return pairs("train.tsv"), pairs("dev.tsv")

    def speed_up(self, model: Any) -> None:
        if model.device.type == "cpu":
            skip_zeros(model)
            project_queries_only(model)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return cross_entropy(packed_logits(model, batch), batch["labels"])

    def score(self, model: Any, batches: list[Batch]) -> dict[str, float]:
        first_tokens = [self.encoder.pair("", label)["labels"][0] for label in self.LABELS]
        total, right = 0.0, []
        for batch in batches:
            logits = packed_logits(model, batch)
            total += float(cross_entropy(logits, batch["labels"])) * supervised_tokens(batch)
            says_acceptable = logits[:, 0, first_tokens].argmax(1) == 1
            right += (says_acceptable == (batch["labels"][:, 0] == first_tokens[1])).tolist()
        return {
            "loss": total / sum(map(supervised_tokens, batches)),
            "accuracy": 100 * sum(right) / len(right),
        }


class Classifier(Task):
    """An encoder with a new head, which starts random and trains whole. A response is one of `classes`."""

    model_class = AutoModelForSequenceClassification
    classes: list[str]

    def batches(self, rows: list[Tokens]) -> list[Batch]:
        return [batch | {"labels": batch["labels"][:, 0]} for batch in super().batches(rows)]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch).loss

    def score(self, model: Any, batches: list[Batch]) -> dict[str, float]:
        logits = torch.cat([model(**batch).logits for batch in batches])
        labels = torch.cat([batch["labels"] for batch in batches])
        return {
            "loss": float(torch.nn.functional.cross_entropy(logits, labels)),
            "accuracy": 100 * float((logits.argmax(1) == labels).float().mean()),
        }

    def _pretrained(self, **options: Any) -> Any:
        return super()._pretrained(num_labels=len(self.classes), **options)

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
        return _cola_pairs(data / "cola" / "train.tsv"), _cola_pairs(data / "cola" / "dev.tsv")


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


TASKS: dict[str, type[Task]] = {
    "gsm8k": Gsm8k,
    "nl2bash": Nl2Bash,
    "utility": Utility,
    "e2e": E2e,
    "cola": Cola,
    "notes": Notes,
    "utility-head": UtilityHead,
    "cola-head": ColaHead,
    "rating-head": RatingHead,
}
