"""Sentence embeddings, trained as sentence-transformers' ranking loss trains them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel

from benchmarks.convergence.tasks.generation import Nl2Bash
from benchmarks.convergence.tasks.task import cross_entropy
from benchmarks.convergence.tasks.text import Pairs
from benchmarks.workloads import Batch
from loraga.data.encoding import Tokens
from loraga.statistics.batches import moved

SCALE = 20  # of the cosines, as in that library


class Retrieval(Nl2Bash):
    """Finding a description's command among those of its batch. As in that library's batches, no entry is
    called `labels` or `attention_mask`."""

    model_class = AutoModel

    def read(self, data: Path) -> tuple[Pairs, Pairs]:
        """One description for each command, so that only one answer is right."""
        train, test = ({command: text for text, command in pairs} for pairs in super().read(data))
        return zip(train.values(), train, strict=True), zip(test.values(), test, strict=True)

    def batches(self, rows: list[Tokens]) -> list[Batch]:
        pad = self.encoder.tokenizer.pad
        batches: Any = (
            {name: pad({"input_ids": [row[name] for row in part]}, return_tensors="pt") for name in part[0]}
            | {"matches": torch.arange(len(part))}
            for part in self._parts(rows)
        )
        return [moved(batch, torch.device(self.device)) for batch in batches]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        descriptions, commands = (_embedded(model, batch[name]) for name in ("input_ids", "command"))
        return cross_entropy(SCALE * descriptions @ commands.T, batch["matches"])

    def _row(self, text: str, command: str) -> Tokens:
        ids = self.encoder.tokenizer([text, command], truncation=True, max_length=self.setting.longest)
        return dict(zip(("input_ids", "command"), ids["input_ids"], strict=True))


def _embedded(model: Any, texts: Any) -> Tensor:
    states = model(**texts).last_hidden_state * texts["attention_mask"][..., None]
    return torch.nn.functional.normalize(states.sum(1))
