"""Raising a chosen rate during the run, when the gradients show that it is too low.

The init sees how steep the loss is, but not how far the weights have to go. If a gradient still points the
way of the last ones, the steps between them were too short; near the best rate the two are unrelated.
The optimizer notes the rise in its group, and the schedule applies it, so logs show the true rate.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

Group = dict[str, Any]
# A well-chosen rate stays near or under this. A lower limit gained nothing in the studies.
ENOUGH_AGREEMENT = 0.15
GAIN = 10  # times 1 - beta1, since a longer mean is slower to show that the rate has arrived
# Later on gradients may agree because the rate decays, or because the rows are known by heart.
SHARE_OF_THE_RUN = 0.25


def allow(group: Group, most: float) -> None:
    group["rise"], group["most_rise"] = 1.0, most


def is_open(group: Group, step: int) -> bool:
    """Whether the rate may rise after this step. The first has nothing to agree with."""
    has_room = group.get("rise", 1) < group.get("most_rise", 1)
    return has_room and 1 < step <= SHARE_OF_THE_RUN * group["steps"]


def agreements(gradient: Tensor, mean: Tensor, square: Tensor, group: Group, step: int) -> Tensor:
    """From Adam's moments before this step. A constant gradient gives 1, and noise 0 on average."""
    beta1, beta2 = group["betas"]
    energy = square.lerp(gradient.square(), 1 - beta2) / (1 - beta2**step)
    return gradient * mean / (1 - beta1 ** (step - 1)) / (energy + group["eps"] ** 2)


def note(group: Group, agreement: float) -> None:
    """The evidence is about the present rate, so one that is still warming up seldom raises the peak."""
    present = group["lr"] / group["initial_lr"]
    excess = min(agreement, 1) - ENOUGH_AGREEMENT
    wanted = present * math.exp(GAIN * (1 - group["betas"][0]) * excess)
    if wanted > group["rise"]:
        group["rise"] = min(wanted, group["most_rise"])


def follow(schedule: LambdaLR) -> LambdaLR:
    shares = enumerate(schedule.lr_lambdas)
    schedule.lr_lambdas = [partial(_raised, share, schedule.optimizer, index) for index, share in shares]
    return schedule


def _raised(share: Callable[[int], float], optimizer: Any, index: int, step: int) -> float:
    # By index, since loading a state replaces the groups.
    return share(step) * optimizer.param_groups[index].get("rise", 1)
