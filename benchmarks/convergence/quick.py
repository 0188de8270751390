"""The quick setting, for searches and side results: a Llama's last blocks, on what the others hand them.

The frozen blocks run once for each row, and the head keeps only the tokens that occur. So its losses
compare with each other, and not with the whole model's.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.workloads import Batch
from loraga.data.encoding import Tokens
from loraga.statistics.batches import IGNORED_LABEL


class LastBlocks:
    def __init__(self, model: Any, count: int, rows: list[Tokens]) -> None:
        self._front, self._back = copy.deepcopy(model.model).eval(), model
        self._front.layers, self._front.norm = self._front.layers[:-count], nn.Identity()
        self._tokens = torch.tensor(
            sorted({label for row in rows for label in row["labels"]} - {IGNORED_LABEL})
        )
        head = nn.Linear(model.config.hidden_size, len(self._tokens), bias=False)
        head.weight.data = model.lm_head.weight.data[self._tokens]
        model.lm_head, model.model.embed_tokens = head, nn.Embedding(1, model.config.hidden_size)
        model.model.layers = model.model.layers[-count:]
        self._handed_on: dict[tuple[int, ...], Tensor] = {}

    def model(self) -> Any:
        return copy.deepcopy(self._back)

    @torch.no_grad()
    def batch(self, batch: Batch) -> Batch:
        ids, mask, labels = (batch[key] for key in ("input_ids", "attention_mask", "labels"))
        rows = [tuple(row[real.bool()].tolist()) for row, real in zip(ids, mask, strict=True)]
        if new := [number for number, row in enumerate(rows) if row not in self._handed_on]:
            hidden = self._front(ids[new], mask[new], use_cache=False).last_hidden_state
            self._handed_on |= {rows[n]: each[: len(rows[n])] for n, each in zip(new, hidden, strict=True)}
        positions = torch.searchsorted(self._tokens.to(labels.device), labels)
        return {
            "inputs_embeds": pad_sequence([self._handed_on[row] for row in rows], batch_first=True),
            "attention_mask": mask,
            "labels": positions.masked_fill(labels == IGNORED_LABEL, IGNORED_LABEL),
        }
