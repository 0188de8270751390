"""Raising a chosen rate during the run, when the gradients show that it is too low.

The init sees how steep the loss is, but not how far the weights have to go. If a gradient still points the
way of the last ones, the steps between them were too short; near the best rate the two are unrelated.
The optimizer notes the rise in its group, and the schedule applies it, so logs show the true rate.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

Group = dict[str, Any]


class Rule(NamedTuple):
    least: float  # agreement that raises the rate
    most: float  # agreement that counts
    gain: float  # times 1 - beta1, since a longer mean is slower to show that the rate has arrived


# A well-chosen rate stays near or under this least agreement.
CLEAR = Rule(least=0.15, most=1, gain=10)
# Noisy gradients agree little at any rate. While a step promises to do little, less evidence will do.
FAINT = Rule(least=0.02, most=0.08, gain=30)
# Later on gradients may agree because the rate decays, or because the rows are known by heart.
SHARE_OF_THE_RUN = 0.25


class Limits(NamedTuple):
    """How many times higher the peak may go."""

    most: float = 1
    easy: float = 1  # on a faint agreement


def allow(group: Group, limits: Limits) -> None:
    group["rise"], group["most_rise"], group["easy_rise"] = 1.0, *limits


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
    for rule, limit in ((CLEAR, group["most_rise"]), (FAINT, group.get("easy_rise", 1))):
        excess = min(agreement, rule.most) - rule.least
        wanted = present * math.exp(rule.gain * (1 - group["betas"][0]) * excess)
        group["rise"] = max(group["rise"], min(wanted, limit))


def follow(schedule: LambdaLR, optimizer: Any) -> LambdaLR:
    """The schedule's own `optimizer` may be an engine's wrapper of this one."""
    optimizer.rising_schedule = schedule
    shares = enumerate(schedule.lr_lambdas)
    schedule.lr_lambdas = [partial(_raised, share, schedule.optimizer, index) for index, share in shares]
    return schedule


def is_followed(optimizer: Any) -> bool:
    """Not if the user has put another schedule in its place. A rise would then only slow A down."""
    return optimizer.rising_schedule is None or optimizer.rising_schedule.last_epoch > 0


def _raised(share: Callable[[int], float], optimizer: Any, index: int, step: int) -> float:
    # By index, since loading a state replaces the groups.
    return share(step) * optimizer.param_groups[index].get("rise", 1)
