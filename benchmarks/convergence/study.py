"""A study's config file: one setting, and the arms that are compared under it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml


@dataclass(frozen=True, kw_only=True)
class Setting:
    task: str
    model: str
    batch_size: int
    micro_batch: int  # rows in one pass. It saves padding, and does not change the gradient
    steps: int
    tune_rows: int  # held out from the training file; rates and betas are chosen on these
    test_rows: int
    longest: int  # rows of more tokens are left out
    epochs: int = 1  # the steps are shared among them
    dtype: str = "float32"  # of the base. PEFT keeps the factors in fp32
    last_blocks: int | None = None  # the quick setting: see `quick.py`


@dataclass(frozen=True, kw_only=True)
class Run:
    """Everything that decides one result. Where `lr` or `betas` is None, loraga chooses."""

    setting: Setting
    method: str
    lora: dict[str, Any]
    options: dict[str, Any]
    lr: float | None
    betas: list[float] | None
    seed: int


@dataclass(frozen=True, kw_only=True)
class Arm:
    name: str
    setting: Setting
    method: str
    lora: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    lr: float | None = None  # where the search starts; with None there is no search
    betas: list[Any] = field(default_factory=lambda: [None])  # the pairs to try
    seeds: list[int] = field(default_factory=lambda: [0])

    def run(self, lr: float | None, betas: list[float] | None, seed: int = 0) -> Run:
        return Run(
            setting=self.setting,
            method=self.method,
            lora=self.lora,
            options=self.options,
            lr=lr,
            betas=betas,
            seed=seed,
        )


def read_arms(path: Path) -> dict[str, Arm]:
    """An arm's own `setting` and `lora` entries override the study's."""
    study = yaml.safe_load(path.read_text(encoding="utf-8"))
    setting, arms = Setting(**study["setting"]), {}
    for name, arm in study["arms"].items():
        own = {
            "setting": replace(setting, **arm.get("setting", {})),
            "lora": study["lora"] | arm.get("lora", {}),
        }
        own["lr"] = arm.get("lr") and float(arm["lr"])  # YAML reads 1e-3 as text
        arms[name] = Arm(name=name, **arm | own)
    return arms
