"""A split layer's state dict: joined when it is read, and split when it is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from loraga.adapter.split import offset
from loraga.adapter.split.containers import (
    check_halves_match,
    frozen_half,
    frozen_name,
    remove_split,
    split_of,
    splits_of,
    write_halves,
)
from loraga.adapter.split.mirror import mirror
from loraga.compat import peft_private, torch_private
from loraga.distributed.sharding import is_zero3, sharded_like, whole
from loraga.errors import LoraGAError
from loraga.maths.halves import SIDES, Halves, Side
from loraga.model.kinds import target_of
from loraga.model.targets import Target

StateDict = dict[str, Any]
# Training moves a factor a little way from its start. A plain LoRA's has nothing in common with ours.
LEAST_COSINE_TO_THE_START = 0.3

_apart = ContextVar("apart", default=False)


@contextmanager
def halves_apart() -> Iterator[None]:
    """In this block a state dict holds the trained and the frozen half as they are."""
    token = _apart.set(True)
    try:
        yield
    finally:
        _apart.reset(token)


def keys_of(target: Target, side: Side, prefix: str) -> tuple[str, str]:
    """The keys of the trained half, which is PEFT's key for the factor, and of the frozen half."""
    container = f"{prefix}{target.container_name(side)}"
    leaf = "" if target.bare_factors else ".weight"
    return f"{container}.{target.adapter}{leaf}", f"{container}.{frozen_name(target.adapter)}"


def join_on_save(layer: Any, state: StateDict, prefix: str, _: Any = None) -> None:
    if (hotswap := peft_private.hotswap_under_way()) and hotswap[1] in splits_of(layer):
        _make_stock(target_of(layer, hotswap[1]), hotswap[0], state, prefix)
    for adapter, split in splits_of(layer).items():
        target = target_of(layer, adapter)
        if split.in_weights:
            marker = f"{prefix}base_layer.{offset.marker_name(adapter)}"
            state[marker] = torch.tensor(split.in_weights, dtype=torch.float64, device="cpu")
            if torch_private.leaves_out_frozen_parameters():
                del state[marker]  # with the weight that it describes
        if _apart.get() or torch_private.saving_to_reshard():
            continue
        for side in SIDES:
            key, frozen_key = keys_of(target, side, prefix)
            # ZeRO-3's own checkpoints hold an empty stand-in for the trained half. Those stay apart.
            if frozen_key in state and key in state and state[key].numel() > 0:
                del state[frozen_key]
                state[key] = _joined(target, side)


def _joined(target: Target, side: Side) -> Tensor:
    """The exact form. Like any entry of a state dict, it follows the model, and writes reach the model."""
    parameter, frozen = target.parameter(side), frozen_half(target, side)
    writes = torch_private.writes_so_far(parameter)

    @torch.inference_mode(False)
    def join() -> Tensor:
        trained = whole(parameter.detach())
        check_halves_match(trained, frozen)
        place = "meta" if trained.is_meta else "cpu"  # on the host, so that saving needs no device memory
        return target.layout.exact_form(side, trained.to(place), frozen.to(place).to(trained.dtype))

    def catch_up(joined: Tensor) -> None:
        nonlocal writes
        if writes != (writes := torch_private.writes_so_far(parameter)):
            joined.data.copy_(join())

    def write_back(joined: Tensor) -> None:
        nonlocal writes
        write_halves(parameter, frozen, target.layout.split_exact(side, joined))
        writes = torch_private.writes_so_far(parameter)

    sharded = isinstance(parameter, DTensor) or is_zero3(parameter)  # catching up would be a collective
    return mirror(join(), write_back, None if sharded else catch_up)


def _make_stock(target: Target, model: Any, state: StateDict, prefix: str) -> None:
    """Hotswapping overwrites the Parameters in place, so they must hold all of the adapter."""
    offset.release(target.layer)
    for side in SIDES:
        parameter, (key, frozen_key) = target.parameter(side), keys_of(target, side, prefix)
        frozen = state.pop(frozen_key).to(parameter)
        parameter.grad, parameter.data = None, target.layout.difference_form(side, parameter.data, frozen)
        state[key] = parameter.detach()
    state.pop(f"{prefix}base_layer.{offset.marker_name(target.adapter)}", None)
    remove_split(target)
    model.peft_config[target.adapter].record = None


