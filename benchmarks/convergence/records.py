"""One JSON file for each finished run. A study that is started again runs only what is missing."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.convergence.study import Arm, Run

Record = dict[str, Any]
MOST_RATES = 10


class Missing(Exception):
    """A run has no record, and there is no runner to make one."""


def folder_of(config: Path) -> Path:
    return Path(__file__).parents[1] / "records" / config.stem


class Records:
    def __init__(self, folder: Path, runner: Callable[[Run], Record] | None = None) -> None:
        self._folder, self._runner = folder, runner

    def of(self, arm: Arm, run: Run) -> Record:
        path = self._folder / f"{arm.name}.{run.split}.lr{run.lr:.3g}.seed{run.seed}.json"
        if not path.exists():
            if self._runner is None:
                raise Missing(path.name)
            text = json.dumps({"run": asdict(run)} | self._runner(run))
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text(text + "\n", encoding="utf-8")
            partial.replace(path)
        record = json.loads(path.read_text(encoding="utf-8"))
        if _deciding(record["run"]) != _deciding(asdict(run)):
            raise SystemExit(f"{path} was made with other settings. Delete it, or rename the arm.")
        return record

    def grid(self, arm: Arm) -> dict[float, float]:
        """Tuning errors by rate. Rates are halved and doubled until the best has a worse one on each side."""
        errors: dict[float, float] = {}
        best = arm.lr
        while untried := [lr for lr in (best, best * 2, best / 2) if lr not in errors]:
            if len(errors) == MOST_RATES:
                raise SystemExit(
                    f"{MOST_RATES} rates do not bracket {arm.name}'s best. Start from another lr."
                )
            errors[untried[0]] = error(self.of(arm, arm.trial(untried[0]))["curve"][-1])
            best = min(errors, key=lambda lr: (errors[lr], lr))
        return dict(sorted(errors.items()))

    def rate(self, arm: Arm) -> float:
        if not arm.search:
            return arm.lr
        errors = self.grid(arm)
        return min(errors, key=errors.__getitem__)

    def tests(self, arm: Arm) -> list[Record]:
        lr = self.rate(arm)
        return [self.of(arm, arm.run("test", lr, seed)) for seed in arm.seeds]


def _deciding(run: Record) -> Record:
    """How a batch is split, and how often a run is scored, do not change what is trained."""
    return run | {"recipe": run["recipe"] | {"micro_batch": None, "score_every": None}}


def error(point: Record) -> float:
    """What the search minimises: the share of wrong answers where a task has one, and otherwise the loss."""
    if point["loss"] is None:
        return math.inf
    return 100 - point["accuracy"] if "accuracy" in point else point["loss"]
