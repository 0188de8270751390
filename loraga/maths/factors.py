"""From a gradient's singular vectors to LoRA's A0 and B0 (arXiv 2407.05000)."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from loraga.maths.lowrank import Spectrum, orthonormal, with_fixed_signs

# Below this share of the largest, an fp32 singular value is rounding noise.
RANK_TOLERANCE = 3e-6


@dataclass
class Factors:
    """One matrix's initial factors, in fp32."""

    a: Tensor  # [r, d_in]
    b: Tensor  # [d_out, r]
    singular_values: Tensor  # [2r], padded with zeros


def gradient_rank(singular_values: Tensor) -> int:
    return int((singular_values > RANK_TOLERANCE * singular_values[0]).sum())


def gain(scale: str, *, d_out: int, gamma: float, scaling: float) -> float:
    """The norm of every row of A0 and column of B0, for the scales that do not read the weight."""
    return {"stable": d_out**0.25 / math.sqrt(gamma), "unit": 1.0, "gd": 1 / scaling}[scale]


def weight_gain(weight: Tensor, *, rank: int, scaling: float) -> float:
    """The same for `scale="weightS"`."""
    return float((torch.linalg.svdvals(weight)[:rank] / scaling).sqrt().mean())


def choose_directions(direction: str, rank: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Which of the first 2r singular vectors go to A0, and which to B0."""
    order = torch.arange(2 * rank)
    if direction == "random":
        order = torch.randperm(2 * rank, generator=generator)
    return {
        "ArB2r": (order[:rank], order[rank:]),
        "A2rBr": (order[rank:], order[:rank]),
        "ArBr": (order[1::2], order[0::2]),
        "random": (order[:rank], order[rank:]),
    }[direction]


def lora_ga_factors(
    spectrum: Spectrum, *, rank: int, direction: str, norm: float, generator: Generator
) -> Factors:
    """Needs 2r <= min(d_out, d_in). Directions that the gradient lacks are drawn at random."""
    for_a, for_b = choose_directions(direction, rank, generator)
    spectrum = spectrum.leading(2 * rank)
    u, s, v = with_fixed_signs(spectrum.leading(gradient_rank(spectrum.s)))
    u, v = _completed(u, 2 * rank, generator), _completed(v, 2 * rank, generator)
    singular_values = torch.nn.functional.pad(s, (0, 2 * rank - len(s)))
    return Factors((norm * v[:, for_a].T).contiguous(), norm * u[:, for_b], singular_values)


def plain_factors(d_out: int, d_in: int, rank: int, generator: Generator, *, lookup: bool) -> Factors:
    """LoRA's usual start, from our own generator. For an embedding, A is the zero factor."""
    a, b = torch.zeros(rank, d_in), torch.zeros(d_out, rank)
    if lookup:
        b.normal_(generator=generator)
    else:
        a.uniform_(-(d_in**-0.5), d_in**-0.5, generator=generator)
    return Factors(a, b, torch.zeros(2 * rank))


def _completed(basis: Tensor, width: int, generator: Generator) -> Tensor:
    known = basis.shape[1]
    if known == width:
        return basis
    noise = torch.randn(len(basis), width - known, generator=generator).to(basis)
    return torch.cat([basis, orthonormal(torch.cat([basis, noise], 1))[:, known:]], 1)
