"""Turning one of PEFT's fresh rank-r layers into a LoRA-GA layer."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from loraga.adapter.split import offset, state
from loraga.adapter.split.containers import add_split, frozen_half, split_of, splits_of
from loraga.distributed.sharding import editing, local, sharded_like, whole
from loraga.maths.halves import SIDES, Side
from loraga.model.targets import Target


@dataclass
class Start:
    """A layer's values at step 0."""

    factors: dict[Side, Tensor]  # [block, r, d_in] and [block, d_out, r]
    has_offset: Tensor  # [block]; False for a plain init, whose product is zero by itself


def attach(target: Target) -> None:
    """Give the layer a frozen half, zero for now. It computes what it did, at twice the rank."""
    layer, adapter = target.layer, target.adapter
    if adapter in splits_of(layer):
        return
    if "update_layer" not in vars(layer):
        layer.register_state_dict_post_hook(state.join_on_save)
        layer.register_load_state_dict_pre_hook(state.split_on_load)
        layer.update_layer = partial(_add_adapter, layer)
    add_split(target)
    layer.r[adapter] *= 2
    layer.lora_alpha[adapter] *= math.sqrt(2) if layer.use_rslora[adapter] else 2


def write(target: Target, start: Start, undo: ExitStack | None = None) -> None:
    """Set both halves of an attached layer. `undo` collects the way back to the fresh values."""
    for side in SIDES:
        parameter, blocks = target.parameter(side), start.factors[side]
        with editing([parameter]):
            if undo is not None:
                before = None if side == target.zero_side else local(parameter).to("cpu", copy=True)
                undo.callback(_write_shard, parameter, before)
            trained = target.layout.pack(side, blocks, target.shape(side))
            parameter.copy_(sharded_like(trained.to(parameter.dtype), parameter))
        frozen = target.layout.pack(side, blocks * start.has_offset[:, None, None], target.shape(side))
        frozen_half(target, side).copy_(frozen.to(parameter.dtype))
    split_of(target).pending = False


def _write_shard(parameter: nn.Parameter, values: Tensor | None) -> None:
    with editing([parameter]):
        local(parameter).copy_(torch.zeros(()) if values is None else values)


def widen_to_fp32(target: Target) -> None:
    """Undo a cast of the trained half. The frozen half is rounded as it was, so that they still cancel."""
    if split_of(target).in_weights:
        return  # the weights hold the unrounded product
    for side in SIDES:
        parameter, frozen = target.parameter(side), frozen_half(target, side)
        if parameter.element_size() == 2:
            frozen.data, parameter.data = frozen.to(parameter.dtype).float(), parameter.data.float()


def create_in_fp32(target: Target, start: Start) -> None:
    """For a layer that PEFT is still building. It has the base's dtype now and is cast to fp32 later,
    which would round the factors on the way."""
    for side in SIDES:
        parameter = target.parameter(side)
        parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, torch.float32))
    attach(target)
    write(target, start)


def _add_adapter(layer: Any, adapter: str, r: int, lora_alpha: float, config: Any, **kwargs: Any) -> None:
    """PEFT's `update_layer`, for a layer that already has a LoRA-GA adapter.

    An adapter made from that one's config starts where that one started. TRL relies on it when it makes
    a reference adapter and copies the Parameters over by name.
    """
    offset.release(layer)  # the new adapter's init may read the base weight
    stock = partial(type(layer).update_layer, layer, adapter, config=config, **kwargs)
    origin = getattr(config, "origin", None)
    if origin not in splits_of(layer):
        stock(r, lora_alpha=lora_alpha)
        return
    stock(r // 2, lora_alpha=lora_alpha / (math.sqrt(2) if config.use_rslora else 2))
    source, twin = Target(layer, origin), Target(layer, adapter)
    frozen = {side: source.layout.unpack(side, frozen_half(source, side)) for side in SIDES}
    has_offset = frozen["A"].any(dim=(1, 2))
    fresh = {side: twin.layout.unpack(side, whole(twin.parameter(side).detach())) for side in SIDES}
    factors = {side: torch.where(has_offset[:, None, None], frozen[side], fresh[side]) for side in SIDES}
    create_in_fp32(twin, Start(factors, has_offset))
