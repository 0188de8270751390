"""Fitting the starts to the adapter's scaling, `alpha / r`.

Under Adam, a scaling k times as high gives the same run if both factors and the rate are divided by
sqrt(k). With a start of fixed size, it would instead change how fast A moves beside B.
"""

import math
from statistics import median

from loraga.model.subject import Subject
from loraga.planning.factors import FactorsByBlock
from loraga.recipes.recipe import Recipe


def fit_to_scaling(factors: FactorsByBlock, subject: Subject, recipe: Recipe) -> float:
    """Changes `factors`, and returns how many times their usual size they now have. The median layer decides,
    so what the user's patterns ask for is left as it is."""
    size, steps_times = 1.0, 1.0
    folds = subject.host.needs_unit_scaling
    if recipe.fitted_alpha and (scaled := [target for target in subject.targets if target.scaling]):
        fitted = (recipe.fitted_alpha / math.sqrt(t.rank) / (1 if folds else abs(t.scaling)) for t in scaled)
        size = math.sqrt(median(fitted))
        steps_times = size / median(abs(t.scaling) for t in scaled) if folds else size
    for (target, index), found in factors.items():
        # A scaling that the host cannot hold goes into the factors, so that the layers keep their shares.
        for factor in (found.a, found.b):
            factor *= steps_times * (target.scaling if folds else 1)
        factors[target, index] = found.with_steps_times(steps_times)
    return size
