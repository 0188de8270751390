"""Shrinking the few directions that carry most of a covariance, and leaving the rest alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from loraga.maths.covariance import Eigenpairs, kept_eigenpairs
from loraga.maths.lowrank import host_zeros

# With few distinct tokens the kept eigenpairs hold nearly all of the trace, and shrinking them to the level
# of the rest would freeze the layer. So the rest is taken to be at least this share. It is a floor, not a
# switch: a layer near a threshold would make the rate depend on how the rows were batched.
LEAST_REST = 0.05


class Whitener(NamedTuple):
    """The symmetric matrix `I + basis · diag(shrink) · basisᵀ`, or a stack of them."""

    basis: Tensor  # [d, k]
    shrink: Tensor  # [k], from -1 to 0 unless it is an inverse

    @classmethod
    def identity(cls, length: int) -> "Whitener":
        width = kept_eigenpairs(length)
        return cls(host_zeros(length, width), host_zeros(width))

    @classmethod
    def identities(cls, count: int, length: int) -> "Whitener":
        return cls(*(torch.stack([part] * count) for part in cls.identity(length)))

    @classmethod
    def of(cls, pairs: Eigenpairs, power: float, leading: int | None = None) -> "Whitener":
        """At power 1 the leading directions end with twice the variance of the others. With `leading`, only
        so many are shrunk, and only towards the next."""
        level = mean_of_the_rest(pairs)
        if leading is not None and leading < pairs.values.shape[-1]:
            level = torch.maximum(level, pairs.values[..., leading])
        excess = (pairs.values / level[..., None]).clamp(min=1)
        return cls(pairs.vectors, ((1 + excess) / 2) ** (-power / 2) - 1)

    def __call__(self, rows: Tensor) -> Tensor:
        """`rows · P`, for [n, d] rows."""
        basis = self.basis.to(rows)
        return rows + (rows @ basis * self.shrink.to(rows)[..., None, :]) @ basis.mT

    def rounded(self) -> "Whitener":
        """As it is kept. A unit vector loses nothing that matters in fp16."""
        return Whitener(self.basis.half(), self.shrink)

    def power(self, exponent: float) -> "Whitener":
        return Whitener(self.basis, (1 + self.shrink) ** exponent - 1)


def mean_of_the_rest(pairs: Eigenpairs) -> Tensor:
    length, kept = pairs.vectors.shape[-2:]
    rest = torch.maximum(pairs.trace - pairs.values.sum(-1), LEAST_REST * pairs.trace)
    return (rest / max(1, length - kept)).clamp(min=torch.finfo(rest.dtype).tiny)


def variance_along(pairs: Eigenpairs, rows: Tensor) -> Tensor:
    """`trace(rows · M · rowsᵀ)`."""
    rest = mean_of_the_rest(pairs)
    excess = (rows @ pairs.vectors).square() * (pairs.values - rest[..., None])[..., None, :]
    return excess.sum((-2, -1)) + rest * rows.square().sum((-2, -1))


def share_left(pairs: Eigenpairs, whitener: Whitener) -> Tensor:
    """The share of the covariance's trace that is left after whitening."""
    return (1 - (pairs.values * (1 - (1 + whitener.shrink) ** 2)).sum(-1) / pairs.trace).clamp(min=0)
