"""A language model's own loss, taken over a slice of the tokens at a time.

A pass peaks where its backward half begins: the loss then holds three fp32 tensors of the logits' size. In
slices it holds two, and with a real vocabulary that makes room for the sums.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from loraga.compat.transformers_private import ForCausalLMLoss, causal_loss_replaced, has_stock_causal_loss
from loraga.statistics.batches import IGNORED_LABEL

SLICES = 8


@contextmanager
def sliced_loss(model: nn.Module) -> Iterator[None]:
    """Any other loss than transformers' stock one is left as it is."""
    with ExitStack() as replaced:
        for module in filter(has_stock_causal_loss, model.modules()):
            replaced.enter_context(causal_loss_replaced(module, _in_slices))
        yield


def _in_slices(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = IGNORED_LABEL,
    shift_labels: Tensor | None = None,
    **more: Any,
) -> Tensor:
    if type(logits) is not Tensor:  # slices of a sharded tensor would cross its shards
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **more
        )
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, wanted = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device)
    if len(rows) != len(wanted):
        raise ValueError(f"The model gave logits for {len(rows)} tokens, and there are {len(wanted)} labels.")
    count = (wanted != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    shares = [
        ForCausalLMLoss(some, None, vocab_size, count, ignore_index, theirs, **more)
        for some, theirs in zip(rows.chunk(SLICES), wanted.chunk(SLICES), strict=True)
    ]
    return torch.stack(shares).sum(0)
