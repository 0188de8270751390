"""One run: initialise, train with AdamW on a cosine schedule, and score along the way."""

import copy
import math
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from transformers import get_cosine_schedule_with_warmup

from benchmarks.convergence.methods import METHODS
from benchmarks.convergence.study import Run
from benchmarks.convergence.tasks import Task, supervised_tokens
from benchmarks.workloads import Batch
from loraga.cli.encoding import Tokens


class Runner:
    def __init__(self, task: Task, device: str) -> None:
        self._task, self._device = task, device
        self._initialised: tuple[Run, Any, dict[str, float]] | None = None

    def __call__(self, run: Run) -> dict[str, Any]:
        """The init's cost, and a curve whose seconds count training alone."""
        recipe = run.recipe
        train, held_out = self._task.train, self._task.test[: recipe.test_rows]
        if run.split == "tune":
            train, held_out = train[: -recipe.tune_rows], train[-recipe.tune_rows :]
        shuffled = random.Random(run.seed).sample(train, len(train))
        model, cost = self._fresh_model(run, train if recipe.init_in_file_order else shuffled)
        self._task.speed_up(model)

        groups = [shuffled[at : at + recipe.batch_size] for at in range(0, len(train), recipe.batch_size)]
        groups = groups[: recipe.steps]
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, run.lr, weight_decay=0, fused=True)
        schedule = get_cosine_schedule_with_warmup(
            optimizer, math.ceil(recipe.warmup * len(groups)), len(groups)
        )
        torch.manual_seed(run.seed)
        curve, seconds = [], 0.0
        for step, rows in enumerate(groups, 1):
            started = self._clock()
            self.backward(model.train(), self._micro_batches(rows, run))
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            seconds += self._clock() - started
            if step == len(groups) or (recipe.score_every and step % recipe.score_every == 0):
                with torch.no_grad():
                    score = self._task.score(model.eval(), self._micro_batches(held_out, run))
                curve.append({"step": step, "seconds": round(seconds, 1)} | _rounded(score))
        return cost | {"curve": curve}

    def backward(self, model: Any, batches: list[Batch]) -> None:
        tokens = sum(map(supervised_tokens, batches))
        for batch in batches:
            (self._task.loss(model, batch) * supervised_tokens(batch) / tokens).backward()

    def _micro_batches(self, rows: list[Tokens], run: Run) -> list[Batch]:
        by_length = sorted(rows, key=lambda row: len(row["input_ids"]))
        return self._task.batches(by_length, run.recipe.micro_batch, self._device)

    def _fresh_model(self, run: Run, rows: list[Tokens]) -> tuple[Any, dict[str, float]]:
        """The runs of one search differ only in their rate, so they share an init."""
        key = replace(run, lr=0)
        if self._initialised is None or self._initialised[0] != key:
            self._initialised = None
            model = self._task.model_class.from_pretrained(run.recipe.model, dtype=torch.float32)
            model.to(self._device).train()
            cost: dict[str, float] = {"init_rows": 0}

            def single_rows() -> Iterator[Batch]:
                for row in rows:
                    cost["init_rows"] += 1
                    yield from self._task.batches([row], 1, self._device)

            torch.manual_seed(run.seed)
            started = self._clock()
            model = METHODS[run.method](model, run, single_rows(), self._task.loss)
            self._initialised = key, model, cost | {"init_seconds": round(self._clock() - started, 1)}
        return copy.deepcopy(self._initialised[1]), self._initialised[2]

    def _clock(self) -> float:
        """On a CPU, the process's own time: runs share the machine, and waiting for it should not count."""
        if self._device == "cpu":
            return time.process_time()
        torch.accelerator.synchronize(self._device)
        return time.perf_counter()


def _rounded(score: dict[str, float]) -> dict[str, float | None]:
    """A run that diverged gets None, since JSON has no NaN."""
    return {name: round(value, 5) if math.isfinite(value) else None for name, value in score.items()}
