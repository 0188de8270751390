"""Two ways to hold a running sum of gradient terms: whole, or as its leading subspace."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loraga.maths.lowrank import (
    SWEEPS_FOR_A_BASIS,
    Spectrum,
    basis_of,
    separated,
    shifted_inverse,
    svd,
    svd_of_product,
    thin_svd_of_product,
)
from loraga.maths.sketches import Block, Sketch, random_basis, settle
from loraga.maths.terms import Lookups, Term

# Between two products the rows need only be far enough apart to survive the next one's rounding.
SWEEPS_ON_THE_WAY = 4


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


class _Total(NamedTuple):
    """`leftᵀ · v` plus a term. Its products are in fp32."""

    left: Tensor
    v: Tensor
    term: Term

    def times(self, z: Tensor) -> Tensor:
        return self.term.times(z).float().addmm_(z @ self.v.T, self.left)

    def transposed_times(self, y: Tensor) -> Tensor:
        return self.term.transposed_times(y).float().addmm_(y @ self.left.T, self.v)


class Streaming(Sketch):
    """Holds the sum S as `leftᵀ · v`, with `v`'s rows orthonormal, and follows it by subspace iteration.

    With a new term G the sum is `yᵀ · v` within `v`'s span, for `y = left + v·Gᵀ`, which replaces `left`.
    The pending `y·G` shows what lies outside it.
    """

    # While a new term is still a large share of the sum, one subspace iteration cannot follow it.
    terms_iterated_twice = 8
    # Directions beyond the 2r that are used let a direction grow before it enters the top 2r. From
    # r=24 up the width stays within 3r, the size of LoRA's gradients and Adam moments.
    spare_columns = 24

    @classmethod
    def state_shapes(cls, d_out: int, d_in: int, rank: int) -> list[tuple[int, ...]]:
        width = min(2 * rank + max(cls.spare_columns, rank // 2), d_out, d_in)
        return [(width, d_out), (width, d_in)]

    def add(self, term: Term) -> None:
        if not self.state:
            self.state = self.zero_state(*term.shape, term.like.device)
            self.state[1].copy_(self._random(self.state[1]))
        if self.pending:  # the layer has been called twice in one pass
            settle([self])
        left, v = (tensor.to(term.like.device) for tensor in self.state)
        # A token that is new to `v` has a zero column there, so only a second iteration sees it.
        if self.terms < self.terms_iterated_twice or isinstance(term, Lookups):
            total = _Total(left, v, term)
            z = total.transposed_times(separated(term.times(v).float().add_(left), SWEEPS_ON_THE_WAY))
            y = separated(total.times(separated(z, SWEEPS_ON_THE_WAY)), SWEEPS_FOR_A_BASIS)
            self.hold(term, total.transposed_times(y))
            self.state[1].zero_()  # so that all of the sum is outside it
        else:
            y = left.add_(term.times(v))
            self.hold(term, term.transposed_times(y))
        self.state[0].copy_(y)
        self.terms += 1

    def settled(self, *stacks: Tensor) -> list[Tensor]:
        y, v, z = stacks
        gram = y @ y.mT
        new_v, in_basis = basis_of(z.baddbmm_(gram - z @ v.mT, v), self._random(z))  # of `y·S`
        # Only what is outside `v` meets the shift, so that it cannot wear away the earlier terms.
        turn = new_v @ v.mT
        return [(turn + (in_basis - turn @ gram) @ shifted_inverse(gram, self.rounding)) @ y, new_v]

    def as_block_of(self, d_out: int, d_in: int, block: Block, factor: float) -> list[Tensor]:
        settle([self])
        left, v = self.zero_state(d_out, d_in)
        if self.state:
            width = len(self.state[0])
            left[:width, block[0]] = self.state[0] * factor
            v[:width, block[1]] = self.state[1]
        return [left, v]

    def absorb(self, other: list[Tensor]) -> None:
        both = (
            torch.cat([ours.to(theirs), theirs]).T for ours, theirs in zip(self.state, other, strict=True)
        )
        u, s, v = svd_of_product(*both).leading(len(self.state[0]))
        self.state[0].copy_((u * s).T)
        self.state[1].copy_(v.T)

    @staticmethod
    def summarised(*stacks: Tensor) -> Iterable[Spectrum]:
        return map(Spectrum, *thin_svd_of_product(*(stack.mT for stack in stacks)))

    def _random(self, like: Tensor) -> Tensor:
        return random_basis(*like.shape[-2:], self.seed, like.device)


class RoughStreaming(Streaming):
    """For a recipe that needs the leading subspace but not each singular vector."""

    terms_iterated_twice = 1


class LongStreaming(Streaming):
    """For a sum of so many terms that what one iteration misses of the early ones hardly counts."""

    terms_iterated_twice = 0
