"""T5's feed-forward layers, without the work on what their ReLU sets to zero: nearly all of it in T5-base.

The loss and the gradients stay the same, and the adapters are not touched. This pays on a CPU only.
"""

from typing import Any

import numpy
import torch
from torch import Tensor, nn
from transformers.models.t5.modeling_t5 import T5DenseActDense


def skip_zeros(model: nn.Module) -> None:
    for block in model.modules():
        if isinstance(block, T5DenseActDense) and isinstance(block.act, nn.ReLU):
            up, down = (getattr(layer, "base_layer", layer) for layer in (block.wi, block.wo))
            if not (up.weight.requires_grad or down.weight.requires_grad):
                _shorten(up, down)
                block.dropout = _NonzeroDropout(block.dropout.p).train(block.training)


def _shorten(up: Any, down: Any) -> None:
    by_input = down.weight.T.contiguous()
    up.forward = lambda x: _SparseGradient.apply(x, up.weight)
    # The zeros get no gradient here, but the ReLU or the dropout that made them would stop it anyway.
    down.forward = lambda x: _sparse_product(x, by_input)


def _sparse_product(sparse: Tensor, dense: Tensor) -> Tensor:
    where, width = _nonzero(sparse), sparse.shape[-1]
    starts = torch.searchsorted(where, torch.arange(0, sparse.numel(), width))
    values = sparse.flatten().index_select(0, where)
    product = nn.functional.embedding_bag(where % width, dense, starts, mode="sum", per_sample_weights=values)
    return product.unflatten(0, sparse.shape[:-1])


def _nonzero(x: Tensor) -> Tensor:
    """Places in the flattened tensor. NumPy finds them several times faster than torch."""
    return torch.from_numpy(numpy.flatnonzero(x.detach().numpy() != 0))


class _SparseGradient(torch.autograd.Function):
    """A frozen linear layer whose output's gradient is mostly zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return nn.functional.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sparse_product(gradient, *ctx.saved_tensors), None


class _NonzeroDropout(nn.Dropout):
    """Draws no random numbers for the zeros."""

    def forward(self, x: Tensor) -> Tensor:
        where = _nonzero(x)
        kept = super().forward(x.flatten().index_select(0, where))
        return x.new_zeros(x.numel()).index_copy_(0, where, kept).view_as(x)
