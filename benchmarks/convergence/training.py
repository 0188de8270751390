"""One run: initialise, train, and score on the held-out rows and on the test."""

import math
import random
import time
from typing import Any

import torch

from benchmarks.convergence.methods import METHODS
from benchmarks.convergence.study import Run
from benchmarks.convergence.tasks.task import Task, supervised_tokens
from benchmarks.workloads import Batch, import_backends


class Runner:
    def __init__(self, task: Task) -> None:
        import_backends()
        self._task = task

    def __call__(self, run: Run) -> dict[str, Any]:
        task, steps = self._task, self.steps(run)
        torch.manual_seed(run.seed)  # for a new head
        model = task.model().train()
        torch.manual_seed(run.seed)
        started = self._clock()
        # An init sees the rows that the run trains on first, and no others.
        training = METHODS[run.method](model, run, (batch for step in steps for batch in step), task.loss)
        model, rate = training.model, training.optimizer.defaults["lr"]
        initialised = self._clock()

        task.speed_up(model)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        torch.manual_seed(run.seed)
        for batches in steps:
            self.backward(model.train(), batches)
            if training.clips:
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            training.optimizer.step()
            training.schedule.step()
            model.zero_grad()
        seconds = {"init": round(initialised - started, 1), "training": round(self._clock() - initialised, 1)}

        # The held-out rows choose the rate, which is done on seed 0.
        scored = {"tune": task.tune, "test": task.test} if run.seed == 0 else {"test": task.test}
        with torch.no_grad():
            scores = {name: task.score(model.eval(), task.batches(rows)) for name, rows in scored.items()}
        pace = round(training.optimizer.param_groups[0].get("pace", 1), 2)
        found = {"rate": float(f"{rate:.3g}"), "pace": pace, "seconds": seconds}
        return found | {name: _rounded(score) for name, score in scores.items()}

    def steps(self, run: Run) -> list[list[Batch]]:
        """Each step's micro-batches. No row comes twice in an epoch."""
        size, rows, shuffler = run.setting.batch_size, self._task.train, random.Random(run.seed)
        used = size * math.ceil(run.setting.steps / run.setting.epochs)
        if used > len(rows):
            raise SystemExit(f"{len(rows)} rows are too few for {run.setting.steps} steps.")
        rows = shuffler.sample(rows, len(rows))[:used]
        for _ in range(1, run.setting.epochs):
            rows += shuffler.sample(rows[:used], used)
        return [
            self._task.batches(rows[step * size : (step + 1) * size]) for step in range(run.setting.steps)
        ]

    def backward(self, model: Any, batches: list[Batch]) -> None:
        tokens = sum(map(supervised_tokens, batches))
        for batch in batches:
            (self._task.loss(model, batch) * supervised_tokens(batch) / tokens).backward()

    def _clock(self) -> float:
        """On a CPU, the process's own time: runs share the machine, and waiting for it should not count."""
        if self._task.device == "cpu":
            return time.process_time()
        torch.accelerator.synchronize(self._task.device)
        return time.perf_counter()


def _rounded(score: dict[str, float]) -> dict[str, float | None]:
    """A run that diverged gets None, since JSON has no NaN."""
    return {name: round(value, 5) if math.isfinite(value) else None for name, value in score.items()}
