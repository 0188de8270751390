"""What the tasks on text share."""

import random
from abc import abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.convergence.quick import LastBlocks
from benchmarks.convergence.study import Setting
from benchmarks.convergence.tasks.task import Task, cross_entropy
from benchmarks.workloads import Batch
from loraga.data.encoding import Encoder, Tokens
from loraga.statistics.batches import IGNORED_LABEL, moved

Pairs = Iterable[tuple[str, str]]


class TextTask(Task):
    """Prompts and responses, by default for a causal model."""

    model_class: Any = AutoModelForCausalLM

    def __init__(self, setting: Setting, data: Path, device: str = "cpu") -> None:
        self.setting = setting
        tokenizer = AutoTokenizer.from_pretrained(setting.model)
        self.encoder = Encoder(tokenizer, 1024, self.model_class is AutoModelForSeq2SeqLM)
        train, test = (self._encoded(pairs) for pairs in self.read(data))
        super().__init__(setting, device, train, test)
        self._quick = None
        if setting.last_blocks:
            sequences = self._sequences(train + self.test)
            self._quick = LastBlocks(self._pretrained(), setting.last_blocks, sequences)

    @abstractmethod
    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        """For training and for the test."""

    def model(self) -> Any:
        return self._quick.model() if self._quick else self._pretrained()

    def batches(self, rows: list[Tokens]) -> list[Batch]:
        """Each has rows of about the same length."""
        by_length = sorted(rows, key=lambda row: len(row["input_ids"]))
        return list(map(self._ready, self.encoder.batches(by_length, self.setting.micro_batch)))

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The head is large, so it is run on the supervised tokens alone."""
        inputs = {key: tensor[:, :-1] for key, tensor in batch.items() if key != "labels"}
        hidden = model.get_decoder()(**inputs, use_cache=False).last_hidden_state
        labels = batch["labels"][:, 1:]
        supervised = labels != IGNORED_LABEL
        return cross_entropy(model.get_output_embeddings()(hidden[supervised]), labels[supervised])

    def _ready(self, batch: Batch) -> Batch:
        on_device = moved(batch, torch.device(self.device))
        return self._quick.batch(on_device) if self._quick else on_device

    def _sequences(self, rows: list[Any]) -> list[Tokens]:
        return rows

    def _row(self, prompt: str, response: str) -> Tokens:
        return self.encoder.pair(prompt, response)

    def _encoded(self, pairs: Pairs) -> list[Tokens]:
        rows = (self._row(*pair) for pair in dict.fromkeys(pairs))
        short = [row for row in rows if len(row["input_ids"]) <= self.setting.longest]
        return random.Random(0).sample(short, len(short))
