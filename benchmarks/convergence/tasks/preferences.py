"""Learning from pairs of answers: a description's own command, against another that uses the same utility."""

import random
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForSequenceClassification

from benchmarks.convergence.study import Setting
from benchmarks.convergence.tasks.generation import Nl2Bash
from benchmarks.workloads import Batch
from loraga.data.encoding import Tokens
from loraga.statistics.batches import IGNORED_LABEL

BETA = 0.1  # TRL's default
INPUTS = {"input_ids", "inputs_embeds", "attention_mask"}


class Preferences(Nl2Bash):
    """As in TRL, a batch has the chosen answers and then the rejected ones, and no entry called `labels`."""

    def batches(self, rows: list[Any]) -> list[Batch]:
        parts = self._parts(sorted(rows, key=_length))
        return [self._batch(pairs) | {"matches": torch.arange(len(pairs))} for pairs in parts]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        chosen, rejected = self._rewards(model, batch).chunk(2)
        return -logsigmoid(chosen - rejected).mean()

    @abstractmethod
    def _rewards(self, model: Any, batch: Batch) -> Tensor: ...

    @abstractmethod
    def _batch(self, pairs: list[tuple[Tokens, Tokens]]) -> Batch: ...

    def _sequences(self, rows: list[Any]) -> list[Tokens]:
        return [pair[side] for side in (0, 1) for pair in rows]

    def _encoded(self, pairs: Any) -> list[Any]:
        rows = [(self._row(text, own), self._row(text, other)) for text, own, other in _with_rivals(pairs)]
        short = [row for row in rows if _length(row) <= self.setting.longest]
        return random.Random(0).sample(short, len(short))


class Dpo(Preferences):
    def __init__(self, setting: Setting, data: Path, device: str = "cpu") -> None:
        super().__init__(setting, data, device)
        self._reference = self.model().eval()
        self._known: dict[str, Tensor] = {}  # every run of a seed has the same batches

    def _rewards(self, model: Any, batch: Batch) -> Tensor:
        return BETA * (_log_likelihoods(model, batch) - batch["reference"])

    def _batch(self, pairs: list[tuple[Tokens, Tokens]]) -> Batch:
        batch, key = self._ready(self.encoder.collate(self._sequences(pairs))), repr(pairs)
        batch["answers"] = batch.pop("labels")
        if key not in self._known:
            with torch.no_grad():
                self._known[key] = _log_likelihoods(self._reference, batch)
        return batch | {"reference": self._known[key]}


class Reranking(Preferences):
    """A reward model's loss, on an encoder that reads both texts and whose head is already trained."""

    model_class = AutoModelForSequenceClassification

    def _rewards(self, model: Any, batch: Batch) -> Tensor:
        return model(**{name: batch[name] for name in batch.keys() - {"matches"}}).logits[:, 0]

    def _batch(self, pairs: list[tuple[Tokens, Tokens]]) -> Batch:
        return self._ready(dict(self.encoder.tokenizer.pad(self._sequences(pairs), return_tensors="pt")))

    def _row(self, text: str, command: str) -> Tokens:
        return dict(self.encoder.tokenizer(text, command))


def _length(pair: tuple[Tokens, Tokens]) -> int:
    return max(len(row["input_ids"]) for row in pair)


def _with_rivals(pairs: list[tuple[str, str]]) -> Iterator[tuple[str, str, str]]:
    by_utility, chance = defaultdict(list), random.Random(0)
    for _, command in pairs:
        by_utility[command.split()[0]].append(command)
    for text, command in dict.fromkeys(pairs):
        if (rival := chance.choice(by_utility[command.split()[0]])) != command:
            yield text, command, rival


def _log_likelihoods(model: Any, batch: Batch) -> Tensor:
    inputs = {name: batch[name][:, :-1] for name in batch.keys() & INPUTS}
    hidden = model.get_decoder()(**inputs, use_cache=False).last_hidden_state
    answers = batch["answers"][:, 1:]
    counted = answers != IGNORED_LABEL
    losses = cross_entropy(model.get_output_embeddings()(hidden[counted]), answers[counted], reduction="none")
    return -losses.new_zeros(len(answers)).index_add(0, counted.nonzero()[:, 0], losses)