def split_on_load(layer: Any, state: StateDict, prefix: str, *_: Any) -> None:
    for adapter, split in splits_of(layer).items():
        target = target_of(layer, adapter, prefix.rstrip("."))
        keys = {side: keys_of(target, side, prefix) for side in SIDES}
        if any(key in state for key, _ in keys.values()):
            if not all(frozen_key in state for _, frozen_key in keys.values()):
                halves = checked_halves(target, {side: state.get(keys[side][0]) for side in SIDES})
                for side, (key, frozen_key) in keys.items():
                    trained, state[frozen_key] = (_own_copy(half) for half in halves[side])
                    state[key] = sharded_like(trained, target.parameter(side))
            # An engine may reload the state that it took before the init. That one is all zeros.
            zero_side = state[keys[target.zero_side][0]]
            if state[keys["A"][1]].any() or (not isinstance(zero_side, DTensor) and zero_side.any()):
                split.status.pending = False
        frozen = [state.setdefault(keys[side][1], frozen_half(target, side)) for side in SIDES]
        _follow_offset(target, state, prefix, frozen)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def checked_halves(target: Target, given: dict[Side, Any]) -> dict[Side, Halves]:
    """The trained and frozen halves of two factors in either joined form, or of this adapter's own trained
    half. Refuses what is not a LoRA-GA adapter's."""
    if all(given[side] is not None and given[side].shape == target.shape(side) for side in SIDES):
        halves = {side: (whole(given[side]), frozen_half(target, side)) for side in SIDES}
        if all(_started_at(*pair) for pair in halves.values()):
            return halves
    for axis, side in enumerate(SIDES):
        expected = list(target.shape(side))
        expected[axis] *= 2
        found = None if given[side] is None else list(given[side].shape)
        if found != expected:
            raise LoraGAError(
                f"The checkpoint does not fit {target.name}: its lora_{side} has shape {found}, not "
                f"{expected}. It is a plain LoRA, has another rank or base model, or lacks the frozen half: "
                "take the tensors from state_dict() or get_peft_model_state_dict, not named_parameters()."
            )
    joined = {side: whole(given[side]) for side in SIDES}
    if (found_halves := target.layout.halves_of(joined, split_of(target).unrounded)) is None:
        raise LoraGAError(
            f"The checkpoint is not a LoRA-GA run: {target.name} has no frozen half. Load a plain or "
            "exported LoRA with PeftModel.from_pretrained."
        )
    return found_halves


def _started_at(trained: Tensor, frozen: Tensor) -> bool:
    trained, frozen = trained.to(frozen.device).float().flatten(), frozen.float().flatten()
    return bool(trained @ frozen >= LEAST_COSINE_TO_THE_START * trained.norm() * frozen.norm())


def _follow_offset(target: Target, state: StateDict, prefix: str, new: list[Tensor]) -> None:
    """See that the base weight ends up offset by the frozen half that is being loaded."""
    ours, name = split_of(target).in_weights, offset.marker_name(target.adapter)
    marker_key, weight_key = f"{prefix}base_layer.{name}", f"{prefix}base_layer.weight"
    own_marker, marker = getattr(target.base, name, None), state.pop(marker_key, 0)
    if own_marker is not None:
        state[marker_key] = own_marker
    # torch's distributed loader fills the gaps in a checkpoint with the model's own tensors.
    if weight_key in state and marker is not own_marker:
        if (theirs := float(marker)) != ours:
            state[weight_key] = state[weight_key].detach().clone()
            offset.shift(target, state[weight_key], theirs - ours, *new)
    elif ours:
        old = [frozen_half(target, side) for side in SIDES]
        if not all(torch.equal(before, after.to(before)) for before, after in zip(old, new, strict=True)):
            offset.shift(target, target.weight, ours, *old)
            offset.shift(target, target.weight, -ours, *new)
