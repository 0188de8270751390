"""`offset="weights"`: the offset lives in the base weight, and the frozen half sits idle."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from loraga.adapter.split.containers import frozen_half, split_of, splits_of
from loraga.distributed.sharding import local, local_indices
from loraga.model.targets import Target

ENTRIES_AT_A_TIME = 2**22


@torch.no_grad()
def shift(target: Target, weight: Tensor, multiple: float, a0: Tensor, b0: Tensor) -> None:
    """`weight += multiple · b0 · a0` in place, on this rank's shard, with one rounding."""
    shard = local(weight.data)
    dtype = torch.promote_types(shard.dtype, torch.float32)
    left, right = (factor.flatten(1).to(shard.device, dtype) for factor in (b0, a0))
    if isinstance(target.base, Conv1D):
        left, right = right.T, left.T
    if isinstance(weight, DTensor):
        left = left[local_indices(weight, 0)]
        right = right[:, local_indices(weight, 1)] if weight.ndim == 2 else right
    step = max(1, ENTRIES_AT_A_TIME // right.shape[1])
    with torch.autocast(shard.device.type, enabled=False):
        for rows, part in zip(shard.split(step), left.split(step), strict=True):
            rows.add_((part @ right).view(rows.shape), alpha=multiple)


def move_into_weights(target: Target) -> None:
    layer = target.layer
    if "merge" not in vars(layer):
        layer.register_forward_hook(_add_back, with_kwargs=True)
        # What these do to the base weight outlasts the adapter, so they must find the original.
        for method in ("merge", "delete_adapter"):
            setattr(layer, method, partial(_release_then, layer, method))
        layer.unload_and_optionally_merge_module = partial(_unload, layer)
    _shift_to(target, target.scaling)


def release(layer: Any) -> None:
    """Give the base weight back, to rounding. The adapter goes on as with `offset="adapter"`."""
    for adapter in splits_of(layer):
        _shift_to(Target(layer, adapter), 0.0)


def _shift_to(target: Target, in_weights: float) -> None:
    split = split_of(target)
    if split.in_weights != in_weights:
        halves = frozen_half(target, "A"), frozen_half(target, "B")
        shift(target, target.weight, split.in_weights - in_weights, *halves)
        split.in_weights = in_weights


def _release_then(layer: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    release(layer)
    return getattr(type(layer), method)(layer, *args, **kwargs)


def _unload(layer: Any, merge: bool, safe_merge: bool, adapter_names: list[str] | None) -> Any:
    release(layer)
    if merge:
        layer.merge(safe_merge=safe_merge, adapter_names=adapter_names)
    return layer.get_base_layer()


def _add_back(layer: Any, args: Any, kwargs: Any, y: Tensor) -> Tensor:
    """Undo the offset for the rows on which the adapter is off, and follow a change of its scaling."""
    names = None if layer.disable_adapters else kwargs.get("adapter_names")
    for adapter, split in splits_of(layer).items():
        if not split.in_weights:
            continue
        if names is None:
            running = adapter in layer.active_adapters and not layer.disable_adapters
            excess = split.in_weights - running * layer.scaling[adapter]
            if excess == 0:
                continue
        else:
            by_row = [split.in_weights - (name == adapter) * layer.scaling[adapter] for name in names]
            excess = torch.tensor(by_row, device=y.device).view(-1, *[1] * (y.ndim - 1))
        x = (args[0] if args else kwargs["x"]).to(Target(layer, adapter).parameter("A").dtype)
        offset = layer.lora_B[adapter].frozen_only(layer.lora_A[adapter].frozen_only(x))
        y = (y + offset * excess).to(y.dtype)
    return y
