"""How many tokens and labels a batch holds, whatever its container and its padding. The rate follows both."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loraga.compat.transformers_private import shifts_labels
from loraga.statistics.batches import IGNORED_LABEL, inner_model, supervised_tokens


def by_name(batch: Any) -> dict[str, Any]:
    """The model's arguments, as far as they can be told in a batch that only the user's loss unpacks."""
    batch = _as_mapping(batch)
    return {**_inside(batch), **batch} if isinstance(batch, Mapping) else _inside(batch)


def unpadded_tokens(model: nn.Module, batch: Mapping[str, Any], rows: set[int]) -> float:
    """At the layer that has most. `rows` are the counts that the layers saw, with the padding."""
    mask, labels = _real_positions(model, batch), batch.get("labels")
    share = 1 if mask is None else int(mask.count_nonzero()) / max(1, mask.numel())
    tokens = {count: count * share for count in rows}
    has_a_decoder = getattr(getattr(inner_model(model), "config", None), "is_encoder_decoder", False)
    if has_a_decoder and isinstance(labels, Tensor) and labels.ndim == 2 and labels.numel() in rows:
        # The mask is the encoder's, and the decoder's padding shows in the labels.
        in_the_encoder = tokens[labels.numel()] if mask is not None and mask.shape == labels.shape else 0
        tokens[labels.numel()] = max(in_the_encoder, supervised_tokens(model, batch) or 0)
    return max(tokens.values(), default=0)


def _real_positions(model: nn.Module, batch: Mapping[str, Any]) -> Tensor | None:
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask
    if isinstance(mask, Tensor) and mask.ndim == 4:  # a float one is added to the scores
        return (mask == 0 if mask.is_floating_point() else mask).any(2).any(1)
    if isinstance(labels, Tensor) and labels.ndim == 2 and shifts_labels(inner_model(model)):
        return (labels != IGNORED_LABEL).flip(1).cumsum(1) > 0  # up to each row's last label
    return None


def _as_mapping(part: Any) -> Any:
    if is_dataclass(part) and not isinstance(part, type):
        return {field.name: getattr(part, field.name, None) for field in fields(part)}
    return part._asdict() if isinstance(part, tuple) and hasattr(part, "_asdict") else part


def _inside(part: Any) -> dict[str, Any]:
    """Labels that have no name are known by an ignored one."""
    part = _as_mapping(part)
    if isinstance(part, Mapping) and "input_ids" in part:
        return {**part}
    if isinstance(part, Tensor):
        holds_ids = part.dtype == torch.long and part.layout == torch.strided and not part.is_nested
        return {"labels": part} if holds_ids and bool((part == IGNORED_LABEL).any()) else {}
    members = part.values() if isinstance(part, Mapping) else part if isinstance(part, list | tuple) else []
    return {name: value for member in members for name, value in _inside(member).items()}
