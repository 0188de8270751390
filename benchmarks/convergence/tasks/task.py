"""What every task has: rows, a model, a loss and a score."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from benchmarks.convergence.study import Setting
from benchmarks.workloads import Batch
from loraga.statistics.batches import IGNORED_LABEL


def supervised_tokens(batch: Batch) -> int:
    labels = next(batch[name] for name in ("labels", "start_positions", "matches") if name in batch)
    if isinstance(labels, list):  # a detector's, by picture
        return sum(len(each["boxes"]) for each in labels)
    return int((labels != IGNORED_LABEL).sum())


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def classifier_score(model: Any, batches: list[Batch]) -> dict[str, float]:
    logits = torch.cat([model(**batch).logits for batch in batches])
    labels = torch.cat([batch["labels"] for batch in batches])
    return {
        "loss": float(cross_entropy(logits, labels)),
        "accuracy": 100 * float((logits.argmax(1) == labels).float().mean()),
    }


class Task(ABC):
    """`train` and `tune` are cut from the same rows, and neither shares one with `test`."""

    model_class: Any

    def __init__(self, setting: Setting, device: str, train: list[Any], test: list[Any]) -> None:
        self.setting, self.device = setting, device
        self.tune, self.train = train[: setting.tune_rows], train[setting.tune_rows :]
        self.test = test[: setting.test_rows]

    def model(self) -> Any:
        return self._pretrained()

    @abstractmethod
    def batches(self, rows: list[Any]) -> list[Batch]:
        """Micro-batches, on the device."""

    def speed_up(self, model: Any) -> None:  # noqa: B027
        """Called after the init. The loss and the gradients must stay the same."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The mean over the supervised tokens."""

    def score(self, model: Any, batches: list[Batch]) -> dict[str, float]:
        total = sum(float(self.loss(model, batch)) * supervised_tokens(batch) for batch in batches)
        return {"loss": total / sum(map(supervised_tokens, batches))}

    def _parts(self, rows: list[Any]) -> list[list[Any]]:
        """The rows of each micro-batch."""
        size = self.setting.micro_batch
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _pretrained(self, **options: Any) -> Any:
        model = self.model_class.from_pretrained(self.setting.model, dtype=self.setting.dtype, **options)
        return model.to(self.device)
