"""`offset="weights"`: the offset lives in the base weight, and the frozen half sits idle."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from loraga.adapter.split.containers import frozen_half, split_of, splits_of
from loraga.compat.torch_versions import uses_tf32
from loraga.distributed.sharding import local, local_indices
from loraga.model.kinds import target_of
from loraga.model.targets import Target

ENTRIES_AT_A_TIME = 2**22


def marker_name(adapter: str) -> str:
    """A buffer that says that the weight beside it is offset. PEFT keeps it out of adapter files."""
    return f"loraga_offset_{adapter}"


@torch.no_grad()
def shift(
    target: Target,
    weight: Tensor,
    multiple: float,
    a0: Tensor,
    b0: Tensor,
    *,
    rewind: list[Callable[[], None]] | None = None,
) -> None:
    """`weight += multiple · b0 · a0` in place, on this rank's shard, with one rounding.

    At any moment, calling what is in `rewind` undoes what has been done.
    """
    shard = local(weight.data)
    dtype = torch.promote_types(shard.dtype, torch.float32)
    left, right = (factor.detach().flatten(1).to(shard.device, dtype) for factor in (b0, a0))
    if isinstance(target.base, Conv1D):
        left, right = right.T, left.T
    if isinstance(weight, DTensor):
        left = left[local_indices(weight, 0)]
        right = right[:, local_indices(weight, 1)] if weight.ndim == 2 else right
    step = max(1, ENTRIES_AT_A_TIME // right.shape[1])
    chunks = list(zip(shard.split(step), left.split(step), strict=True))

    def add(rows: Tensor, part: Tensor, times: float) -> None:
        with torch.autocast(shard.device.type, enabled=False):
            rows.add_((part @ right).view(rows.shape), alpha=times)

    def undo(number: int, before: Tensor) -> None:
        chunks[number][0].copy_(before)
        for chunk in chunks[:number]:
            add(*chunk, -multiple)

    for number, chunk in enumerate(chunks):
        if rewind is not None:
            rewind[:] = [partial(undo, number, chunk[0].clone())]
        add(*chunk, multiple)


def move_into_weights(target: Target, undo: ExitStack | None = None) -> None:
    layer = target.layer
    if undo is not None:
        undo.callback(release, layer)
    if "merge" not in vars(layer):
        layer.register_forward_hook(_add_back, with_kwargs=True)
        # What these do to the base weight outlasts the adapter, so they must find the original.
        for method in ("merge", "delete_adapter"):
            setattr(layer, method, partial(_release_then, layer, method))
        layer.unload_and_optionally_merge_module = partial(_unload, layer)
    _shift_to(target, target.scaling)


def rounding_warning(dtype: torch.dtype | str) -> str:
    return (
        f'offset="weights" rounds the offset weights to {dtype}, so the model starts, and unloads, only '
        'close to the base model. offset="adapter" is exact.'
    )


def release(layer: Any) -> None:
    """Give the base weight back, to rounding. The adapter goes on as with `offset="adapter"`."""
    for adapter in splits_of(layer):
        _shift_to(target_of(layer, adapter), 0.0)


def _shift_to(target: Target, in_weights: float) -> None:
    split = split_of(target)
    before, name = split.in_weights, marker_name(target.adapter)
    if before == in_weights:
        return
    a0, b0 = frozen_half(target, "A"), frozen_half(target, "B")
    rewind: list[Callable[[], None]] = []
    try:
        shift(target, target.weight, before - in_weights, a0, b0, rewind=rewind)
        split.in_weights = in_weights
    except BaseException:
        for undo in rewind:
            undo()
        split.in_weights = before
        raise
    if in_weights:
        target.base.register_buffer(name, torch.tensor(in_weights, dtype=torch.float32, device=target.device))
    elif hasattr(target.base, name):
        delattr(target.base, name)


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
        is_cast = y.element_size() < 4  # by autocast, by FSDP or after the init
        if not torch.compiler.is_compiling() and (is_cast or uses_tf32(y.device)):
            split.status.warn_once(rounding_warning(y.dtype if is_cast else "TF32"))
        if names is None:
            running = adapter in layer.active_adapters and not layer.disable_adapters
            excess = split.in_weights - running * layer.scaling[adapter]
            if excess == 0:
                continue
        else:
            by_row = [split.in_weights - (name == adapter) * layer.scaling[adapter] for name in names]
            excess = torch.tensor(by_row, dtype=torch.float32, device=y.device).view(-1, *[1] * (y.ndim - 1))
        x = (args[0] if args else kwargs["x"]).to(target_of(layer, adapter).parameter("A").dtype)
        offset = layer.lora_B[adapter].frozen_only(layer.lora_A[adapter].frozen_only(x))
        y = (y + offset * excess).to(y.dtype)
    return y
