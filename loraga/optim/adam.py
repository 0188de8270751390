"""Adam with Nesterov's momentum, in partly whitened coordinates.

With `A = Ã · Pa` and `B = Pb · B̃`, this is NAdam on Ã and B̃. The model keeps A and B themselves, so the
gradients are multiplied by P on the way in, and the updates on the way out. An update's singular values are
evened out first, or one direction would take most of a step, and the other ranks would idle.

P's directions are learned in the first steps, and from then on mostly follow each batch's noise, while the
others still gain from every row. So the updates' P is raised to a power that grows over the run.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from loraga.distributed.sharding import compute_device, local, sharded_like, summed_over_shards, whole
from loraga.errors import LoraGAError, warn
from loraga.maths.halves import SIDES, Layout
from loraga.maths.lowrank import evened
from loraga.maths.whitening import Whitener
from loraga.model.snapshot import full_precision
from loraga.optim import rise

# A factor's entries in the optimizer's state: "basis", "shrink", and the numbers "side", "experts", "groups".
# An A has "is_paced". Unless it starts at zero, its updates are multiplied by its group's "pace".
# A head's weight has the entries of an A, and a "gain" that multiplies its updates.
Coordinates = dict[str, Any]
LAST_EXPONENT = 5.5  # of the updates' P, at the run's last step. At the first it is 1
_SHARED_BY_A_STACK = "step", "side", "experts", "groups", "gain", "is_paced"
HIDDEN_FACTORS = (
    "The engine hides A and B from the optimizer, as DeepSpeed does, so only the whitened init applies, and "
    "the steps are not whitened. For the whole recipe use DDP or FSDP2."
)


class WhitenedAdam(torch.optim.Optimizer):
    """Only the factors and a head's weights are whitened. Gradients are clipped in the step's coordinates.

    `coordinates` is called at the first step, not before: by then an engine may have replaced the
    Parameters, and a callback has run the init. From there on they are part of the state.
    `steps` is the run's length. Without it, P stays as it is.
    """

    _coordinates: Callable[[], dict[Tensor, Coordinates]] | None = None  # a pickle leaves it behind

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float],
        *,
        coordinates: Callable[[], dict[Tensor, Coordinates]],
        steps: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        max_grad_norm: float | None = 1,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # A sharded loader restores only the keys that are here, and fails on one that its checkpoint lacks.
        # So a key that is added after a release needs a migration.
        rise.allow(settings, rise.Limits())
        super().__init__(params, settings | {"max_grad_norm": max_grad_norm, "steps": steps, "pace": 1.0})
        self._coordinates = coordinates

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._start_states()
        stacks = [(group, stack) for group in self.param_groups for stack in self._stacks(group["params"])]
        with full_precision(stack[0].device for _, stack in stacks):
            gradients = [self._whitened(stack, [p.grad for p in stack]) for _, stack in stacks]
            self._clip(gradients)
            for group in self.param_groups:
                pairs = zip(stacks, gradients, strict=True)
                self._note_rise(group, [(stack, each) for (its, stack), each in pairs if its is group])
            for group, stack in stacks:
                directions = self._adam(group, stack, gradients.pop(0))
                first = self.state[stack[0]]
                exponent = _exponent(first["step"], group.get("steps"))
                updates = self._whitened(stack, directions, exponent, even=_is_factor(first))
                values = [local(parameter) for parameter in stack]
                if group["weight_decay"]:
                    torch._foreach_mul_(values, 1 - group["lr"] * group["weight_decay"])
                size = float(group["lr"]) * first.get("gain", 1)
                if first.get("is_paced"):  # a rise is for the other factor, until that catches up
                    size *= max(1, group.get("pace", 1) / group.get("rise", 1))
                torch._foreach_add_(values, list(map(local, updates)), alpha=-size)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not all("max_grad_norm" in group for group in state_dict["param_groups"]):
            raise LoraGAError(
                "This state is another optimizer's, and the whitened step cannot go on from it. Resume with "
                "the optimizer that the run had: in a Trainer, without the callback if the run had none."
            )
        lengths = [group.get("steps") for group in self.param_groups]
        super().load_state_dict(state_dict)
        for group, steps in zip(self.param_groups, lengths, strict=True):
            if steps and group.get("steps"):  # the run may have been extended, as its schedule has
                group["steps"] = steps
        # torch has cast all state to the Parameters' dtype, and ours has dtypes of its own.
        saved_keys = (key for group in state_dict["param_groups"] for key in group["params"])
        for key, parameter in zip(saved_keys, self._parameters(), strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                if isinstance(value, Tensor):
                    device = compute_device(parameter) if name in Whitener._fields else parameter.device
                    self.state[parameter][name] = value.to(device, copy=True)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _start_states(self) -> None:
        new = [p for p in self._parameters() if p.requires_grad and not self.state.get(p)]
        if not new or all(parameter.grad is None for parameter in new):
            return
        known = self._coordinates() if self._coordinates else {}
        if known and not self.state and not any(parameter in known for parameter in new):
            warn(HIDDEN_FACTORS)
        for parameter in new:
            zeros = torch.zeros_like(parameter, dtype=torch.promote_types(parameter.dtype, torch.float32))
            self.state[parameter] = {"step": 0, "exp_avg": zeros, "exp_avg_sq": zeros.clone()}
            self.state[parameter] |= known.get(parameter, {})

    def _stacks(self, parameters: list[Tensor]) -> list[list[Tensor]]:
        """Parameters that can go through the same products together."""
        stacks = defaultdict(list)
        for parameter in parameters:
            if parameter.grad is not None:
                numbers = map(self.state[parameter].get, _SHARED_BY_A_STACK)
                place = getattr(parameter, "device_mesh", None), getattr(parameter, "placements", None)
                key = parameter.shape, parameter.dtype, parameter.device, *place, *numbers
                stacks[key].append(parameter)
        return list(stacks.values())

    def _whitened(
        self, stack: list[Tensor], tensors: list[Any], exponent: float = 1, even: bool = False
    ) -> list[Tensor]:
        """New tensors, in the Parameters' own shapes and shards."""
        first, dtype = self.state[stack[0]], self.state[stack[0]]["exp_avg"].dtype
        if "basis" not in first:
            return [_placed_like(tensor, stack[0]).to(dtype, copy=True) for tensor in tensors]
        side, layout = SIDES[first["side"]], Layout(first["experts"], first["groups"])
        whitener = Whitener(*(torch.cat([self.state[p][name] for p in stack]) for name in Whitener._fields))
        rows = layout.as_rows(side, torch.stack(list(map(whole, tensors))).to(dtype))
        rows = evened(rows) if even else rows
        packed = layout.from_rows(side, whitener.power(exponent)(rows), stack[0].shape)
        return [sharded_like(each, stack[0]) for each in packed.unbind()]

    def _clip(self, gradients: list[list[Tensor]]) -> None:
        if not gradients or not (most := self.param_groups[0]["max_grad_norm"]):
            return
        norms = [
            whole(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(each)))) for each in gradients
        ]
        norm = torch.linalg.vector_norm(torch.stack([each.to(norms[0]) for each in norms]))
        factor = (most / (norm + 1e-6)).clamp(max=1)
        for stack in gradients:
            torch._foreach_mul_(list(map(local, stack)), factor.to(stack[0].device))

    def _note_rise(self, group: dict[str, Any], stacks: list[tuple[list[Tensor], list[Tensor]]]) -> None:
        """Only whitened factors count: an engine that hides them gives each rank other numbers."""
        sums, count = [], 0
        for stack, gradients in stacks:
            first = self.state[stack[0]]
            if _is_factor(first) and rise.is_open(group, step := first["step"] + 1):
                means, squares = ([self.state[p][name] for p in stack] for name in ("exp_avg", "exp_avg_sq"))
                now, mean, square = (torch.stack(list(map(local, t))) for t in (gradients, means, squares))
                ours = rise.agreements(now, mean, square, group, step).sum()
                sums.append(summed_over_shards(ours, stack[0]))
                count += len(stack) * stack[0].numel()
        if sums:  # the step's one wait for the device
            rise.note(group, float(sum(each.to(sums[0]) for each in sums)) / count)

    def _adam(self, group: dict[str, Any], stack: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        """Overwrites the gradients with Adam's directions."""
        states, (beta1, beta2) = [self.state[parameter] for parameter in stack], group["betas"]
        for state in states:
            state["step"] += 1
        step, shards = states[0]["step"], list(map(local, gradients))
        means, squares = ([local(state[name]) for state in states] for name in ("exp_avg", "exp_avg_sq"))
        torch._foreach_lerp_(means, shards, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, shards, shards, 1 - beta2)
        sizes = torch._foreach_div(squares, 1 - beta2**step)
        torch._foreach_sqrt_(sizes)
        torch._foreach_add_(sizes, group["eps"])
        # The mean as it would be one step on, if this gradient came again.
        torch._foreach_mul_(shards, (1 - beta1) / (1 - beta1**step))
        torch._foreach_add_(shards, means, alpha=beta1 / (1 - beta1 ** (step + 1)))
        torch._foreach_div_(shards, sizes)
        return gradients


def _is_factor(state: dict[str, Any]) -> bool:
    return "basis" in state and "gain" not in state


def _exponent(step: int, steps: int | None) -> float:
    progress = min(1, (step - 1) / max(1, steps - 1)) if steps else 0
    return 1 + (LAST_EXPONENT - 1) * progress


def _placed_like(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Under tensor parallelism a gradient may still be a sum that is spread over the ranks."""
    if isinstance(gradient, DTensor) and isinstance(parameter, DTensor):
        return gradient.redistribute(placements=parameter.placements)
    return gradient
