"""One JSON file for each finished run, and the search that decides which runs there are."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.convergence.study import Arm, Run, Setting

Record = dict[str, Any]
# The best rate sits just under a cliff, so a ladder of doublings would short-change the baselines.
RUNGS_IN_A_DECADE = 6
MOST_RATES = 12


class Missing(Exception):
    """A run has no record, and there is no runner to make one."""


def folder_of(config: Path) -> Path:
    return Path(__file__).parents[1] / "records" / config.stem


def rung(lr: float, above: int = 0) -> float:
    """The ladder's nearest rate, or one that is so many rungs higher."""
    position = round(math.log10(lr) * RUNGS_IN_A_DECADE) + above
    return float(f"{10 ** (position / RUNGS_IN_A_DECADE):.2g}")


def tuning_loss(record: Record) -> float:
    return math.inf if record["tune"]["loss"] is None else record["tune"]["loss"]


class Records:
    """A study that is started again runs only what is missing."""

    def __init__(self, folder: Path, runner: Callable[[Run], Record] | None = None) -> None:
        self._folder, self._runner = folder, runner

    def of(self, arm: Arm, run: Run) -> Record:
        rate = f".lr{run.lr:g}" if run.lr else ""
        betas = ".betas{}-{}".format(*run.betas) if run.betas else ""
        path = self._folder / f"{arm.name}{rate}{betas}.seed{run.seed}.json"
        if not path.exists():
            if self._runner is None:
                raise Missing(path.name)
            text = json.dumps({"run": asdict(run)} | self._runner(run))
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_text(text + "\n", encoding="utf-8")
            partial.replace(path)
        record = json.loads(path.read_text(encoding="utf-8"))
        if Run(**record["run"] | {"setting": Setting(**record["run"]["setting"])}) != run:
            raise SystemExit(f"{path} was made with other settings. Delete it, or rename the arm.")
        return record

    def search(self, arm: Arm) -> list[Record]:
        """Seed 0's runs, best first. The best has a worse rate on each side, and worse betas at its rate."""
        if arm.lr is None:
            return [self.of(arm, arm.run(None, arm.betas[0]))]
        tried: dict[tuple[float, int], Record] = {}
        lr, pair = rung(arm.lr), 0
        while True:
            near = [(rung(lr, above), pair) for above in (0, 1, -1)] + [
                (lr, i) for i in range(len(arm.betas))
            ]
            if not (untried := [point for point in near if point not in tried]):
                return [tried[point] for point in sorted(tried, key=lambda p: (tuning_loss(tried[p]), p))]
            if len({rate for rate, _ in tried}) > MOST_RATES:
                raise SystemExit(f"{MOST_RATES} rates do not bracket {arm.name}'s best. Start from another.")
            tried[untried[0]] = self.of(arm, arm.run(untried[0][0], arm.betas[untried[0][1]]))
            lr, pair = min(tried, key=lambda point: (tuning_loss(tried[point]), point))

    def seeds(self, arm: Arm) -> list[Record]:
        best = self.search(arm)[0]["run"]
        return [self.of(arm, arm.run(best["lr"], best["betas"], seed)) for seed in arm.seeds]
