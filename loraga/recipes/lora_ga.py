"""LoRA-GA (arXiv 2407.05000): A0 and B0 are singular vectors of the gradient, and an offset cancels them."""

import math

import torch
from torch import Generator, Tensor

from loraga.errors import LoraGAError
from loraga.recipes.recipe import Factors, Matrix, Need, Recipe, Statistics, leading_values, leading_vectors
from loraga.settings import Settings


class LoraGA(Recipe):
    has_offset = True
    needs_singular_vectors = True

    def needs(self, settings: Settings) -> set[Need]:
        return {Need.GRADIENT, Need.WEIGHT} if settings.scale == "weightS" else {Need.GRADIENT}

    def factors(self, matrices: list[Matrix], statistics: Statistics, settings: Settings) -> list[Factors]:
        rank, gradient = matrices[0].rank, statistics.gradient
        directions = [_directions(settings.direction, rank, matrix.generator) for matrix in matrices]
        left, right = (vectors.cpu() for vectors in leading_vectors(gradient, 2 * rank, matrices))
        values, found = leading_values(gradient, 2 * rank).cpu(), []
        for number, (matrix, (for_a, for_b)) in enumerate(zip(matrices, directions, strict=True)):
            of_weight = None if statistics.weight_values is None else statistics.weight_values[number]
            norm = _norm(matrix, of_weight, settings)
            a, b = (norm * right[number, :, for_a].T).contiguous(), norm * left[number, :, for_b]
            # With no covariances, the gradient's size says only how much this layer counts beside the others.
            sizes = values.new_tensor([(matrix.scaling * norm) ** 2 * rank, matrix.d_in])
            found.append(Factors(a, b, values[number], values[number, 0] ** 2 * sizes))
        return found


def _norm(matrix: Matrix, weight_values: Tensor | None, settings: Settings) -> float:
    """Of every row of A0 and column of B0."""
    if weight_values is None:
        stable = matrix.d_out**0.25 / math.sqrt(settings.gamma)
        return {"stable": stable, "unit": 1.0, "gd": 1 / matrix.scaling}[settings.scale]
    if norm := float((weight_values / matrix.scaling).sqrt().mean()):
        return norm
    raise LoraGAError(f'{matrix.name} is zero, so scale="weightS" is too. Use scale="stable".')


def _directions(direction: str, rank: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Which of the first 2r singular vectors go to A0, and which to B0."""
    order = torch.arange(2 * rank, device="cpu")
    if direction == "random":
        order = torch.randperm(2 * rank, generator=generator, device="cpu")
    return {
        "ArB2r": (order[:rank], order[rank:]),
        "A2rBr": (order[rank:], order[:rank]),
        "ArBr": (order[1::2], order[0::2]),
        "random": (order[:rank], order[rank:]),
    }[direction]
