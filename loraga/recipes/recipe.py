"""What a recipe is given, and what it returns. Recipes see tensors only: no modules, hooks or files."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import ClassVar

import torch
from torch import Generator, Tensor

from loraga.maths.covariance import Eigenpairs
from loraga.maths.halves import Side
from loraga.maths.lowrank import Spectrum, orthonormal, with_fixed_signs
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


@dataclass(frozen=True)
class Statistics:
    """Those that the recipe did not ask for are None."""

    gradient: Spectrum  # of the mean over all batches
    inputs: Eigenpairs | None  # of Σ ‖dy‖² xᵀx; None for an embedding
    outputs: Eigenpairs | None  # of Σ dyᵀdy
    weight_values: Tensor | None  # the weight's r largest singular values

    @property
    def has_gradient(self) -> bool:
        is_faint = any(pairs.is_faint for pairs in (self.inputs, self.outputs) if pairs is not None)
        return bool(self.gradient.s[0] > 0) and not is_faint


@dataclass(frozen=True)
class Factors:
    """One matrix's start, in fp32."""

    a: Tensor  # [r, d_in]
    b: Tensor  # [d_out, r]
    singular_values: Tensor  # [2r] of the gradient, padded with zeros
    # How much the loss feels a step of rate 1, and how much a random change of 1 in each entry of the weight.
    # Both are squared, and in one unit of the recipe's choice. They set the rate.
    sensitivity: Tensor = field(default_factory=lambda: torch.zeros(2, device="cpu"))
    whiteners: dict[Side, Whitener] = field(default_factory=dict)
    # How far the loss falls in a step of rate 1, if it is linear.
    descent: Tensor = field(default_factory=lambda: torch.zeros((), device="cpu"))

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


class Recipe(ABC):
    # Whether B·A starts away from zero. The layer is then split, with a frozen half that cancels it.
    has_offset: ClassVar[bool]
    needs_singular_vectors: ClassVar[bool]  # each one of them; otherwise a cheaper estimate will do
    whitens_head: ClassVar[bool] = False
    # The rsLoRA alpha that its start's size suits. It is resized for any other; with None, it is left alone.
    fitted_alpha: ClassVar[float | None] = None

    @abstractmethod
    def needs(self, settings: Settings) -> set[Need]: ...

    @abstractmethod
    def factors(self, matrix: Matrix, statistics: Statistics, settings: Settings) -> Factors:
        """Called only where there is a gradient, with room for `directions(rank)` on both sides."""

    def balanced(self, matrices: list[Matrix], factors: list[Factors]) -> list[Factors]:
        """A last look at all of a model's starts together."""
        return factors

    def directions(self, rank: int) -> int:
        """How many of the gradient's singular vectors it uses."""
        return 2 * rank if self.has_offset else rank

    def fallback(self, matrix: Matrix) -> Factors:
        """LoRA's usual start, from our own generator. Its tensors have the shapes of those of `factors`."""
        a = torch.zeros(matrix.rank, matrix.d_in, device="cpu")
        b = a.new_zeros(matrix.d_out, matrix.rank)
        if matrix.zero_side == "A":
            b.normal_(generator=matrix.generator)
        else:
            a.uniform_(-(matrix.d_in**-0.5), matrix.d_in**-0.5, generator=matrix.generator)
        return Factors(a, b, a.new_zeros(2 * matrix.rank))


def gradient_rank(singular_values: Tensor) -> int:
    return int((singular_values > RANK_TOLERANCE * singular_values[0]).sum())


def leading_values(spectrum: Spectrum, count: int) -> Tensor:
    """Zeros stand for those that are missing, or are rounding noise."""
    values = spectrum.s[: gradient_rank(spectrum.s[:count])]
    return torch.nn.functional.pad(values, (0, count - len(values)))


def leading_vectors(spectrum: Spectrum, count: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """The left and the right ones. Directions that the spectrum lacks are drawn at random."""
    u, _, v = with_fixed_signs(spectrum.leading(gradient_rank(spectrum.s[:count])))
    return completed(u, count, generator), completed(v, count, generator)


def completed(basis: Tensor, width: int, generator: Generator) -> Tensor:
    """Orthonormal columns, filled up to `width` with random ones."""
    known = basis.shape[1]
    if known == width:
        return basis
    noise = torch.randn(len(basis), width - known, generator=generator, device="cpu").to(basis)
    return torch.cat([basis, orthonormal(torch.cat([basis, noise], 1))[:, known:]], 1)
