"""What a batch shows of its padding and its labels, whatever its container."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from loraga.compat.transformers_private import shifts_labels
from loraga.statistics.batches import IGNORED_LABEL


class Padding(NamedTuple):
    size: int = 0  # all positions
    real: int = 0

    @classmethod
    def of_masks(cls, masks: Iterable[Any]) -> "Padding":
        return cls._summed(
            # A float one of four axes is added to the scores.
            mask if mask.ndim == 2 else (mask == 0 if mask.is_floating_point() else mask).any(2).any(1)
            for mask in masks
            if isinstance(mask, Tensor) and mask.ndim in (2, 4)
        )

    @classmethod
    def of_labels(cls, model: nn.Module, labels: Iterable[Any]) -> "Padding":
        """Behind an encoder, what has no label. In a causal model, what follows a row's last one."""
        kept = (each != IGNORED_LABEL for each in labels if isinstance(each, Tensor) and each.ndim == 2)
        if is_encoder_decoder(model):
            return cls._summed(kept)
        if shifts_labels(model):
            return cls._summed(each.flip(1).cumsum(1) for each in kept)
        return cls()

    @classmethod
    def _summed(cls, marks: Iterable[Tensor]) -> "Padding":
        counts = [(each.numel(), int(each.count_nonzero())) for each in marks]
        return cls(*map(sum, zip(*counts, strict=True)))


def is_encoder_decoder(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def parts_of(batch: Any) -> list[Mapping[str, Any]]:
    """The model's arguments, as far as they can be told in a batch that only the user's loss unpacks."""
    batch = _as_mapping(batch)
    if isinstance(batch, Mapping) and "input_ids" not in batch and "labels" not in batch:
        return [batch, *_inside(batch)]
    return [batch] if isinstance(batch, Mapping) else _inside(batch)


def _as_mapping(part: Any) -> Any:
    if is_dataclass(part) and not isinstance(part, type):
        return {field.name: getattr(part, field.name, None) for field in fields(part)}
    return part._asdict() if isinstance(part, tuple) and hasattr(part, "_asdict") else part


def _inside(part: Any) -> list[Mapping[str, Any]]:
    """Labels that have no name are known by an ignored one."""
    part = _as_mapping(part)
    if isinstance(part, Mapping) and "input_ids" in part:
        return [part]
    if isinstance(part, Tensor):
        holds_ids = part.dtype == torch.long and part.layout == torch.strided and not part.is_nested
        return [{"labels": part}] if holds_ids and bool((part == IGNORED_LABEL).any()) else []
    members = part.values() if isinstance(part, Mapping) else part if isinstance(part, list | tuple) else []
    return [found for member in members for found in _inside(member)]
