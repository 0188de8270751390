"""One backward pass's contribution to a [d_out, d_in] weight gradient, without forming it.

The estimators see only this interface, so a new layer kind needs no change to them. A thin matrix is
held as [k, d] rows, here and in the sums: a CPU makes a wide product up to twice as fast as a tall one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Samples(NamedTuple):
    """Stands for the covariance `Σ weight² · rowᵀ row`."""

    rows: Tensor
    trace: Tensor
    weights: Tensor | None = None  # [rows, 1]


class Term(Protocol):
    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def like(self) -> Tensor:
        """A tensor with the device and the dtype of this term's products."""

    def times(self, v: Tensor) -> Tensor:
        """G times each of [k, d_in] rows."""

    def transposed_times(self, q: Tensor) -> Tensor:
        """Gᵀ times each of [k, d_out] rows."""

    def dense(self) -> Tensor:
        """In fp32 or better."""

    def inputs(self) -> Samples | None:
        """`Σ ‖dy‖² xᵀ x`. The weight leaves out padding, and whatever else the loss does not depend on."""

    def outputs(self) -> Samples:
        """`Σ dyᵀ dy`."""


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """bf16 is used as it is. Sums over tokens would overflow fp16."""
    return dtype if dtype == torch.bfloat16 else torch.promote_types(dtype, torch.float32)


def mixed(shares: Tensor, rows: Tensor) -> Tensor:
    """`sharesᵀ · rows`. On a CPU a copy of the thin side pays for itself in bf16, but not in fp32."""
    return (shares.T.contiguous() if rows.is_cpu and rows.dtype == torch.bfloat16 else shares.T) @ rows


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _row_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True).float()


def _unweighted(rows: Tensor) -> Samples:
    return Samples(rows, _row_norms(rows).square().sum())


@dataclass
class Rows:
    """`dyᵀ · x`, with one row for each token or patch."""

    x: Tensor  # [rows, d_in]
    dy: Tensor  # [rows, d_out]

    def __post_init__(self) -> None:
        dtype = working_dtype(self.dy.dtype)  # under autocast the input may be wider
        self.x, self.dy = self.x.to(dtype), self.dy.to(dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return self.dy.shape[1], self.x.shape[1]

    @property
    def like(self) -> Tensor:
        return self.dy

    def times(self, v: Tensor) -> Tensor:
        return mixed(self.x @ v.to(self.x.dtype).T, self.dy)

    def transposed_times(self, q: Tensor) -> Tensor:
        return mixed(self.dy @ q.to(self.dy.dtype).T, self.x)

    def dense(self) -> Tensor:
        return _precise(self.dy).T @ _precise(self.x)

    def inputs(self) -> Samples:
        return Samples(self.x, (self._dy_norms * _row_norms(self.x)).square().sum(), self._dy_norms)

    def outputs(self) -> Samples:
        return Samples(self.dy, self._dy_norms.square().sum())

    @cached_property
    def _dy_norms(self) -> Tensor:
        return _row_norms(self.dy)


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
    def like(self) -> Tensor:
        return self.dy

    def times(self, v: Tensor) -> Tensor:
        return v[:, self.ids] @ self.dy

    def transposed_times(self, q: Tensor) -> Tensor:
        return self._summed_by_id(self.dy @ q.T).T

    def dense(self) -> Tensor:
        return self._summed_by_id(self.dy).T

    def inputs(self) -> None:
        """This covariance is diagonal, and Adam already evens out a diagonal."""

    def outputs(self) -> Samples:
        return _unweighted(self.dy)

    def _summed_by_id(self, rows: Tensor) -> Tensor:
        # Embedding's own backward kernel: `index_add` sums in no fixed order on a GPU.
        return torch.ops.aten.embedding_dense_backward(rows, self.ids, self.vocabulary, -1, False)


@dataclass
class Whole:
    """A gradient that autograd has already formed.

    Its tokens cannot be told apart, so `Gᵀ G` and `G Gᵀ` stand in for the covariances. Where the tokens'
    gradients are independent, those have the same expected directions.
    """

    gradient: Tensor

    def __post_init__(self) -> None:
        self.gradient = self.gradient.to(working_dtype(self.gradient.dtype))

    @property
    def shape(self) -> tuple[int, int]:
        return self.gradient.shape[0], self.gradient.shape[1]

    @property
    def like(self) -> Tensor:
        return self.gradient

    def times(self, v: Tensor) -> Tensor:
        return v.to(self.gradient.dtype) @ self.gradient.T

    def transposed_times(self, q: Tensor) -> Tensor:
        return q.to(self.gradient.dtype) @ self.gradient

    def dense(self) -> Tensor:
        return _precise(self.gradient)

    def inputs(self) -> Samples:
        return _unweighted(self.gradient)

    def outputs(self) -> Samples:
        return _unweighted(self.gradient.T)
