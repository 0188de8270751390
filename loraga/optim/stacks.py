"""Parameters that go through a step's products together.

A step's time on a GPU is that of its calls, and under FSDP2 of its collectives. A stack makes each once.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loraga.distributed.sharding import local, placed_like, shards_of_stack, whole_stack
from loraga.maths.halves import SIDES, Layout
from loraga.maths.lowrank import evened
from loraga.maths.whitening import Whitener

State = dict[str, Any]
_SHARED = "step", "side", "experts", "groups", "gain", "is_paced"


@dataclass
class Stack:
    """Its tensors are [parameter, *shape], and hold this rank's shards."""

    group: dict[str, Any]
    parameters: list[Tensor] = field(default_factory=list)
    states: list[State] = field(default_factory=list)

    @property
    def shared(self) -> State:
        """Its numbers are those of every state."""
        return self.states[0]

    @property
    def is_of_factors(self) -> bool:
        return "basis" in self.shared and "gain" not in self.shared

    def moments(self, name: str) -> list[Tensor]:
        return [local(state[name]) for state in self.states]

    def gradients(self) -> Tensor:
        """A copy, in the moments' dtype."""
        shards = [local(placed_like(parameter.grad, parameter)) for parameter in self.parameters]
        return torch.stack(shards).to(self.shared["exp_avg"].dtype)

    def whitened(self, shards: Tensor, exponent: float = 1, even: bool = False) -> Tensor:
        shared, like = self.shared, self.parameters[0]
        if "basis" not in shared:
            return shards
        side, layout = SIDES[shared["side"]], Layout(shared["experts"], shared["groups"])
        whitener = Whitener(*(torch.cat([state[name] for state in self.states]) for name in Whitener._fields))
        rows = layout.as_rows(side, whole_stack(shards, like))
        rows = whitener.power(exponent)(evened(rows) if even else rows)
        return shards_of_stack(layout.from_rows(side, rows, like.shape), like)


def stacks_of(group: dict[str, Any], states: dict[Tensor, State]) -> list[Stack]:
    """Of the group's Parameters that have a gradient."""
    stacks: dict[Any, Stack] = defaultdict(lambda: Stack(group))
    for parameter in group["params"]:
        if parameter.grad is not None:
            state = states[parameter]
            place = getattr(parameter, "device_mesh", None), getattr(parameter, "placements", None)
            key = parameter.shape, parameter.dtype, parameter.device, *place, *map(state.get, _SHARED)
            stack = stacks[key]
            stack.parameters.append(parameter)
            stack.states.append(state)
    return list(stacks.values())
