"""The whitened recipe: A starts from the whitened gradient and B at zero, so there is no offset.

It also returns the gentler whiteners in whose coordinates `optim.WhitenedAdam` steps.
"""

import math
from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

from loraga.maths.covariance import Eigenpairs
from loraga.maths.halves import Side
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
    # SmolLM2 has up to about this with a loss on answers, and over 500 with one on every token.
    outlier_multiple = 50

    def needs(self, settings: Settings) -> set[Need]:
        return {Need.GRADIENT, Need.INPUTS, Need.OUTPUTS}

    def factors(self, matrices: list[Matrix], statistics: Statistics, settings: Settings) -> list[Factors]:
        (u, s, v), inputs, outputs, _ = statistics
        count, like = len(matrices), matrices[0]
        on_outputs = _whiteners(outputs, count, like.d_out, OUTPUT_POWER)
        left = on_outputs((u * (s / s[:, :1])[:, None]).mT).mT
        a, b = u.new_zeros(count, like.rank, like.d_in), u.new_zeros(count, like.d_out, like.rank)
        for_a = _whiteners(inputs, count, like.d_in, STEP_POWER)
        for_b = _whiteners(outputs, count, like.d_out, STEP_POWER)
        sensitivity, descent = u.new_zeros(count, 2), u.new_zeros(count)
        if like.zero_side == "A":
            vectors, _ = leading_vectors(thin_svd_of_product(left, v), like.rank, matrices)
            sizes = u.new_tensor([_size_of_b(matrix) for matrix in matrices])
            b = on_outputs(vectors.mT).mT * math.sqrt(like.d_out) * sizes[:, None, None]
        elif inputs is not None and outputs is not None:
            a = ROW_LENGTH * _rows_of_a(square_core(left) @ v.mT, inputs, matrices)
            scaling = u.new_tensor([matrix.scaling for matrix in matrices])
            # The traces of the empirical Fisher: of B in the step's coordinates, and of the weight.
            to_a_step = scaling**2 * variance_along(inputs, a) * share_left(outputs, for_b)
            sensitivity = torch.stack([to_a_step, inputs.trace], 1)
            # B's step has r even singular values, and entries of size 1.
            of_b = for_b(scaling[:, None, None] * (a @ v * s[:, None]) @ u.mT)
            descent = thin_svd(of_b.mT).s.sum(1) * math.sqrt(like.d_out)
        values = leading_values(statistics.gradient, 2 * like.rank)
        whiteners: dict[Side, Whitener] = {"A": for_a.rounded(), "B": for_b.rounded()}
        return Factors(a, b, values, sensitivity, whiteners, descent).each_on_the_host()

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


def _rows_of_a(gradients: Tensor, inputs: Eigenpairs, matrices: list[Matrix]) -> Tensor:
    """The mildly whitened rows, and then the fully whitened ones.

    Each of `gradients` is [k, d_in], with the whole gradient's singular values and right vectors.
    """
    mild, full = Whitener.of(inputs, INPUT_POWER, FEW_DIRECTIONS), Whitener.of(inputs, INPUT_POWER)
    count = matrices[0].rank // 2
    others = matrices[0].rank - count
    common = mild(_leading_rows(mild(gradients), count, gradients[:, :0], matrices))
    # The other rows come from what those leave of the gradient, so that no row repeats another.
    taken = orthonormal(full.power(-1)(common).mT).mT
    rare = full(_leading_rows(full(gradients), others, taken, matrices))
    if count:
        loudness = (variance_along(inputs, common) / count * others / variance_along(inputs, rare)).sqrt()
        common = common * (MOST_LOUDNESS / loudness).clamp(max=1)[:, None, None]
    return torch.cat([common, rare], 1)


def _leading_rows(rows: Tensor, count: int, taken: Tensor, matrices: list[Matrix]) -> Tensor:
    """Right singular vectors that are orthogonal to the orthonormal rows `taken`, and then random ones."""
    rest = Spectrum(*reversed(thin_svd((rows - rows @ taken.mT @ taken).mT)))
    rest = with_fixed_signs(rest.leading(count))
    # Against the whole, since what `taken` leaves may be nothing but rounding.
    is_found = rest.s > RANK_TOLERANCE * torch.linalg.matrix_norm(rows)[:, None]
    first = taken.shape[1]
    known = (first + is_found.sum(1)).tolist()
    return completed(torch.cat([taken.mT, rest.v], 2), known, first + count, matrices).mT[:, first:]


def _whiteners(pairs: Eigenpairs | None, count: int, length: int, power: float) -> Whitener:
    return Whitener.identities(count, length) if pairs is None else Whitener.of(pairs, power)
