"""Writing a layer's values at step 0 into PEFT's own Parameters."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from loraga.distributed.sharding import editing, gathered, local, sharded_like
from loraga.maths.halves import SIDES, Side
from loraga.model.targets import Target


@dataclass
class Start:
    factors: dict[Side, Tensor]  # [block, r, d_in] and [block, d_out, r]
    estimated: Tensor  # [block]; False for a plain init, whose product is zero by itself


def write(target: Target, start: Start, undo: ExitStack | None = None) -> None:
    """`undo` collects the way back to the fresh values."""
    for side in SIDES:
        parameter = target.parameter(side)
        if undo is not None:
            remember(parameter, undo, is_zero=side == target.zero_side)
        with editing([parameter]):
            packed = target.layout.pack(side, start.factors[side], target.shape(side))
            parameter.copy_(sharded_like(packed.to(parameter.dtype), parameter))


def remember(parameter: nn.Parameter, undo: ExitStack, *, is_zero: bool = False) -> None:
    with gathered([] if is_zero else [parameter]):
        undo.callback(
            _write_shard, parameter, None if is_zero else local(parameter.detach()).to("cpu", copy=True)
        )


def _write_shard(parameter: nn.Parameter, values: Tensor | None) -> None:
    with editing([parameter]):
        local(parameter).copy_(torch.zeros(()) if values is None else values)


def widen_to_fp32(target: Target) -> None:
    for side in SIDES:
        parameter = target.parameter(side)
        if parameter.element_size() < 4:  # also fp8, which torch does not promote
            parameter.data = parameter.data.float()
