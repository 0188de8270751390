"""What follows from a run's length alone: its schedule and its betas."""

import math
from collections.abc import Callable

WARMUP = 0.05
# Behind a random head the factors' gradients say little, so they warm up for longer, while it learns.
WARMUP_BEHIND_A_HEAD, MOST_STEPS_FOR_A_HEAD = 0.3, 40
SHORT_RUN = 64


def schedule(step: int, steps: int, behind_a_head: bool = False) -> float:
    """The share of the peak rate. No step is wasted on a rate of zero."""
    warmup = _warmup(steps, behind_a_head)
    return max(0.0, min((step + 1) / (warmup + 1), (steps - step) / max(1, steps - warmup)))


def whitened_schedule(step: int, steps: int, behind_a_head: bool = False) -> float:
    """It falls later than a line does, since the whitened step slows the noisy directions by itself."""
    share = schedule(step, steps, behind_a_head)
    return share if step < _warmup(steps, behind_a_head) else math.sqrt(share)


def held_back_for_a_head(share: Callable[[int], float], step: int, steps: int) -> float:
    """Another schedule's share. The rate that is chosen behind a head is too high without its warm-up."""
    return min(share(step), (step + 1) / (_warmup(steps, behind_a_head=True) + 1))


def _warmup(steps: int, behind_a_head: bool) -> int:
    for_head = min(WARMUP_BEHIND_A_HEAD * steps, MOST_STEPS_FOR_A_HEAD) if behind_a_head else 0
    return math.ceil(max(WARMUP * steps, for_head))


def chosen_betas(steps: int) -> tuple[float, float]:
    """A short run cannot wait for long averages."""
    shortness = min(1, SHORT_RUN / steps)
    return round(min(0.9, 1 - 0.4 * shortness**0.5), 2), round(min(0.99, 1 - 0.05 * shortness**0.5), 3)
