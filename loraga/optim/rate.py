"""The rule for a learning rate, from docs/tuning.md, and the warning for a run that is far from it."""

import math
from statistics import median
from typing import Any

from loraga.errors import warn
from loraga.model.subject import Subject

# An Adam step moves a weight in proportion to rate · scaling · sqrt(rank / gamma). This is the best
# value of that product in the GSM8K benchmark.
BEST_STEP = 2e-4
# The paper trains T5-base at twice the rule's rate. There is more room below, for wider models.
MOST_ABOVE, MOST_BELOW = 5, 10


def suggested_rate(*, scaling: float, rank: int, gamma: float) -> float:
    return BEST_STEP * math.sqrt(gamma / rank) / scaling


def warn_of_far_rate(subject: Subject, optimizer: Any, configured_rate: float) -> None:
    settings = subject.config.record.settings
    rate = _adam_rate(subject, optimizer, configured_rate)
    if not rate or settings.get("scale") != "stable":  # the rule was not measured for anything else
        return
    gamma = settings["gamma"]
    rule = median(suggested_rate(scaling=t.scaling, rank=t.rank, gamma=gamma) for t in subject.targets)
    if not rule / MOST_BELOW <= rate <= rule * MOST_ABOVE:
        outcome = "oscillate or end higher" if rate > rule else "fall slowly"
        warn(
            f"The learning rate is {rate:.2g}, and about {rule:.2g} suits LoRA-GA at this lora_alpha, rank "
            f"and gamma, so the loss may {outcome}. Plain LoRA's rates do not carry over: search near "
            f"{rule:.2g}."
        )


def _adam_rate(subject: Subject, optimizer: Any, configured_rate: float) -> float | None:
    """The adapter's rate before any schedule, or None if the optimizer is not of Adam's kind."""
    groups = [group for group in getattr(optimizer, "param_groups", []) if "betas" in group]
    factor = subject.targets[0].parameter("A")
    for group in groups:
        if any(parameter is factor for parameter in group["params"]):
            return float(group.get("initial_lr", group["lr"]))
    return configured_rate if groups else None  # DeepSpeed's groups hold flat copies
