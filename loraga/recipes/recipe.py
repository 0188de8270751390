"""What a recipe is given, and what it returns. Recipes see tensors only: no modules, hooks or files.

They take a stack of like matrices at a time, since a GPU would spend longer on the calls than on the work.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import ClassVar, NamedTuple

import torch
from torch import Generator, Tensor

from loraga.maths.covariance import Eigenpairs
from loraga.maths.halves import Side
from loraga.maths.lowrank import Spectrum, host_zeros, orthonormal, with_fixed_signs
from loraga.maths.whitening import Whitener
from loraga.settings import Settings

# Below this share of the largest, an fp32 singular value is rounding noise.
RANK_TOLERANCE = 3e-6


class Need(Enum):
    GRADIENT = auto()
    INPUTS = auto()
    OUTPUTS = auto()
    WEIGHT = auto()


@dataclass(frozen=True)
class Matrix:
    """One [d_out, d_in] block of a layer."""

    name: str
    d_out: int
    d_in: int
    rank: int
    scaling: float
    zero_side: Side
    generator: Generator
    entry_size: float | None  # of the base weight, roughly; known for an embedding, and for most others


class Statistics(NamedTuple):
    """Of one matrix, or of a stack. Those that the recipe did not ask for are None."""

    gradient: Spectrum  # of the mean over all batches
    inputs: Eigenpairs | None  # of Σ ‖dy‖² xᵀx; None for an embedding
    outputs: Eigenpairs | None  # of Σ dyᵀdy
    weight_values: Tensor | None  # the weight's r largest singular values

    @property
    def has_gradient(self) -> Tensor:
        found = self.gradient.s[..., 0] > 0
        for pairs in filter(None, (self.inputs, self.outputs)):
            found &= ~pairs.is_faint
        return found


@dataclass(frozen=True)
class Factors:
    """One matrix's start, in fp32 but for the whiteners' bases."""

    a: Tensor  # [r, d_in]
    b: Tensor  # [d_out, r]
    singular_values: Tensor  # [2r] of the gradient, padded with zeros
    # How much the loss feels a step of rate 1, and how much a random change of 1 in each entry of the weight.
    # Both are squared, and in one unit of the recipe's choice. They set the rate.
    sensitivity: Tensor = field(default_factory=lambda: host_zeros(2))
    whiteners: dict[Side, Whitener] = field(default_factory=dict)
    # How far the loss falls in a step of rate 1, if it is linear.
    descent: Tensor = field(default_factory=host_zeros)

    def with_steps_times(self, times: float) -> "Factors":
        """The measures for a step whose effect is that much larger."""
        sensitivity = self.sensitivity * self.sensitivity.new_tensor([times**2, 1])
        return replace(self, sensitivity=sensitivity, descent=self.descent * times)

    def tensors(self) -> list[Tensor]:
        whitening = [part for whitener in self.whiteners.values() for part in whitener]
        return [self.a, self.b, self.singular_values, self.sensitivity, self.descent, *whitening]

    def with_tensors(self, tensors: list[Tensor]) -> "Factors":
        a, b, values, sensitivity, descent, *rest = tensors
        whiteners = dict(zip(self.whiteners, map(Whitener, rest[::2], rest[1::2]), strict=True))
        return Factors(a, b, values, sensitivity, whiteners, descent)

    def each_on_the_host(self) -> list["Factors"]:
        """Of one whose tensors are stacks."""
        stacks = (stack.cpu() for stack in self.tensors())
        return [self.with_tensors(list(tensors)) for tensors in zip(*stacks, strict=True)]


class Recipe(ABC):
    # Whether B·A starts away from zero. The layer is then split, with a frozen half that cancels it.
    has_offset: ClassVar[bool]
    needs_singular_vectors: ClassVar[bool]  # each one of them; otherwise a cheaper estimate will do
    whitens_head: ClassVar[bool] = False
    # The rsLoRA alpha that its start's size suits. It is resized for any other; with None, it is left alone.
    fitted_alpha: ClassVar[float | None] = None
    # A weight that the loss feels this many times more than the usual one is no measure for the rate.
    outlier_multiple: ClassVar[float] = math.inf

    @abstractmethod
    def needs(self, settings: Settings) -> set[Need]: ...

    @abstractmethod
    def factors(self, matrices: list[Matrix], statistics: Statistics, settings: Settings) -> list[Factors]:
        """In host memory. The matrices share their shape, rank and zero side. Each has a gradient, and room
        for `directions(rank)` on both sides."""

    def balanced(self, matrices: list[Matrix], factors: list[Factors]) -> list[Factors]:
        """A last look at all of a model's starts together."""
        return factors

    def directions(self, rank: int) -> int:
        """How many of the gradient's singular vectors it uses."""
        return 2 * rank if self.has_offset else rank

    def fallback(self, matrix: Matrix) -> Factors:
        """LoRA's usual start, from our own generator. Its tensors have the shapes of those of `factors`."""
        a = host_zeros(matrix.rank, matrix.d_in)
        b = a.new_zeros(matrix.d_out, matrix.rank)
        if matrix.zero_side == "A":
            b.normal_(generator=matrix.generator)
        else:
            a.uniform_(-(matrix.d_in**-0.5), matrix.d_in**-0.5, generator=matrix.generator)
        return Factors(a, b, a.new_zeros(2 * matrix.rank))


def _above_noise(singular_values: Tensor) -> Tensor:
    return singular_values > RANK_TOLERANCE * singular_values[..., :1]


def gradient_rank(singular_values: Tensor) -> int:
    return int(_above_noise(singular_values).sum())


def leading_values(spectra: Spectrum, count: int) -> Tensor:
    """Zeros stand for those that are missing, or are rounding noise."""
    values = spectra.s[:, :count]
    return torch.nn.functional.pad(values * _above_noise(values), (0, count - values.shape[1]))


def leading_vectors(spectra: Spectrum, count: int, matrices: list[Matrix]) -> tuple[Tensor, Tensor]:
    """The left and the right ones. Directions that a spectrum lacks are drawn at random."""
    u, s, v = with_fixed_signs(spectra.leading(count))
    ranks = _above_noise(s).sum(1).tolist()
    return completed(u, ranks, count, matrices), completed(v, ranks, count, matrices)


def completed(bases: Tensor, known: list[int], width: int, matrices: list[Matrix]) -> Tensor:
    """Each basis's `known` orthonormal columns, filled up to `width` with its matrix's random ones."""
    if min(known) == width:
        return bases
    stack = zip(bases, known, matrices, strict=True)
    return torch.stack([_filled(basis[:, :count], width, matrix.generator) for basis, count, matrix in stack])


def _filled(basis: Tensor, width: int, generator: Generator) -> Tensor:
    known = basis.shape[1]
    if known == width:
        return basis
    noise = host_zeros(len(basis), width - known).normal_(generator=generator).to(basis)
    return torch.cat([basis, orthonormal(torch.cat([basis, noise], 1))[:, known:]], 1)
