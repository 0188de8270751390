"""What the running sums share: a small state, thin products for each term, and algebra done in stacks.

`add` runs inside a hook, so it only multiplies, and leaves its products pending. `settle` then does the rest
for all sums of one shape at once.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from loraga.compat.torch_versions import uses_tf32
from loraga.maths.lowrank import in_double
from loraga.maths.terms import Term

Block = tuple[slice, slice]
# Of a stack's states, whose algebra takes about eight times their size. A dense 7B model stays within it
# at r=8. Thousands of experts do not.
MOST_STACKED_ENTRIES = 2**26


class Sketch(ABC):
    """`state` is fp32, and empty until the first term arrives. With `offload` it lives in host memory."""

    degree: ClassVar[int] = 1  # scaling the loss by c scales the sum by c to this power

    def __init__(self, *, rank: int, seed: int, offload: bool) -> None:
        self.rank, self.seed, self.offload = rank, seed, offload
        self.state: list[Tensor] = []
        self.terms = 0
        self.pending: list[Tensor] = []  # the last term's products, in the dtypes that they came in
        self.rounding: float = 0  # their relative error

    @classmethod
    @abstractmethod
    def state_shapes(cls, d_out: int, d_in: int, rank: int) -> list[tuple[int, ...]]: ...

    @abstractmethod
    def add(self, term: Term) -> None: ...

    @abstractmethod
    def as_block_of(self, d_out: int, d_in: int, block: Block, factor: float) -> list[Tensor]:
        """The state for a [d_out, d_in] weight, of which ours saw only `block`. The sum is times `factor`."""

    @abstractmethod
    def absorb(self, other: list[Tensor]) -> None:
        """Add another's settled state, of the same shapes."""

    @staticmethod
    @abstractmethod
    def summarised(*stacks: Tensor) -> Iterable[Any]:
        """What a recipe gets of each sum in a stack of settled states."""

    def settled(self, *stacks: Tensor) -> list[Tensor]:
        """The new states, from fp64 stacks of states like this one's and then of their pending products."""
        return list(stacks)

    @property
    def stack_key(self) -> Any:
        return type(self), self.rounding, *((tensor.shape, tensor.device) for tensor in self.state)

    def zero_state(self, d_out: int, d_in: int, device: torch.device | None = None) -> list[Tensor]:
        if self.offload or device is None:
            device = self.state[0].device if self.state else torch.device("cpu")
        shapes = self.state_shapes(d_out, d_in, self.rank)
        return [torch.zeros(shape, dtype=torch.float32, device=device) for shape in shapes]

    def hold(self, term: Term, *products: Tensor) -> None:
        self.pending = [product.to(self.state[0].device) for product in products]
        self.rounding = max(product_epsilon(term.like), torch.finfo(torch.float32).eps) / 2


def product_epsilon(like: Tensor) -> float:
    """TF32 keeps as many bits as fp16 does."""
    is_tf32 = like.dtype == torch.float32 and uses_tf32(like.device)
    return torch.finfo(torch.float16 if is_tf32 else like.dtype).eps


def stacks_of(sketches: Iterable[Sketch]) -> list[list[Sketch]]:
    by_key = defaultdict(list)
    for sketch in sketches:
        by_key[sketch.stack_key].append(sketch)
    stacks = []
    for alike in by_key.values():
        most = max(1, MOST_STACKED_ENTRIES // sum(tensor.numel() for tensor in alike[0].state))
        stacks += [alike[first : first + most] for first in range(0, len(alike), most)]
    return stacks


def settle(sketches: Iterable[Sketch]) -> None:
    for group in stacks_of(sketch for sketch in sketches if sketch.pending):
        parts = zip(*(sketch.state + sketch.pending for sketch in group), strict=True)
        results = group[0].settled(*(in_double(torch.stack(part)) for part in parts))
        for part, stack in zip(zip(*(sketch.state for sketch in group), strict=True), results, strict=True):
            torch._foreach_copy_(part, stack.to(part[0]).unbind())
        for sketch in group:
            sketch.pending, sketch.rounding = [], 0


def summaries(sketches: list[Sketch], device: torch.device) -> Iterator[tuple[Sketch, Any]]:
    """Each sum's summary, on `device`. The states are used up."""
    settle(sketches)
    for group in stacks_of(sketch for sketch in sketches if sketch.state):
        stacks = [torch.stack(part).to(device) for part in zip(*(each.state for each in group), strict=True)]
        for sketch in group:
            sketch.state = []
        yield from zip(group, group[0].summarised(*stacks), strict=True)


@lru_cache(maxsize=32)
def random_basis(width: int, length: int, seed: int, device: torch.device) -> Tensor:
    """The rows where an iteration starts. They are drawn on the host, so that every device starts alike."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randn(length, width, generator=generator, dtype=torch.float32, device="cpu")
    return (drawn.T / length**0.5).contiguous().to(device, non_blocking=True)
