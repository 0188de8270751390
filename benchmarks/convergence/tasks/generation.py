"""The tasks whose answer is text."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForSeq2SeqLM

from benchmarks.convergence.notes import delivery_notes
from benchmarks.convergence.t5.cross_attention import project_queries_only
from benchmarks.convergence.t5.packing import packed_logits
from benchmarks.convergence.t5.sparsity import skip_zeros
from benchmarks.convergence.tasks.task import cross_entropy, supervised_tokens
from benchmarks.convergence.tasks.text import Pairs, TextTask
from benchmarks.workloads import Batch


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").rstrip("\n").split("\n")


class Gsm8k(TextTask):
    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        def pairs(name: str) -> Pairs:
            for row in map(json.loads, _lines(data / "gsm8k" / name)):
                yield f"{row['question']}\n", re.sub("<<.*?>>", "", row["answer"])  # the calculator's notes

        return pairs("train.jsonl"), pairs("test.jsonl")


class Nl2Bash(TextTask):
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


class E2e(TextTask):
    """The dev file has more rows than a run reads, so it serves for training."""

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        def pairs(name: str) -> Pairs:
            return [(f"{row['mr']}\n", row["ref"]) for row in csv.DictReader(_lines(data / "e2e" / name))]

        return pairs("devset.csv"), pairs("testset_w_refs.csv")


class E2eSeq2Seq(E2e):
    model_class = AutoModelForSeq2SeqLM

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch, use_cache=False).loss


class Notes(TextTask):
    """Generated from model-written templates. The prompt decides every token, so the loss can reach zero."""

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        pairs = [(f"{row['note']}\n", row["record"]) for row in delivery_notes(600)]
        return pairs[:500], pairs[500:]


def cola_pairs(path: Path) -> Pairs:
    rows = csv.reader(_lines(path), delimiter="\t", quoting=csv.QUOTE_NONE)
    return [(text, Cola.LABELS[int(label)]) for _, label, _, text in rows]


class Cola(TextTask):
    """GLUE publishes no test labels, so the dev file is the test."""

    model_class = AutoModelForSeq2SeqLM
    PROMPT = "classify the grammaticality of the text: {}\nresult: "
    LABELS = ("unacceptable", "acceptable")

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        def pairs(name: str) -> Pairs:
            return [(self.PROMPT.format(text), label) for text, label in cola_pairs(data / "cola" / name)]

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
