"""From the sums to every block's factors: each rank does its share, and then all have them all."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
from torch import Tensor

from loraga.checkpoint.fingerprint import Sample
from loraga.distributed.reduce import broadcast_all
from loraga.distributed.team import Team
from loraga.maths.covariance import Eigenpairs
from loraga.maths.sketches import summaries
from loraga.model import weights
from loraga.model.targets import Target
from loraga.recipes import RECIPES
from loraga.recipes.recipe import Factors, Matrix, Need, Statistics
from loraga.settings import Settings
from loraga.statistics.estimate import Estimate
from loraga.statistics.passes import Tally, progress_bar
from loraga.statistics.sums import MatrixSums

FactorsByBlock = dict[tuple[Target, int], Factors]


def all_factors(
    targets: list[Target], samples: dict[str, Sample], estimate: Estimate, settings: Settings, team: Team
) -> FactorsByBlock:
    """In host memory."""
    recipe = RECIPES[settings.recipe]
    blocks = [(target, index) for target in targets for index in range(target.layout.blocks)]
    numbers = {block: number for number, block in enumerate(blocks)}

    def matrix(target: Target, index: int) -> Matrix:
        seed = (settings.seed * len(blocks) + numbers[target, index]) % 2**63
        sizes = target.d_out, target.d_in, target.rank, target.scaling
        entry_size = math.sqrt(samples[target.name].mean_square) if target.name in samples else None
        generator = torch.Generator().manual_seed(seed)
        return Matrix(target.block_name(index), *sizes, target.zero_side, generator, entry_size)

    found = {block: recipe.fallback(matrix(*block)) for block in blocks}
    ours = [sums for sums in estimate.matrices if sums.owner == team.rank]
    values = _weight_values(estimate.matrices, team) if Need.WEIGHT in recipe.needs(settings) else {}
    with progress_bar("SVD", len(ours), settings.progress and team.rank == 0) as bar:
        for sums, statistics in _statistics(ours, estimate, values):
            if statistics.has_gradient:
                factors = recipe.factors(matrix(sums.target, sums.index), statistics, settings)
                found[sums.target, sums.index] = factors.with_tensors([t.cpu() for t in factors.tensors()])
            bar.update()

    if team.size > 1:
        team.share()
        for sums in estimate.matrices:
            factors = found[sums.target, sums.index]
            shared = broadcast_all(factors.tensors(), sums.owner, team)
            found[sums.target, sums.index] = factors.with_tensors(shared)
    balanced = recipe.balanced([matrix(*block) for block in found], list(found.values()))
    return dict(zip(found, balanced, strict=True))


def steepness(factors: FactorsByBlock, samples: dict[str, Sample]) -> float:
    """The change of the weights, as a share of their size, that the loss feels as it does a step of rate 1.

    Being a ratio, it does not depend on the loss's own scale.
    """
    sizes = {t: samples[t.name].mean_square for t, _ in factors if t.name in samples}
    usual = median(sizes.values()) if sizes else None
    to_a_step = to_the_weights = 0.0
    for (target, _), found in factors.items():
        to_a_step += float(found.sensitivity[0])
        to_the_weights += float(found.sensitivity[1]) * sizes.get(target, usual or 1 / target.d_in)
    return math.sqrt(to_a_step / to_the_weights) if 0 < to_the_weights < math.inf else 0


def feature_steepness(factors: FactorsByBlock, head_sensitivity: float) -> float:
    """How far a step of rate 1 moves a head's inputs, as a share of how much they differ between rows."""
    to_a_step = sum(float(found.sensitivity[0]) for found in factors.values())
    return math.sqrt(to_a_step / head_sensitivity) if 0 < head_sensitivity < math.inf else 0


def descent(factors: FactorsByBlock, tally: Tally) -> float:
    """The share of the loss that a step of rate 1 takes away, if the loss is linear. It is 0 unless the loss
    seems to be one that ends at zero, as a cross-entropy does and a policy gradient's does not."""
    fall = sum(float(found.descent) for found in factors.values())
    return fall / (tally.loss / tally.weight) if tally.loss > 0 and not tally.negative else 0


def _statistics(
    matrices: list[MatrixSums], estimate: Estimate, weight_values: dict[MatrixSums, Tensor]
) -> Iterator[tuple[MatrixSums, Statistics]]:
    """The gradients come one stack at a time, since an exact one's SVD is large."""
    to_mean = 1 / estimate.tally.weight
    by_device = defaultdict(list)
    for sums in matrices:
        by_device[sums.target.device].append(sums)
    for device, group in by_device.items():
        others = [sketch for sums in group for need, sketch in sums.sketches.items() if need != Need.GRADIENT]
        covariances: dict[Any, Eigenpairs] = dict(summaries(others, device))
        by_gradient = {sums.sketches[Need.GRADIENT]: sums for sums in group}
        for sketch, spectrum in summaries(list(by_gradient), device):
            sums = by_gradient[sketch]
            inputs, outputs = (
                covariances.pop(sums.sketches.get(n), None) for n in (Need.INPUTS, Need.OUTPUTS)
            )
            mean = spectrum._replace(s=spectrum.s * to_mean)
            yield sums, Statistics(mean, inputs, outputs, weight_values.get(sums))


def _weight_values(matrices: list[MatrixSums], team: Team) -> dict[MatrixSums, Tensor]:
    values = {}
    for sums in matrices:
        if sums.index == 0:  # on every rank: reading a sharded weight is a collective
            dense = weights.dense_blocks(sums.target)
        if sums.owner == team.rank:
            values[sums] = torch.linalg.svdvals(dense[sums.index])[: sums.target.rank]
    return values
