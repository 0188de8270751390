"""Noticing a schedule that is out of step with its optimizer. The run would go on at the wrong rate."""

import math
from collections import deque
from itertools import pairwise
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from loraga.errors import warn
from loraga.optim.timing import WARMUP

# By then another schedule's linear warm-up is above our first rate, even if it lasts the whole run.
# A run that resumes at that rate in its decay has fewer steps left.
PATIENCE = round(1 / WARMUP) + 2
# A resumed run's schedule jumps once, and so does one whose gradient scaler skips a step.
JUMPS_IN_A_ROW = 4
MOST_ABOVE_THE_PEAK = 2


class ScheduleChecks:
    """A hook for after the optimizer's step. Each fault is named once."""

    def __init__(self, schedule: LambdaLR, steps: int) -> None:
        self._schedule, self._steps = schedule, steps
        self._first, self._peak = schedule.get_last_lr()[0], schedule.base_lrs[0]
        self._early_rates: list[float] = []
        self._positions: deque[int] = deque(maxlen=JUMPS_IN_A_ROW + 1)
        self._open = [self._stays_at_the_first_rate, self._runs_ahead, self._has_ended, self._outruns_a]

    def __call__(self, *_: Any) -> None:
        for check in list(self._open):
            if message := check():
                self._open.remove(check)
                warn(message)

    def _stays_at_the_first_rate(self) -> str | None:
        """So it does if it is not stepped, or if one of torch's takes its place and starts from that rate."""
        rates, patience = self._early_rates, min(self._steps, PATIENCE)
        if len(rates) == patience or self._steps == 1 or self._first >= self._peak:
            return None
        rates.append(float(self._schedule.optimizer.param_groups[0]["lr"]))
        if len(rates) < patience or not math.isclose(max(rates), self._first):
            return None
        return (
            f"After {patience} steps the rate has not passed the warm-up's first, {self._first:.2g}, and its "
            f"peak is {self._peak:.2g}. Step create_optimizer's schedule after each step of the optimizer. "
            "To use another schedule or none, first set each group's lr to its initial_lr."
        )

    def _runs_ahead(self) -> str | None:
        self._positions.append(self._schedule.last_epoch)
        jumps = [after - before for before, after in pairwise(self._positions)]
        if len(jumps) < JUMPS_IN_A_ROW or min(jumps) < 2:
            return None
        return (
            f"The schedule takes {min(jumps)} steps for each of the optimizer's, and the recipe needs one. "
            "Under gradient accumulation, step both together. accelerate steps a prepared schedule once for "
            "each process: make the Accelerator with step_scheduler_with_optimizer=False, and step the "
            "schedule when accelerator.sync_gradients is true. Give create_optimizer the steps that one "
            "process takes."
        )

    def _outruns_a(self) -> str | None:
        """A's rate is a multiple of B's that was worked out for the peak."""
        group = self._schedule.optimizer.param_groups[0]
        rate, rise = float(group["lr"]), group.get("rise", 1)
        peak = self._schedule.base_lrs[0]  # a checkpoint may have brought its own
        if group.get("pace", 1) <= rise or rate <= MOST_ABOVE_THE_PEAK * peak * rise:
            return None
        return (
            f"The rate is {rate:.2g}, above the peak of {peak:.2g} that create_optimizer knew of, and "
            f"A's is {group['pace'] / rise:.2g} times higher still. Give your peak to create_optimizer as lr."
        )

    def _has_ended(self) -> str | None:
        if self._schedule.last_epoch < self._steps or self._schedule.optimizer.param_groups[0]["lr"]:
            return None
        return (
            f"The schedule ended after its {self._steps} steps, so the rate is now zero and the model learns "
            "nothing more. Give create_optimizer the steps of the whole run, over all its epochs."
        )
