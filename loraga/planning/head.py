"""From a head's sums to the coordinates that it steps in.

Its inputs are mostly one vector that all rows share. That limits plain Adam to a rate at which the head
hardly learns what tells the rows apart.
"""

import math

import torch
from torch import Tensor

from loraga.adapter.whitening import Whitening
from loraga.distributed.reduce import broadcast_all
from loraga.distributed.team import Team
from loraga.maths.sketches import summaries
from loraga.maths.whitening import LEAST_REST, Whitener, share_left
from loraga.recipes.recipe import Need
from loraga.statistics.sums import MatrixSums

POWER = 0.75
# The loss feels each logit less where there are more classes. This is the most that were tried.
MOST_CLASSES = 32


def whiten_head(layers: list[MatrixSums], whitening: Whitening, team: Team) -> float:
    """Adds the layers to `whitening`. Returns how much the loss feels their step of rate 1, or else 0."""
    reaches = []
    for sums in layers:
        basis, shrink, gain, reach = map(torch.clone, broadcast_all(_coordinates(sums), sums.owner, team))
        whitening.put_head(sums.target, Whitener(basis[None], shrink[None]), gain)
        reaches.append(float(reach))
    return max(reaches, default=0) / math.sqrt(min([MOST_CLASSES, *(sums.target.d_out for sums in layers)]))


def _coordinates(sums: MatrixSums) -> list[Tensor]:
    """The whitener; the gain with which its step moves the outputs as far as a plain one; and how far that
    is. On a rank that does not hold the sums, only the shapes count."""
    target = sums.target
    found = dict(summaries(list(sums.sketches.values()), target.device))
    inputs, outputs = (found.get(sums.sketches[need]) for need in (Need.INPUTS, Need.OUTPUTS))
    if inputs is None or outputs is None or not inputs.trace > 0:
        return [*Whitener.identity(target.d_in), torch.ones(()), torch.zeros(())]
    whitener = Whitener.of(inputs, POWER)
    gain = share_left(inputs, whitener).clamp(min=LEAST_REST).rsqrt()
    # The inputs' trace is weighted by ‖dy‖², and the outputs' trace is the sum of those weights.
    return [*whitener, gain, (target.d_in * inputs.trace / outputs.trace).sqrt()]
