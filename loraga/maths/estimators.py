"""Two ways to hold a running sum of gradient terms: whole, or as its leading subspace."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from loraga.maths.lowrank import Spectrum, basis_of, in_double, shifted_inverse, svd, svd_of_product
from loraga.maths.sketches import Block, Sketch, random_basis, settle
from loraga.maths.terms import Lookups, Term


class Exact(Sketch):
    @classmethod
    def state_shapes(cls, d_out: int, d_in: int, rank: int) -> list[tuple[int, ...]]:
        return [(d_out, d_in)]

    @property
    def stack_key(self) -> Any:
        return id(self)  # a stack would be a second copy of the whole gradient

    def add(self, term: Term) -> None:
        if not self.state:
            self.state = self.zero_state(*term.shape, term.like.device)
        self.absorb([term.dense()])

    def as_block_of(self, d_out: int, d_in: int, block: Block, factor: float) -> list[Tensor]:
        (whole,) = self.zero_state(d_out, d_in)
        if self.state:
            whole[block].add_(self.state[0], alpha=factor)
        return [whole]

    def absorb(self, other: list[Tensor]) -> None:
        self.state[0] += other[0].to(self.state[0].device)

    @staticmethod
    def summarised(*stacks: Tensor) -> Iterable[Spectrum]:
        return map(svd, stacks[0])


class Streaming(Sketch):
    """Holds the sum S as `left · vᵀ`, with `v` orthonormal, and follows it by subspace iteration.

    Unsettled, the same two tensors hold `y = S·v` and `z = Sᵀ·y`, for the S that includes the new term.
    """

    # While a new term is still a large share of the sum, one subspace iteration cannot follow it.
    terms_iterated_twice = 8

    @classmethod
    def state_shapes(cls, d_out: int, d_in: int, rank: int) -> list[tuple[int, ...]]:
        # Columns beyond the 2r that are used let a direction grow before it enters the top 2r. From
        # r=24 up the width stays within 3r, the size of LoRA's gradients and Adam moments.
        width = min(2 * rank + max(24, rank // 2), d_out, d_in)
        return [(d_out, width), (d_in, width)]

    def add(self, term: Term) -> None:
        if not self.state:
            self.state = self.zero_state(*term.shape, term.like.device)
            self.state[1].copy_(self._random(self.state[1]))
        if self.unsettled:  # the layer has been called twice in one pass
            settle([self])
        left, v = (tensor.to(term.like.device) for tensor in self.state)
        y = left + term.times(v).to(left.dtype)
        # A token that is new to `v` has a zero row there, so only a second iteration sees it.
        if self.terms < self.terms_iterated_twice or isinstance(term, Lookups):
            y = self._iterated(term, left, v, y)
        self.store([y, torch.addmm(term.transposed_times(y).to(y.dtype), v, left.T @ y)], term)
        self.terms += 1

    def settled(self, *stacks: Tensor) -> list[Tensor]:
        y, z = stacks
        v = basis_of(z, self._random(z))
        return [y @ (shifted_inverse(y.mT @ y, self.unsettled) @ (z.mT @ v)), v]

    def as_block_of(self, d_out: int, d_in: int, block: Block, factor: float) -> list[Tensor]:
        settle([self])
        left, v = self.zero_state(d_out, d_in)
        if self.state:
            width = self.state[0].shape[1]
            left[block[0], :width] = self.state[0] * factor
            v[block[1], :width] = self.state[1]
        return [left, v]

    def absorb(self, other: list[Tensor]) -> None:
        both = (
            torch.cat([ours.to(theirs), theirs], 1) for ours, theirs in zip(self.state, other, strict=True)
        )
        u, s, v = svd_of_product(*both).leading(self.state[0].shape[1])
        self.state[0].copy_(u * s)
        self.state[1].copy_(v)

    @staticmethod
    def summarised(*stacks: Tensor) -> Iterable[Spectrum]:
        return map(Spectrum, *svd_of_product(*stacks))

    def _iterated(self, term: Term, left: Tensor, v: Tensor, y: Tensor) -> Tensor:
        """A basis for `y` one iteration on. It needs the term, so its factorisations cannot wait."""
        q = self._basis(y)
        z = torch.addmm(term.transposed_times(q).to(y.dtype), v, left.T @ q)
        better = self._basis(z)
        y = torch.addmm(term.times(better).to(y.dtype), left, v.T @ better)
        return self._basis(self._basis(y))  # the second brings any short columns up to length

    def _basis(self, columns: Tensor) -> Tensor:
        return basis_of(in_double(columns), self._random(columns)).to(columns)

    def _random(self, like: Tensor) -> Tensor:
        return random_basis(*like.shape[-2:], self.seed, like.device)


class RoughStreaming(Streaming):
    """For a recipe that needs the gradient's leading subspace, but not each singular vector."""

    terms_iterated_twice = 1
