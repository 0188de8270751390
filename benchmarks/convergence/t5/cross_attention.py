"""Cross-attention for very short targets: project the few queries, instead of every key and value."""

from functools import partial
from typing import Any

from einops import einsum, rearrange
from torch import Tensor, nn
from transformers.models.t5.modeling_t5 import T5LayerCrossAttention


def project_queries_only(model: nn.Module) -> None:
    """For adapters without dropout, and passes without a cache."""
    for layer in model.modules():
        if isinstance(layer, T5LayerCrossAttention):
            layer.EncDecAttention.forward = partial(_attend, layer.EncDecAttention)


def _attend(
    attention: Any, hidden: Tensor, mask: Tensor, key_value_states: Tensor, **_: Any
) -> tuple[Tensor, None, None]:
    heads, source = attention.n_heads, key_value_states
    to_key, to_value = (
        rearrange(_weight(w), "(h d) m -> h d m", h=heads) for w in (attention.k, attention.v)
    )
    queries = rearrange(attention.q(hidden), "b t (h d) -> b h t d", h=heads)
    wanted = einsum(queries, to_key, "b h t d, h d m -> b h t m")
    shares = (einsum(wanted, source, "b h t m, b s m -> b h t s") + mask).softmax(-1)
    shares = nn.functional.dropout(shares, attention.dropout, attention.training)
    found = einsum(shares, source, "b h t s, b s m -> b h t m")
    values = einsum(found, to_value, "b h t m, h d m -> b t h d")
    return attention.o(rearrange(values, "b t h d -> b t (h d)")), None, None


def _weight(layer: Any) -> Tensor:
    if isinstance(layer, nn.Linear):
        return layer.weight
    return layer.base_layer.weight + layer.get_delta_weight("default")
