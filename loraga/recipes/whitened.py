"""The whitened recipe: A starts from the whitened gradient and B at zero, so there is no offset.

It also returns the gentler whiteners in whose coordinates `optim.WhitenedAdam` steps.
"""

import math
from dataclasses import replace
from statistics import median

import torch
from torch import Generator, Tensor

from loraga.maths.covariance import Eigenpairs
from loraga.maths.lowrank import (
    Spectrum,
    orthonormal,
    square_core,
    thin_svd,
    thin_svd_of_product,
    with_fixed_signs,
)
from loraga.maths.whitening import Whitener, share_left, variance_along
from loraga.recipes.recipe import (
    RANK_TOLERANCE,
    Factors,
    Matrix,
    Need,
    Recipe,
    Statistics,
    completed,
    leading_values,
    leading_vectors,
)
from loraga.settings import Settings

# STEP_POWER is low, so that what many rows share is learned at once. The optimizer raises it later.
INPUT_POWER, OUTPUT_POWER, STEP_POWER = 1, 0.5, 0.3
# Full whitening hides the inputs' common features from A, and what depends on those is then learned late.
# So half of A's rows are whitened only in the few leading directions, and may read this much louder.
FEW_DIRECTIONS, MOST_LOUDNESS = 8, 5
ROW_LENGTH = 0.45  # before the whitening. PEFT's own start has 0.58
# A layer that the loss hardly feels may only have seen few tokens, as a rare expert does.
MOST_GROWTH = 2


class Whitened(Recipe):
    has_offset = False
    needs_singular_vectors = False
    whitens_head = True
    fitted_alpha = 16

    def needs(self, settings: Settings) -> set[Need]:
        return {Need.GRADIENT, Need.INPUTS, Need.OUTPUTS}

    def factors(self, matrix: Matrix, statistics: Statistics, settings: Settings) -> Factors:
        (u, s, v), inputs, outputs = statistics.gradient, statistics.inputs, statistics.outputs
        on_outputs = _whitener(outputs, matrix.d_out, OUTPUT_POWER)
        left = on_outputs((u * (s / s[0])).T).T
        a, b = u.new_zeros(matrix.rank, matrix.d_in), u.new_zeros(matrix.d_out, matrix.rank)
        for_a, for_b = (
            _whitener(inputs, matrix.d_in, STEP_POWER),
            _whitener(outputs, matrix.d_out, STEP_POWER),
        )
        sensitivity, descent = u.new_zeros(2), u.new_zeros(())
        if matrix.zero_side == "A":
            vectors, _ = leading_vectors(thin_svd_of_product(left, v), matrix.rank, matrix.generator)
            b = on_outputs(vectors.T).T * math.sqrt(matrix.d_out) * _size_of_b(matrix)
        elif inputs is not None and outputs is not None:
            a = ROW_LENGTH * _rows_of_a(square_core(left) @ v.T, inputs, matrix)
            # The traces of the empirical Fisher: of B in the step's coordinates, and of the weight.
            to_a_step = matrix.scaling**2 * variance_along(inputs, a) * share_left(outputs, for_b)
            sensitivity = torch.stack([to_a_step, inputs.trace])
            # B's step has r even singular values, and entries of size 1.
            of_b = for_b(matrix.scaling * (a @ v * s) @ u.T)
            descent = thin_svd(of_b.T).s.sum() * math.sqrt(matrix.d_out)
        values = leading_values(statistics.gradient, 2 * matrix.rank)
        return Factors(a, b, values, sensitivity, {"A": for_a, "B": for_b}, descent)

    def balanced(self, matrices: list[Matrix], factors: list[Factors]) -> list[Factors]:
        """The layers that the loss feels most limit the rate for all, so each A is scaled half of the way to
        the median layer's effect. What the user's ranks and alphas ask for is left as it is."""
        effects = [
            math.sqrt(max(0, float(found.sensitivity[0])) / matrix.rank) / (abs(matrix.scaling) or 1)
            for matrix, found in zip(matrices, factors, strict=True)
        ]
        usual = median([effect for effect in effects if effect] or [0])
        growths = [min(MOST_GROWTH, math.sqrt(usual / effect)) if effect else 1 for effect in effects]
        return [
            replace(found, a=found.a.mul_(by)).with_steps_times(by)
            for found, by in zip(factors, growths, strict=True)
        ]

    def fallback(self, matrix: Matrix) -> Factors:
        unchanged = Whitener.identity(matrix.d_in), Whitener.identity(matrix.d_out)
        usual = super().fallback(matrix)
        b = usual.b * _size_of_b(matrix)
        return replace(usual, b=b, whiteners={"A": unchanged[0], "B": unchanged[1]})


def _size_of_b(matrix: Matrix) -> float:
    """An embedding's. With PEFT's entries of size 1, a few steps at the other layers' rate replace a row."""
    return matrix.entry_size or 1


def _rows_of_a(gradient: Tensor, inputs: Eigenpairs, matrix: Matrix) -> Tensor:
    """The mildly whitened rows, and then the fully whitened ones.

    `gradient` is [k, d_in], with the whole gradient's singular values and right vectors.
    """
    mild, full = Whitener.of(inputs, INPUT_POWER, FEW_DIRECTIONS), Whitener.of(inputs, INPUT_POWER)
    count = matrix.rank // 2
    common = mild(_leading_rows(mild(gradient), count, gradient[:0], matrix.generator))
    # The other rows come from what those leave of the gradient, so that no row repeats another.
    taken = orthonormal(full.power(-1)(common).T).T
    rare = full(_leading_rows(full(gradient), matrix.rank - count, taken, matrix.generator))
    if count:
        loudness = (variance_along(inputs, common) / count * len(rare) / variance_along(inputs, rare)).sqrt()
        common = common * (MOST_LOUDNESS / loudness).clamp(max=1)
    return torch.cat([common, rare])


def _leading_rows(rows: Tensor, count: int, taken: Tensor, generator: Generator) -> Tensor:
    """Right singular vectors that are orthogonal to the orthonormal rows `taken`, and then random ones."""
    rest = Spectrum(*reversed(thin_svd((rows - rows @ taken.T @ taken).T)))
    rest = with_fixed_signs(rest.leading(count))
    # Against the whole, since what `taken` leaves may be nothing but rounding.
    found = rest.v[:, rest.s > RANK_TOLERANCE * rows.norm()]
    return completed(torch.cat([taken.T, found], 1), len(taken) + count, generator).T[len(taken) :]


def _whitener(pairs: Eigenpairs | None, length: int, power: float) -> Whitener:
    return Whitener.identity(length) if pairs is None else Whitener.of(pairs, power)
