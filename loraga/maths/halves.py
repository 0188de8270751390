"""A LoRA-GA adapter is a rank-2r LoRA made of a trained half (A, B) and a frozen half (A0, B0).

Two joins give the same product, `B·A − B0·A0`:

    exact form        [A; A0]         [B, −B0]        keeps all four matrices as they are
    difference form   [A − A0; A0]    [B, B − B0]     has no large terms that cancel
"""

from dataclasses import dataclass
from typing import Literal

import torch
from einops import einsum, rearrange
from torch import Tensor

Side = Literal["A", "B"]
SIDES: tuple[Side, Side] = ("A", "B")
Halves = tuple[Tensor, Tensor]  # the trained and the frozen


@dataclass(frozen=True)
class Layout:
    """How PEFT packs a layer's factors. Fused experts and grouped convolutions hold several blocks,
    each an adapter of its own; every other layer holds one.

    A is [(block r), d_in, *kernel]. B is [(group d_out), (r expert), *ones].
    """

    experts: int = 1
    groups: int = 1

    @property
    def blocks(self) -> int:
        return self.experts * self.groups

    def concatenate(self, side: Side, first: Tensor, second: Tensor) -> Tensor:
        if side == "B" or self.blocks == 1:
            return torch.cat([first, second], dim=SIDES.index(side))
        return rearrange([first, second], "half (block r) ... -> (block half r) ...", block=self.blocks)

    def halve(self, side: Side, joined: Tensor) -> tuple[Tensor, Tensor]:
        if side == "A":
            both = rearrange(joined, "(block half r) ... -> half (block r) ...", block=self.blocks, half=2)
        else:
            both = rearrange(joined, "out (half r) ... -> half out r ...", half=2)
        return both[0], both[1]

    def exact_form(self, side: Side, trained: Tensor, frozen: Tensor) -> Tensor:
        return self.concatenate(side, trained, frozen if side == "A" else -frozen)

    def difference_form(self, side: Side, trained: Tensor, frozen: Tensor) -> Tensor:
        if side == "A":
            return self.concatenate(side, trained - frozen, frozen)
        return self.concatenate(side, trained, trained - frozen)

    def split_exact(self, side: Side, joined: Tensor) -> Halves:
        trained, second = self.halve(side, joined)
        return trained, second if side == "A" else -second

    def split_difference(self, side: Side, joined: Tensor, unrounded: Tensor | None = None) -> Halves:
        """To rounding, or to the bit if `unrounded` is the A or the B0 that `joined` was made from."""
        first, second = self.halve(side, joined)
        if unrounded is not None and unrounded.shape == first.shape:
            unrounded = unrounded.to(joined)
            halves = (unrounded, second) if side == "A" else (first, unrounded)
            if torch.equal(self.difference_form(side, *halves), joined):
                return halves
        return (first + second, second) if side == "A" else (first, first - second)

    def halves_of(
        self, joined: dict[Side, Tensor], unrounded: dict[Side, Tensor]
    ) -> dict[Side, Halves] | None:
        """Of factors in either form. None if they are not a LoRA-GA adapter's."""
        halves = {side: self.split_exact(side, joined[side]) for side in SIDES}
        if not self.is_frozen_half(halves["A"][1], halves["B"][1]):
            halves = {side: self.split_difference(side, joined[side], unrounded.get(side)) for side in SIDES}
        return halves if self.is_frozen_half(halves["A"][1], halves["B"][1]) else None

    def unpack(self, side: Side, packed: Tensor) -> Tensor:
        """To [block, r, d_in] for A, and [block, d_out, r] for B."""
        if side == "A":
            return rearrange(packed.flatten(1), "(block r) d -> block r d", block=self.blocks)
        return rearrange(packed.flatten(1), "(g d) (r e) -> (g e) d r", g=self.groups, e=self.experts)

    def pack(self, side: Side, blocks: Tensor, like: tuple[int, ...]) -> Tensor:
        """The inverse of `unpack`. `like` gives the kernel axes; the rank may differ from its."""
        if side == "A":
            return rearrange(blocks, "block r d -> (block r) d").reshape(-1, *like[1:])
        packed = rearrange(blocks, "(g e) d r -> (g d) (r e)", e=self.experts)
        return packed.reshape(like[0], -1, *like[2:])

    def as_rows(self, side: Side, stack: Tensor) -> Tensor:
        """Several layers' packed factors as [(layer block), r, d], where d is d_in for A and d_out for B."""
        if side == "A":
            return rearrange(stack.flatten(2), "n (block r) d -> (n block) r d", block=self.blocks)
        return rearrange(stack.flatten(2), "n (g d) (r e) -> (n g e) r d", g=self.groups, e=self.experts)

    def from_rows(self, side: Side, rows: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The inverse of `as_rows`. `shape` is one packed factor's."""
        if side == "B":
            rows = rearrange(rows, "(n g e) r d -> n (g d) (r e)", g=self.groups, e=self.experts)
        return rows.contiguous().view(-1, *shape)

    def is_frozen_half(self, a0: Tensor, b0: Tensor) -> bool:
        """Whether, in each block, A0's rows and B0's columns are orthogonal and of one length.

        Every LoRA-GA init has this, and a plain fallback's zeros do. Half of a trained LoRA does not,
        which tells the two apart from the tensors alone. The tolerance allows for bf16.
        """
        a, b = self.unpack("A", a0.float()), self.unpack("B", b0.float())
        grams = torch.stack([einsum(a, a, "n i d, n j d -> n i j"), einsum(b, b, "n d i, n d j -> n i j")])
        squared_norm = grams[0, :, :1, :1]
        expected = squared_norm * torch.eye(a.shape[1], dtype=a.dtype, device=a.device)
        return bool(((grams - expected).abs() <= 0.03 * squared_norm).all())
