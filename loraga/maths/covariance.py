"""A running covariance, held as its leading eigenpairs and its trace. No [d, d] matrix is formed."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from loraga.maths.lowrank import (
    SWEEPS_FOR_A_BASIS,
    basis_of,
    falling_eigenpairs,
    orthonormal,
    separated,
    shifted_inverse,
)
from loraga.maths.sketches import Block, Sketch, random_basis, settle
from loraga.maths.terms import Samples, Term, mixed

EIGENPAIRS = 32
# The core is kept in fp32, so it is positive only to about this.
CORE_ROUNDING = 1e-5
# A faint gradient's squares underflow, which is an absolute error. A GPU may flush all below 1e-38 to zero.
UNDERFLOW, LEAST_TRACE = 1e-35, 1e-28


class Eigenpairs(NamedTuple):
    """Of one covariance, or of a stack."""

    vectors: Tensor  # [d, k]
    values: Tensor  # [k], falling
    trace: Tensor

    @property
    def is_faint(self) -> Tensor:
        """So that underflow has spoiled it."""
        return ~(self.trace > LEAST_TRACE)


def kept_eigenpairs(length: int) -> int:
    """At most half, so that there are others left to compare them with."""
    return max(1, min(EIGENPAIRS, length // 2))


class Covariance(Sketch):
    """Holds the sum M as `vᵀ · core · v`, and replaces it after each term by its Nyström approximation.

    A new term N is pending as `v·N`, `v·N·vᵀ` and its trace.
    """

    degree = 2
    axis: ClassVar[int]  # of the [d_out, d_in] weight

    @classmethod
    def state_shapes(cls, d_out: int, d_in: int, rank: int) -> list[tuple[int, ...]]:
        length = (d_out, d_in)[cls.axis]
        width = kept_eigenpairs(length)
        return [(width, length), (width, width), ()]

    def add(self, term: Term) -> None:
        samples = term.inputs() if self.axis else term.outputs()
        if samples is None:
            return
        if not self.state:
            self.state = self.zero_state(*term.shape, term.like.device)
            # The core is still zero, so this first `v` need not be exactly orthonormal.
            random = random_basis(*self.state[0].shape, self.seed, term.like.device)
            start = _products(samples, random)[0].float()
            # These are squares already, and would overflow when the sweeps square them again.
            start /= start.abs().amax().clamp(min=torch.finfo(start.dtype).tiny)
            self.state[0].copy_(separated(start, SWEEPS_FOR_A_BASIS))
        if self.pending:  # the layer has been called twice in one pass
            settle([self])
        times_v, seen = _products(samples, self.state[0].to(term.like.device))
        # Where rows repeat, as they do behind a pooling, an fp32 sum's errors all go one way, and the core
        # would not stay positive. Apple's GPUs have no fp64.
        seen = seen.float() if seen.is_mps else seen.double()
        self.hold(term, times_v, seen.T @ seen, samples.trace)

    def settled(self, *stacks: Tensor) -> list[Tensor]:
        v, core, trace, times_v, new_core, new_trace = stacks
        times_v.baddbmm_(core, v)
        # Where the samples span few directions, the inverse would magnify any asymmetry from term to term.
        core = (core + core.mT) / 2 + new_core
        core.diagonal(dim1=-2, dim2=-1).add_(UNDERFLOW)
        v, in_basis = basis_of(times_v, random_basis(*times_v.shape[-2:], self.seed, times_v.device))
        inverse = shifted_inverse(core, max(self.rounding, CORE_ROUNDING))
        return [v, in_basis @ inverse @ in_basis.mT, trace + new_trace]

    def as_block_of(self, d_out: int, d_in: int, block: Block, factor: float) -> list[Tensor]:
        """Under tensor parallelism no rank sees how its features vary with another's. That part is zero."""
        settle([self])
        v, core, trace = self.zero_state(d_out, d_in)
        if self.state:
            width = len(self.state[1])
            v[:width, block[self.axis]] = self.state[0]
            core[:width, :width] = self.state[1] * factor
            trace += self.state[2] * factor
        return [v, core, trace]

    def absorb(self, other: list[Tensor]) -> None:
        v, core, trace = (tensor.to(other[0].device) for tensor in self.state)
        both = torch.cat([v, other[0]]).T
        basis = orthonormal(both)
        in_basis = basis.T @ both
        vectors, values = falling_eigenpairs(in_basis @ torch.block_diag(core, other[1]) @ in_basis.T)
        merged = (basis @ vectors[:, : len(core)]).T, values[: len(core)].diag(), trace + other[2]
        for ours, new in zip(self.state, merged, strict=True):
            ours.copy_(new)

    @staticmethod
    def summarised(*stacks: Tensor) -> Iterable[Eigenpairs]:
        v, core, trace = stacks
        vectors, values = falling_eigenpairs(core)
        # Rounding may leave them more than the whole.
        values *= (trace / values.sum(-1)).nan_to_num(1).clamp(max=1)[..., None]
        return map(Eigenpairs, v.mT @ vectors, values, trace)


class InputCovariance(Covariance):
    axis = 1


class OutputCovariance(Covariance):
    axis = 0


def _products(samples: Samples, v: Tensor) -> tuple[Tensor, Tensor]:
    """`v` times the samples' covariance, and the weighted samples times `vᵀ`."""
    rows, _, weights = samples
    seen = back = rows @ v.to(rows.dtype).T
    if weights is not None:
        seen = seen * weights
        back = (seen * weights).to(rows.dtype)
    return mixed(back, rows), seen
