"""Fitting the starts to the adapter's scaling, `alpha / r`.

Under Adam, a scaling k times as high gives the same run if both factors and the rate are divided by
sqrt(k). With a start of fixed size, it would instead change how fast A moves beside B.
"""

import math
from dataclasses import replace
from statistics import median

import torch

from loraga.model.subject import Subject
from loraga.model.targets import Target
from loraga.planning.factors import FactorsByBlock
from loraga.recipes.recipe import Recipe


def fit_to_scaling(factors: FactorsByBlock, subject: Subject, recipe: Recipe) -> float:
    """Changes `factors`, and returns how many times their usual size they now have. The median layer decides,
    so what the user's patterns ask for is left as it is."""

    def in_training(target: Target) -> float:
        return 1 if subject.host.needs_unit_scaling else target.scaling

    size = folded = 1.0
    if recipe.fitted_alpha and (scaled := [target for target in subject.targets if target.scaling]):
        size = math.sqrt(
            median(recipe.fitted_alpha / math.sqrt(t.rank) / abs(in_training(t)) for t in scaled)
        )
        folded = median(abs(t.scaling / in_training(t)) for t in scaled)
    for (target, index), found in factors.items():
        # A scaling that the host cannot hold goes into the factors, so that a step moves the weight as far.
        by = size / folded * (target.scaling if subject.host.needs_unit_scaling else 1)
        sensitivity = found.sensitivity * torch.tensor([(size / folded) ** 2, 1])
        factors[target, index] = replace(
            found, a=found.a.mul_(by), b=found.b.mul_(by), sensitivity=sensitivity
        )
    return size
