"""From the sums to every block's factors: each rank does its share, and then all have them all."""

import math
from statistics import median

import torch
from torch import Tensor

from loraga.checkpoint.fingerprint import Sample
from loraga.distributed.reduce import broadcast_all
from loraga.distributed.team import Team
from loraga.model import weights
from loraga.model.targets import Target
from loraga.planning.outliers import Sensitivity, sum_without_outliers
from loraga.recipes import RECIPES
from loraga.recipes.recipe import Factors, Matrix, Need, Recipe
from loraga.settings import Settings
from loraga.statistics.estimate import Estimate
from loraga.statistics.passes import Tally, progress_bar
from loraga.statistics.stacks import stacked_statistics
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

    found: FactorsByBlock = {}
    ours = [sums for sums in estimate.matrices if sums.owner == team.rank]
    values = _weight_values(estimate.matrices, team) if Need.WEIGHT in recipe.needs(settings) else {}
    with progress_bar("SVD", len(ours), settings.progress and team.rank == 0) as bar:
        for stack, statistics in stacked_statistics(ours, estimate.tally, values, bar.update):
            keys = [(sums.target, sums.index) for sums in stack]
            factors = recipe.factors([matrix(*key) for key in keys], statistics, settings)
            found.update(zip(keys, factors, strict=True))
    found = {block: found.get(block) or recipe.fallback(matrix(*block)) for block in blocks}

    if team.size > 1:
        team.share()
        for sums in estimate.matrices:
            own = found[sums.target, sums.index]
            shared = broadcast_all(own.tensors(), sums.owner, team)
            found[sums.target, sums.index] = own.with_tensors(shared)
    balanced = recipe.balanced([matrix(*block) for block in found], list(found.values()))
    return dict(zip(found, balanced, strict=True))


def steepness(factors: FactorsByBlock, samples: dict[str, Sample], recipe: Recipe) -> float:
    """The change of the weights, as a share of their size, that the loss feels as it does a step of rate 1.

    Being a ratio, it does not depend on the loss's own scale.
    """
    sizes = {t: samples[t.name].mean_square for t, _ in factors if t.name in samples}
    usual = median(sizes.values()) if sizes else None
    to_a_step = in_full = 0.0
    others = []
    for (target, _), found in factors.items():
        of_step, of_change = found.sensitivity.tolist()
        of_weight = of_change * sizes.get(target, usual or 1 / target.d_in)
        to_a_step += of_step
        if target.may_be_an_outlier:
            others.append(Sensitivity(of_weight, of_step))
        else:
            in_full += of_weight
    to_the_weights = in_full + sum_without_outliers(others, recipe.outlier_multiple)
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


def _weight_values(matrices: list[MatrixSums], team: Team) -> dict[MatrixSums, Tensor]:
    values = {}
    for sums in matrices:
        if sums.index == 0:  # on every rank: reading a sharded weight is a collective
            dense = weights.dense_blocks(sums.target)
        if sums.owner == team.rank:
            values[sums] = torch.linalg.svdvals(dense[sums.index])[: sums.target.rank]
    return values
