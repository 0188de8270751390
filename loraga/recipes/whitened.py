"""The whitened recipe: A starts from the whitened gradient and B at zero, so there is no offset.

It also returns the gentler whiteners in whose coordinates `optim.WhitenedAdam` steps.
"""

import math
from dataclasses import replace

import torch

from loraga.maths.covariance import Eigenpairs
from loraga.maths.lowrank import svd_of_product
from loraga.maths.whitening import Whitener, share_left, variance_along
from loraga.recipes.recipe import Factors, Matrix, Need, Recipe, Statistics, leading_values, leading_vectors
from loraga.settings import Settings

# A step that is whitened more than this magnifies the noise of a small batch.
INIT_POWER, STEP_POWER = 1, 0.3


class Whitened(Recipe):
    has_offset = False
    needs_singular_vectors = False

    def needs(self, settings: Settings) -> set[Need]:
        return {Need.GRADIENT, Need.INPUTS, Need.OUTPUTS}

    def factors(self, matrix: Matrix, statistics: Statistics, settings: Settings) -> Factors:
        (u, s, v), inputs, outputs = statistics.gradient, statistics.inputs, statistics.outputs
        on_inputs = _whitener(inputs, matrix.d_in, INIT_POWER)
        on_outputs = _whitener(outputs, matrix.d_out, INIT_POWER)
        whitened = svd_of_product(on_outputs((u * (s / s[0])).T).T, on_inputs(v.T).T)
        left, right = leading_vectors(whitened, matrix.rank, matrix.generator)
        a, b = torch.zeros_like(right.T), torch.zeros_like(left)
        for_a, for_b = (
            _whitener(inputs, matrix.d_in, STEP_POWER),
            _whitener(outputs, matrix.d_out, STEP_POWER),
        )
        sensitivity = torch.zeros(2)
        # Before the whitening, the vectors get the norm that they have in PEFT's own start.
        if matrix.zero_side == "A":
            b = on_outputs(left.T).T * math.sqrt(matrix.d_out)
        elif inputs is not None and outputs is not None:
            a = on_inputs(right.T) / math.sqrt(3)
            # The traces of the empirical Fisher: of B in the step's coordinates, and of the weight.
            to_a_step = matrix.scaling**2 * variance_along(inputs, a) * share_left(outputs, for_b)
            sensitivity = torch.stack([to_a_step, inputs.trace])
        values = leading_values(statistics.gradient, 2 * matrix.rank)
        return Factors(a, b, values, sensitivity, {"A": for_a, "B": for_b})

    def fallback(self, matrix: Matrix) -> Factors:
        unchanged = Whitener.identity(matrix.d_in), Whitener.identity(matrix.d_out)
        return replace(super().fallback(matrix), whiteners={"A": unchanged[0], "B": unchanged[1]})


def _whitener(pairs: Eigenpairs | None, length: int, power: float) -> Whitener:
    return Whitener.identity(length) if pairs is None else Whitener.of(pairs, power)
