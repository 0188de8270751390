"""Keeping a few layers from deciding how much the loss feels a change of all the weights.

In many transformers some layers see huge values at a row's first token. If that token is in the loss they
swamp the sum, though a whitened step hardly moves them, and the loss looks several times too gentle.
"""

import math
from itertools import accumulate
from typing import NamedTuple

# So many layers, or an eighth of them if that is fewer, have no more say than the next.
LOUDEST = 4


class Sensitivity(NamedTuple):
    """How much the loss feels a change of one layer's weight by its own size, and that layer's step."""

    to_weight: float
    to_step: float


def sum_without_outliers(layers: list[Sensitivity], multiple: float) -> float:
    """Of `to_weight`. Past that multiple of the usual one a layer counts for less and less, and not at once
    for nothing, so that the rate has no jump."""
    usual = _usual(layers) if layers else 0
    limit = multiple * usual if usual else math.inf
    return sum(limit * (limit / value) if value > limit else value for value, _ in layers)


def _usual(layers: list[Sensitivity]) -> float:
    """The median `to_weight`, with each layer counted by its `to_step`. So idle ones have no say."""
    most = sorted((layer.to_step for layer in layers), reverse=True)[min(LOUDEST, len(layers) // 8)]
    ranked = sorted(layers)
    says = list(accumulate(min(layer.to_step, most) for layer in ranked))
    middle = (layer for layer, so_far in zip(ranked, says, strict=True) if so_far >= says[-1] / 2)
    return next(middle, ranked[-1]).to_weight
