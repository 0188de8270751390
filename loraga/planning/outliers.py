"""Keeping a few layers from deciding how much the loss feels a change of all the weights.

In many transformers some layers see huge values at a row's first token. If that token is in the loss they
swamp the sum, though a whitened step hardly moves them, and the loss looks several times too gentle.
"""

import math
from itertools import accumulate

# So many layers, or an eighth of them if that is fewer, have no more say than the next.
LOUDEST = 4


def sum_without_outliers(to_weights: list[float], to_steps: list[float], multiple: float) -> float:
    """Of `to_weights`. Past that multiple of the usual one a layer counts for less and less, and not at once
    for nothing, so that the rate has no jump."""
    limit = multiple * _usual(to_weights, to_steps) or math.inf
    return sum(limit * (limit / value) if value > limit else value for value in to_weights)


def _usual(to_weights: list[float], to_steps: list[float]) -> float:
    """The median, with each layer counted by how much the loss feels its step. So idle ones have no say."""
    most = sorted(to_steps, reverse=True)[min(LOUDEST, len(to_steps) // 8)]
    values, says = zip(
        *sorted(zip(to_weights, (min(each, most) for each in to_steps), strict=True)), strict=True
    )
    half = sum(says) / 2
    return next((value for value, so_far in zip(values, accumulate(says), strict=True) if so_far >= half), 0)
