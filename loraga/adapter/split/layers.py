"""Turning one of PEFT's fresh rank-r layers into a split layer."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from loraga.adapter import start
from loraga.adapter.split import offset, state
from loraga.adapter.split.containers import Status, add_split, frozen_half, remove_split, split_of, splits_of
from loraga.compat import peft_private
from loraga.distributed.sharding import whole
from loraga.maths.halves import SIDES
from loraga.model.kinds import target_of
from loraga.model.targets import Target


def attach(target: Target, status: Status) -> None:
    """Give the layer a frozen half, zero for now. It computes what it did, at twice the rank."""
    layer = target.layer
    if "update_layer" not in vars(layer):
        layer.register_state_dict_post_hook(state.join_on_save)
        layer.register_load_state_dict_pre_hook(state.split_on_load)
        layer.update_layer = partial(_add_adapter, layer)
    add_split(target, status)
    layer.r[target.adapter] *= 2


def is_pending(target: Target) -> bool:
    return target.adapter not in splits_of(target.layer) or split_of(target).status.pending


def write(target: Target, values: start.Start, undo: ExitStack | None = None) -> None:
    """Set both halves of an attached layer. `undo` collects the way back to the fresh values."""
    status = split_of(target).status
    if undo is not None:
        undo.callback(setattr, status, "pending", True)
    start.write(target, values, undo)
    for side in SIDES:
        blocks = values.factors[side] * values.estimated[:, None, None]
        frozen = target.layout.pack(side, blocks, target.shape(side))
        frozen_half(target, side).copy_(frozen.to(target.parameter(side).dtype))
    status.pending = False


def widen_to_fp32(target: Target) -> None:
    """Undo a cast of the trained half. The frozen half is rounded as it was, so that they still cancel."""
    if split_of(target).in_weights:
        return  # the weights hold the unrounded product
    for side in SIDES:
        parameter, frozen = target.parameter(side), frozen_half(target, side)
        if parameter.element_size() == 2:
            frozen.data = frozen.to(parameter.dtype).float()
    start.widen_to_fp32(target)


def create(target: Target, values: start.Start) -> None:
    """For a layer that PEFT is still building. It has the base's dtype now and is cast to fp32 later,
    which would round the factors on the way."""
    start.widen_to_fp32(target)
    attach(target, Status())
    write(target, values)


def _add_adapter(layer: Any, adapter: str, r: int, lora_alpha: float, *args: Any, **kwargs: Any) -> None:
    """PEFT's `update_layer`, for a layer that has had a split adapter.

    An adapter made from that one's config starts where that one started. TRL relies on it when it makes
    a reference adapter and copies the Parameters over by name.
    """
    offset.release(layer)  # the new adapter's init may read the base weight
    config, frozen = peft_private.config_being_added(adapter, args, kwargs), None
    if (origin := getattr(config, "origin", None)) in splits_of(layer):
        source = target_of(layer, origin)
        frozen = {side: source.layout.unpack(side, frozen_half(source, side)) for side in SIDES}
    if adapter in splits_of(layer):  # the model is being wrapped again, and PEFT replaces the adapter
        remove_split(target_of(layer, adapter))
    if frozen is None:
        type(layer).update_layer(layer, adapter, r, lora_alpha, *args, **kwargs)
        return
    halved_alpha = lora_alpha / (math.sqrt(2) if config.use_rslora else 2)
    type(layer).update_layer(layer, adapter, r // 2, halved_alpha, *args, **kwargs)
    layer.lora_alpha[adapter] = lora_alpha
    twin, estimated = target_of(layer, adapter), frozen["A"].any(dim=(1, 2))
    fresh = {side: twin.layout.unpack(side, whole(twin.parameter(side).detach())) for side in SIDES}
    factors = {side: torch.where(estimated[:, None, None], frozen[side], fresh[side]) for side in SIDES}
    create(twin, start.Start(factors, estimated))
