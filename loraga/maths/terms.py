"""One backward pass's contribution to a [d_out, d_in] weight gradient, without forming it.

The estimators see only this interface, so a new layer kind needs no change to them.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Term(Protocol):
    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def device(self) -> torch.device: ...

    def times(self, v: Tensor) -> Tensor:
        """`G · v`, from [d_in, k]."""

    def transposed_times(self, q: Tensor) -> Tensor:
        """`Gᵀ · q`, from [d_out, k]."""

    def dense(self) -> Tensor: ...


@dataclass
class Rows:
    """`dyᵀ · x`, with one row for each token or patch."""

    x: Tensor  # [rows, d_in]
    dy: Tensor  # [rows, d_out]

    @property
    def shape(self) -> tuple[int, int]:
        return self.dy.shape[1], self.x.shape[1]

    @property
    def device(self) -> torch.device:
        return self.dy.device

    def times(self, v: Tensor) -> Tensor:
        return self.dy.T @ (self.x @ v)

    def transposed_times(self, q: Tensor) -> Tensor:
        return self.x.T @ (self.dy @ q)

    def dense(self) -> Tensor:
        return self.dy.T @ self.x


@dataclass
class Lookups:
    """`Rows` whose `x` is one-hot, held as the positions of its ones."""

    ids: Tensor  # [rows]
    dy: Tensor  # [rows, d_out]
    vocabulary: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.dy.shape[1], self.vocabulary

    @property
    def device(self) -> torch.device:
        return self.dy.device

    def times(self, v: Tensor) -> Tensor:
        return self.dy.T @ v[self.ids]

    def transposed_times(self, q: Tensor) -> Tensor:
        return self._summed_by_id(self.dy @ q)

    def dense(self) -> Tensor:
        return self._summed_by_id(self.dy).T

    def _summed_by_id(self, rows: Tensor) -> Tensor:
        # Embedding's own backward kernel: `index_add` sums in no fixed order on a GPU.
        return torch.ops.aten.embedding_dense_backward(rows, self.ids, self.vocabulary, -1, False)


@dataclass
class Whole:
    """A gradient that autograd has already formed."""

    gradient: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.gradient.shape[0], self.gradient.shape[1]

    @property
    def device(self) -> torch.device:
        return self.gradient.device

    def times(self, v: Tensor) -> Tensor:
        return self.gradient @ v

    def transposed_times(self, q: Tensor) -> Tensor:
        return self.gradient.T @ q

    def dense(self) -> Tensor:
        return self.gradient
