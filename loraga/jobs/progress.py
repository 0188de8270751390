"""A run's losses: as lines while it trains, and as a plot."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from loraga.errors import LoraGAError, import_extra, warn

Curve = dict[int, float]  # loss by step
SECONDS_BETWEEN_LINES = 30


@dataclass(frozen=True)
class Curves:
    training: Curve
    held_out: Curve

    @classmethod
    def of(cls, trainer: Any) -> "Curves":
        history = trainer.state.log_history
        return cls(
            *({log["step"]: log[key] for log in history if key in log} for key in ("loss", "eval_loss"))
        )


def peak_rate(optimizer: Any, args: Any) -> float:
    return max(group.get("initial_lr", args.learning_rate) for group in optimizer.param_groups)


class Lines(TrainerCallback):
    def __init__(self, training_rows: int, held_out_rows: int) -> None:
        self._rows, self._last_line = f"{training_rows} rows, with {held_out_rows} held out", time.monotonic()

    def on_train_begin(self, args: Any, state: Any, control: Any, *, optimizer: Any, **_: Any) -> None:
        peak = peak_rate(optimizer, args)
        if state.is_world_process_zero and state.global_step:
            print(f"Carrying on from step {state.global_step} of {state.max_steps}.", flush=True)
        elif state.is_world_process_zero:
            print(
                f"Training for {state.max_steps} steps at rate {peak:.2g}, on {self._rows}.",
                flush=True,
            )

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, float], **_: Any) -> None:
        is_due = "loss" in logs and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES
        if state.is_world_process_zero and (is_due or "eval_loss" in logs):
            name, key = ("training", "loss") if is_due else ("held-out", "eval_loss")
            print(f"step {state.global_step}: {name} loss {logs[key]:.4f}", flush=True)
            self._last_line = time.monotonic()


def plot(curves: dict[str, Curve], path: Path, label: str = "loss") -> bool:
    """Whether it could be drawn."""
    try:
        figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(6, 3.6), layout="constrained")
    except LoraGAError as error:
        warn(f"No plot is drawn. {error}")
        return False
    axes = figure.subplots()
    for name, curve in curves.items():
        if curve:
            axes.plot(list(curve), list(curve.values()), marker="o", markersize=3, label=name)
    axes.set(xlabel="training step", ylabel=label, yscale="log")
    # A log axis would write 3 as 3 × 10⁰.
    plain = "{x:g}"
    axes.yaxis.set_major_formatter(plain)
    if axes.get_ylim()[1] < 10 * axes.get_ylim()[0]:
        axes.yaxis.set_minor_formatter(plain)
    axes.legend()
    figure.savefig(path, dpi=120)
    return True
