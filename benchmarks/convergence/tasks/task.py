"""What every task has: rows, a model, a loss and a score."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)

from benchmarks.convergence.quick import LastBlocks
from benchmarks.convergence.study import Setting
from benchmarks.workloads import Batch
from loraga.data.encoding import Encoder, Tokens
from loraga.statistics.batches import IGNORED_LABEL, moved

Pairs = Iterable[tuple[str, str]]


def supervised_tokens(batch: Batch) -> int:
    return int((batch.get("labels", batch.get("start_positions")) != IGNORED_LABEL).sum())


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
