"""Each task's rows, loss and score."""

import csv
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.convergence.t5.cross_attention import project_queries_only
from benchmarks.convergence.t5.packing import packed_logits
from benchmarks.convergence.t5.sparsity import skip_zeros
from benchmarks.workloads import Batch, read_gsm8k
from loraga.cli.encoding import Encoder, Tokens
from loraga.gradient.batches import IGNORED_LABEL, moved


def supervised_tokens(batch: Batch) -> int:
    return int((batch["labels"] != IGNORED_LABEL).sum())


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


class Task(ABC):
    model_class: Any
    encoder: Encoder
    train: list[Tokens]
    test: list[Tokens]

    def batches(self, rows: list[Tokens], size: int, device: str) -> list[Batch]:
        return [moved(batch, torch.device(device)) for batch in self.encoder.batches(rows, size)]

    def speed_up(self, model: Any) -> None:  # noqa: B027
        """Called after the init. The loss and the gradients must stay the same."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The mean over the batch's supervised tokens."""

    def score(self, model: Any, batches: list[Batch]) -> dict[str, float]:
        total = sum(float(self.loss(model, batch)) * supervised_tokens(batch) for batch in batches)
        return {"loss": total / sum(map(supervised_tokens, batches))}


class Gsm8k(Task):
    model_class = AutoModelForCausalLM

    def __init__(self, model: str, data: Path) -> None:
        self.encoder = Encoder(AutoTokenizer.from_pretrained(model), max_length=1024)
        self.train, self.test = (
            list(read_gsm8k(data / "gsm8k" / name, self.encoder)) for name in ("train.jsonl", "test.jsonl")
        )

    def loss(self, model: Any, batch: Batch) -> Tensor:
        # The head is a fifth of SmolLM2, so it is not run on the questions.
        first = int((batch["labels"] != IGNORED_LABEL).any(0).nonzero()[0])
        labels = batch["labels"][:, first:]
        inputs = {key: batch[key][:, :-1] for key in ("input_ids", "attention_mask")}
        logits = model(**inputs, logits_to_keep=labels.shape[1], use_cache=False).logits
        return cross_entropy(logits, labels)


class Cola(Task):
    """GLUE publishes no test labels, so the dev file is the test."""

    model_class = AutoModelForSeq2SeqLM
    PROMPT = "classify the grammaticality of the text: {}\nresult: "
    LABELS = ("unacceptable", "acceptable")

    def __init__(self, model: str, data: Path) -> None:
        self.encoder = Encoder(AutoTokenizer.from_pretrained(model), max_length=128, encoder_decoder=True)
        self.train, self.test = (self._read(data / "cola" / name) for name in ("train.tsv", "dev.tsv"))
        self._first_tokens = [self.encoder.pair("", label)["labels"][0] for label in self.LABELS]

    def speed_up(self, model: Any) -> None:
        if model.device.type == "cpu":
            skip_zeros(model)
            project_queries_only(model)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return cross_entropy(packed_logits(model, batch), batch["labels"])

    def score(self, model: Any, batches: list[Batch]) -> dict[str, float]:
        total, right = 0.0, []
        for batch in batches:
            logits = packed_logits(model, batch)
            total += float(cross_entropy(logits, batch["labels"])) * supervised_tokens(batch)
            says_acceptable = logits[:, 0, self._first_tokens].argmax(1) == 1
            right += (says_acceptable == (batch["labels"][:, 0] == self._first_tokens[1])).tolist()
        return {
            "loss": total / sum(map(supervised_tokens, batches)),
            "accuracy": 100 * sum(right) / len(right),
        }

    def _read(self, path: Path) -> list[Tokens]:
        with path.open(encoding="utf-8", newline="") as file:
            return [
                self.encoder.pair(self.PROMPT.format(sentence), self.LABELS[int(label)])
                for _, label, _, sentence in csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            ]


TASKS = {"gsm8k": Gsm8k, "cola": Cola}
