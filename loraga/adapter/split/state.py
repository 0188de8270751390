"""A split layer's state dict: joined when it is saved, and split when it is loaded."""

from typing import Any

import torch
from torch import Tensor

from loraga.adapter.split import offset
from loraga.adapter.split.containers import check_halves_match, frozen_half, frozen_name, split_of, splits_of
from loraga.distributed.sharding import sharded_like, whole
from loraga.errors import LoraGAError
from loraga.maths.halves import SIDES, Side
from loraga.model.targets import Kind, Target

StateDict = dict[str, Any]


def _keys(target: Target, side: Side, prefix: str) -> tuple[str, str]:
    """The keys of the trained half, which is PEFT's key for the factor, and of the frozen half."""
    container = f"{prefix}{target.container_name(side)}"
    leaf = "" if target.kind is Kind.EMBEDDING else ".weight"
    return f"{container}.{target.adapter}{leaf}", f"{container}.{frozen_name(target.adapter)}"


def _marker(target: Target, prefix: str) -> str:
    """Says that the weight beside it is offset. Under `base_layer`, PEFT keeps it out of adapter files."""
    return f"{prefix}base_layer.loraga_offset_{target.adapter}"


def join_on_save(layer: Any, state: StateDict, prefix: str, _: Any = None) -> None:
    for adapter, split in splits_of(layer).items():
        target = Target(layer, adapter)
        for side in SIDES:
            key, frozen_key = _keys(target, side, prefix)
            # ZeRO-3's own checkpoints hold an empty stand-in for the trained half. Those stay apart.
            if frozen_key not in state or key not in state or state[key].numel() == 0:
                continue
            trained, frozen = whole(state[key].detach()), state.pop(frozen_key)
            check_halves_match(trained, frozen)
            # On the host, so that saving needs no device memory.
            place = "meta" if trained.is_meta else "cpu"
            state[key] = target.layout.saved_form(side, trained.to(place), frozen.to(place).to(trained.dtype))
        if split.in_weights:
            state[_marker(target, prefix)] = torch.tensor(split.in_weights, dtype=torch.float64)


def split_on_load(layer: Any, state: StateDict, prefix: str, *_: Any) -> None:
    for adapter in splits_of(layer):
        target = Target(layer, adapter, prefix.rstrip("."))
        keys = {side: _keys(target, side, prefix) for side in SIDES}
        if any(key in state for key, _ in keys.values()):
            if not all(frozen_key in state for _, frozen_key in keys.values()):
                halves = checked_halves(target, {side: state.get(keys[side][0]) for side in SIDES})
                for side, (key, frozen_key) in keys.items():
                    trained, state[frozen_key] = (half.contiguous() for half in halves[side])
                    state[key] = sharded_like(trained, target.parameter(side))
            split_of(target).pending = False
        frozen = [state.setdefault(keys[side][1], frozen_half(target, side)) for side in SIDES]
        _follow_offset(target, state, prefix, frozen)


def checked_halves(target: Target, saved: dict[Side, Any]) -> dict[Side, tuple[Tensor, Tensor]]:
    """The trained and frozen halves of two saved factors. Refuses what is not a LoRA-GA adapter's."""
    halves = {}
    for axis, side in enumerate(SIDES):
        expected = list(target.shape(side))
        expected[axis] *= 2
        found = None if saved[side] is None else list(saved[side].shape)
        if found != expected:
            raise LoraGAError(
                f"The checkpoint does not fit {target.name}: its lora_{side} has shape {found}, not "
                f"{expected}. It is a plain LoRA, has another rank or base model, or lacks the frozen half: "
                "take the tensors from state_dict() or get_peft_model_state_dict, not named_parameters()."
            )
        halves[side] = target.layout.split_saved(side, whole(saved[side]))
    if not target.layout.is_frozen_half(halves["A"][1], halves["B"][1]):
        raise LoraGAError(
            f"The checkpoint is not a LoRA-GA run: {target.name} has no frozen half. Load a plain or "
            "exported LoRA with PeftModel.from_pretrained."
        )
    return halves


def _follow_offset(target: Target, state: StateDict, prefix: str, new: list[Tensor]) -> None:
    """See that the base weight ends up offset by the frozen half that is being loaded."""
    ours = split_of(target).in_weights
    theirs = float(state.pop(_marker(target, prefix), 0))
    weight_key = f"{prefix}base_layer.weight"
    if weight_key in state:
        if theirs != ours:
            state[weight_key] = state[weight_key].clone()
            offset.shift(target, state[weight_key], theirs - ours, *new)
    elif ours:
        old = [frozen_half(target, side) for side in SIDES]
        if not all(torch.equal(before, after.to(before)) for before, after in zip(old, new, strict=True)):
            offset.shift(target, target.weight, ours, *old)
            offset.shift(target, target.weight, -ours, *new)
