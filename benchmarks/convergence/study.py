"""A study's config file: one recipe, and the arms that are compared under it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml


@dataclass(frozen=True, kw_only=True)
class Recipe:
    task: str
    model: str
    batch_size: int
    micro_batch: int  # rows in one pass. It saves padding, and does not change the gradient
    warmup: float
    tune_rows: int  # held out from the end of the training file while a rate is searched for
    score_every: int | None = None  # steps between scores on the test file; by default only at the end
    steps: int | None = None  # by default one epoch
    test_rows: int | None = None  # from the start of the test file; by default all
    init_in_file_order: bool = False  # otherwise the init sees the rows that the run trains on first


@dataclass(frozen=True, kw_only=True)
class Run:
    """Everything that decides one result."""

    recipe: Recipe
    method: str
    lora: dict[str, Any]
    init: dict[str, Any]
    split: str  # "tune" or "test"
    lr: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class Arm:
    name: str
    recipe: Recipe
    method: str
    lora: dict[str, Any]
    lr: float  # where the search starts
    search: bool = True
    search_on_test: bool = False  # on the first seed's test runs: one run fewer, and it flatters the arm
    init: dict[str, Any] = field(default_factory=dict)
    seeds: list[int] = field(default_factory=list)  # of the runs that are scored on the test file

    def run(self, split: str, lr: float, seed: int = 0) -> Run:
        recipe = self.recipe if split == "test" else replace(self.recipe, test_rows=None, score_every=None)
        return Run(
            recipe=recipe, method=self.method, lora=self.lora, init=self.init, split=split, lr=lr, seed=seed
        )

    def trial(self, lr: float) -> Run:
        return self.run("test", lr, self.seeds[0]) if self.search_on_test else self.run("tune", lr)


def read_arms(path: Path) -> dict[str, Arm]:
    """An arm's own `recipe` and `lora` entries override the study's."""
    study = yaml.safe_load(path.read_text(encoding="utf-8"))
    arms = {}
    for name, arm in study["arms"].items():
        recipe, lora = (study[key] | arm.pop(key, {}) for key in ("recipe", "lora"))
        arms[name] = Arm(name=name, recipe=Recipe(**recipe), lora=lora, lr=float(arm.pop("lr")), **arm)
    return arms
