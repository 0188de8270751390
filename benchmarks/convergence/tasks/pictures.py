"""A vision model with a new head."""

import csv
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageClassification

from benchmarks.convergence.study import Setting
from benchmarks.convergence.tasks.task import Task, classifier_score
from benchmarks.workloads import Batch
from loraga.statistics.batches import moved

DARKEST, MEAN, SPREAD = 16, 0.45, 0.225  # the last two are ImageNet's


def read_digits(data: Path) -> list[list[int]]:
    """Handwritten digits of 8 x 8 pixels. A row ends with its label."""
    with (data / "digits" / "digits.csv").open(encoding="utf-8") as file:
        return [list(map(int, row)) for row in csv.reader(file)]


def enlarged(rows: Tensor, side: int) -> Tensor:
    return torch.nn.functional.interpolate(rows[:, :-1].view(-1, 1, 8, 8) / DARKEST, side, mode="bilinear")


def as_pixels(grey: Tensor) -> Tensor:
    return ((grey - MEAN) / SPREAD).repeat(1, 3, 1, 1)


def hold_norms(model: Any) -> Any:
    """BatchNorm stays in eval mode, as it was loaded."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            vars(module)["train"] = lambda mode=True: None
    return model


class Digits(Task):
    """One digit in a picture of `longest` pixels a side."""

    model_class = AutoModelForImageClassification

    def __init__(self, setting: Setting, data: Path, device: str = "cpu") -> None:
        rows = read_digits(data)
        train, test = rows[: -setting.test_rows], rows[-setting.test_rows :]
        random.Random(0).shuffle(train)
        super().__init__(setting, device, train, test)

    def batches(self, rows: list[Any]) -> list[Batch]:
        parts = torch.tensor(rows).split(self.setting.micro_batch)
        return [moved(self._batch(part), torch.device(self.device)) for part in parts]

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return model(**batch).loss

    def score(self, model: Any, batches: list[Batch]) -> dict[str, float]:
        return classifier_score(model, batches)

    def _batch(self, rows: Tensor) -> Batch:
        return {"pixel_values": as_pixels(enlarged(rows, self.setting.longest)), "labels": rows[:, -1]}

    def _pretrained(self, **options: Any) -> Any:
        return super()._pretrained(num_labels=10, ignore_mismatched_sizes=True, **options)


class DigitsWithHeldNorms(Digits):
    def _pretrained(self, **options: Any) -> Any:
        return hold_norms(super()._pretrained(**options))
