"""Two ways to hold a running sum of gradient terms: whole, or as its leading subspace."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from loraga.maths.lowrank import Spectrum, nearly_orthonormal, svd, svd_of_product
from loraga.maths.terms import Lookups, Term

# While a new term is still a large share of the sum, one subspace iteration cannot follow it.
TERMS_ITERATED_TWICE = 8

Block = tuple[slice, slice]


class Estimator(ABC):
    """`state` is empty until the first term arrives. With `offload` it lives in host memory."""

    def __init__(self, *, rank: int, seed: int, offload: bool) -> None:
        self.rank, self.seed, self.offload = rank, seed, offload
        self.state: list[Tensor] = []

    @staticmethod
    @abstractmethod
    def state_shapes(d_out: int, d_in: int, rank: int) -> list[tuple[int, int]]: ...

    @abstractmethod
    def add(self, term: Term) -> None: ...

    @abstractmethod
    def as_block_of(self, d_out: int, d_in: int, block: Block, factor: float) -> list[Tensor]:
        """The state of a [d_out, d_in] sum that is zero but for `block`, which holds ours times `factor`."""

    @abstractmethod
    def absorb(self, other: list[Tensor]) -> None:
        """Add another estimator's state, of the same shapes."""

    @abstractmethod
    def spectrum(self, device: torch.device) -> Spectrum: ...

    def _zero_state(self, d_out: int, d_in: int, device: torch.device | None = None) -> list[Tensor]:
        if self.offload or device is None:
            device = self.state[0].device if self.state else torch.device("cpu")
        shapes = self.state_shapes(d_out, d_in, self.rank)
        return [torch.zeros(shape, dtype=torch.float32, device=device) for shape in shapes]


class Exact(Estimator):
    @staticmethod
    def state_shapes(d_out: int, d_in: int, rank: int) -> list[tuple[int, int]]:
        return [(d_out, d_in)]

    def add(self, term: Term) -> None:
        if not self.state:
            self.state = self._zero_state(*term.shape, term.device)
        self.absorb([term.dense()])

    def as_block_of(self, d_out: int, d_in: int, block: Block, factor: float) -> list[Tensor]:
        (whole,) = self._zero_state(d_out, d_in)
        if self.state:
            whole[block].add_(self.state[0], alpha=factor)
        return [whole]

    def absorb(self, other: list[Tensor]) -> None:
        self.state[0] += other[0].to(self.state[0].device)

    def spectrum(self, device: torch.device) -> Spectrum:
        return svd(self.state[0].to(device))


class Streaming(Estimator):
    """Holds the sum as `q · zᵀ`, and follows it with warm-started subspace iterations."""

    terms = 0

    @staticmethod
    def state_shapes(d_out: int, d_in: int, rank: int) -> list[tuple[int, int]]:
        # Columns beyond the 2r that are used let a direction grow before it enters the top 2r. From
        # r=24 up the width stays within 3r, the size of LoRA's gradients and Adam moments.
        width = min(2 * rank + max(24, rank // 2), d_out, d_in)
        return [(d_out, width), (d_in, width)]

    def add(self, term: Term) -> None:
        if not self.state:
            self.state = self._zero_state(*term.shape, term.device)
        old_q, old_z = (tensor.to(term.device) for tensor in self.state)
        z = old_z
        if self.terms == 0:
            generator = torch.Generator().manual_seed(self.seed)
            z = torch.randn(old_z.shape, generator=generator, dtype=torch.float32).to(term.device)
        # A token that is new to `z` has a zero row there, so only a second iteration sees it.
        twice = self.terms < TERMS_ITERATED_TWICE or isinstance(term, Lookups)
        for _ in range(2 if twice else 1):
            v = nearly_orthonormal(z)
            q = nearly_orthonormal(term.times(v).addmm_(old_q, old_z.T @ v))
            z = term.transposed_times(q).addmm_(old_z, old_q.T @ q)
        # New tensors, not copies into the old: on a CPU that measured a quarter fewer page faults.
        self.state = [q.to(self.state[0].device), z.to(self.state[1].device)]
        self.terms += 1

    def as_block_of(self, d_out: int, d_in: int, block: Block, factor: float) -> list[Tensor]:
        q, z = self._zero_state(d_out, d_in)
        if self.state:
            width = self.state[0].shape[1]
            q[block[0], :width] = self.state[0]
            z[block[1], :width] = self.state[1] * factor
        return [q, z]

    def absorb(self, other: list[Tensor]) -> None:
        q, z = (
            torch.cat([ours.to(theirs), theirs], 1) for ours, theirs in zip(self.state, other, strict=True)
        )
        u, s, v = svd_of_product(q, z).leading(self.state[0].shape[1])
        self.state[0].copy_(u)
        self.state[1].copy_(v * s)

    def spectrum(self, device: torch.device) -> Spectrum:
        return svd_of_product(self.state[0].to(device), self.state[1].to(device))


ESTIMATORS: dict[str, type[Exact] | type[Streaming]] = {"exact": Exact, "streaming": Streaming}
