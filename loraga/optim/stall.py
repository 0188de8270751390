"""Noticing a run that never leaves the warm-up's first rate, which in a long run is far below the peak.

That happens if the schedule is not stepped, or if one of torch's takes its place and starts from that rate.
"""

import math
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from loraga.errors import warn
from loraga.optim.timing import WARMUP

# By then another schedule's linear warm-up is above our first rate, even if it lasts the whole run.
# A run that resumes at that rate in its decay has fewer steps left.
PATIENCE = round(1 / WARMUP) + 2


def watch(schedule: LambdaLR, steps: int) -> None:
    first, peak, patience = schedule.get_last_lr()[0], schedule.base_lrs[0], min(steps, PATIENCE)
    rates: list[float] = []

    def after_step(optimizer: Any, *_: Any) -> None:
        if len(rates) == patience:
            return
        rates.append(float(optimizer.param_groups[0]["lr"]))
        if len(rates) == patience and math.isclose(max(rates), first):
            warn(
                f"After {patience} steps the rate has not passed the warm-up's first, {first:.2g}, and its "
                f"peak is {peak:.2g}. Step create_optimizer's schedule after each step of the optimizer. To "
                "use another schedule or none, first set each group's lr to its initial_lr."
            )

    if steps > 1 and first < peak:
        schedule.optimizer.register_step_post_hook(after_step)
