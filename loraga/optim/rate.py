"""The factors' peak rate, for either recipe. docs/tuning.md has the reasons and the evidence."""

import math
from statistics import median

from loraga.errors import LoraGAError
from loraga.model.subject import Subject
from loraga.optim import shares
from loraga.optim.whitened_rates import WhitenedRates

# Fitted on the tasks of docs/convergence.md but the one kept out, and set low: past the best is a cliff.
LORA_GA_STEP = 0.02
# LoRA-GA's best rate did not fall with a run's length up to this, the longest that was tried.
LORA_GA_STEPS = 256
# Without the whitened step, the same init bears less.
SHARE_FOR_PLAIN_ADAM = 0.6
# An embedding or a layer that trains whole has no small factor to soften its steps.
MOST_FOR_OTHER_PARAMETERS = 3e-4


def chosen_rate(subject: Subject, steps: int, batches_per_step: float) -> float:
    """The rate at which a step disturbs the loss as much as changing the weights by a fixed share would."""
    record, targets = subject.config.record, subject.targets
    terrain = record.terrain
    if terrain is None or record.report is None:
        if record.split and record.settings.get("scale") == "stable":  # a checkpoint of format 1
            scaling, rank = median(t.scaling for t in targets), median(t.rank for t in targets)
            rule = lora_ga_rule(scaling=scaling, rank=rank, gamma=record.settings["gamma"])
            return rule * shares.for_length(steps)
        raise LoraGAError("This run's statistics were not saved, so no rate can be chosen. Pass one as lr.")
    if not terrain.steepness:
        raise LoraGAError(
            "No rate can be chosen: no linear layer or convolution got a gradient, or those that did are too "
            "narrow for the rank, or their weights are all zero. Pass one as lr."
        )
    if not record.split:
        return WhitenedRates(subject, steps, batches_per_step).chosen
    # It errs low on a classifier as it is, so every token counts.
    share = shares.for_noise((terrain.tokens or shares.NOISY_TOKENS) * batches_per_step)
    share *= min(1, shares.for_length(steps, LORA_GA_STEPS))
    return LORA_GA_STEP * terrain.unit_rate(len(targets)) * share


def for_other_parameters(peak: float) -> float:
    return min(peak, MOST_FOR_OTHER_PARAMETERS)


def lora_ga_rule(*, scaling: float, rank: float, gamma: float) -> float:
    """From the settings alone. An Adam step moves a weight as rate · scaling · sqrt(rank / gamma)."""
    return 2e-4 * math.sqrt(gamma / rank) / scaling
