"""From a head's sums to the coordinates that it steps in, and to the measures that set the rates.

Its inputs are mostly one vector that all rows share. That limits plain Adam to a rate at which the head
hardly learns what tells the rows apart.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from loraga.adapter.whitening import Whitening
from loraga.distributed.reduce import broadcast_all
from loraga.distributed.team import Team
from loraga.maths.lowrank import host_zeros
from loraga.maths.sketches import summaries
from loraga.maths.whitening import LEAST_REST, Whitener, share_left, variance_along
from loraga.model.weights import dense_blocks
from loraga.recipes.recipe import Need
from loraga.statistics.sums import MatrixSums

POWER = 0.75
# The loss feels each logit less where there are more classes. This is the most that were tried.
MOST_CLASSES = 32
# Of the inputs' squared length. A few rows cannot show how much they differ. RoBERTa's is 0.04, nearly
# all of it from dropout.
LEAST_SPREAD = 0.02


class HeadMeasures(NamedTuple):
    """Each is 0 if there is no head, or it got no gradient."""

    steepness: float  # how much the loss feels the head's step of rate 1
    # How much it feels noise in the head's inputs that is as large as they differ between rows, in the unit
    # of `Factors.sensitivity`.
    sensitivity: float
    # How many times more of its last layer's weight reads the inputs' leading directions than chance would
    # have it. A random head's is near 1. It is 0 for a convolution.
    alignment: float


def whiten_head(layers: list[MatrixSums], whitening: Whitening, team: Team) -> HeadMeasures:
    """Adds the layers to `whitening`."""
    reaches, sensitivities, alignments = [], [], []
    for sums in layers:
        ours = _coordinates(sums, dense_blocks(sums.target)[0])
        basis, shrink, gain, measures = map(torch.clone, broadcast_all(ours, sums.owner, team))
        reach, sensitivity, alignment = measures.tolist()
        whitening.put_head(sums.target, Whitener(basis[None], shrink[None]), gain)
        if reach:
            reaches.append(reach)
            sensitivities.append(sensitivity)
            alignments.append(alignment if sums.target.is_linear else 0)
    if not reaches:
        return HeadMeasures(0, 0, 0)
    classes = min(MOST_CLASSES, *(sums.target.d_out for sums in layers))
    # The layers' steps add up, and the first layer is the one that reads the backbone.
    return HeadMeasures(len(reaches) * max(reaches) / math.sqrt(classes), sensitivities[0], alignments[-1])


def _coordinates(sums: MatrixSums, weight: Tensor) -> list[Tensor]:
    """The whitener; the gain with which its step moves the outputs as far as a plain one; and three
    measures: how far that is, the sensitivity to its inputs, and the alignment with them. On a rank that does
    not hold the sums, only the shapes count."""
    target = sums.target
    found = dict(summaries(list(sums.sketches.values()), target.device))
    inputs, outputs = (found.get(sums.sketches[need]) for need in (Need.INPUTS, Need.OUTPUTS))
    if inputs is None or outputs is None or inputs.is_faint or outputs.is_faint:
        return [*Whitener.identity(target.d_in), host_zeros() + 1, host_zeros(3)]
    whitener = Whitener.of(inputs, POWER)
    gain = share_left(inputs, whitener).clamp(min=LEAST_REST).rsqrt()
    # The inputs' trace is weighted by ‖dy‖², and the outputs' trace is the sum of those weights.
    reach = (target.d_in * inputs.trace / outputs.trace).sqrt()
    unshared = torch.maximum(inputs.trace - inputs.values[0], LEAST_SPREAD * inputs.trace)
    spread = unshared / outputs.trace / target.d_in
    weight = weight.to(spread)
    by_chance = weight.square().sum() * len(inputs.values) / target.d_in
    alignment = ((weight @ inputs.vectors).square().sum() / by_chance).nan_to_num(0)
    return [*whitener, gain, torch.stack([reach, spread * variance_along(outputs, weight.T), alignment])]
