"""Adam with Nesterov's momentum, in partly whitened coordinates.

With `A = Ã · Pa` and `B = Pb · B̃`, this is NAdam on Ã and B̃. The model keeps A and B themselves, so the
gradients are multiplied by P on the way in, and the updates on the way out. An update's singular values are
evened out first, or one direction would take most of a step, and the other ranks would idle.

P's directions are learned in the first steps, and from then on mostly follow each batch's noise, while the
others still gain from every row. So the updates' P is raised to a power that grows over the run.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from loraga.distributed.sharding import compute_device, local, summed_over_shards
from loraga.errors import LoraGAError, warn
from loraga.maths.whitening import Whitener
from loraga.model.snapshot import full_precision
from loraga.optim import rise
from loraga.optim.stacks import Stack, stacks_of

# A factor's entries in the optimizer's state: "basis", "shrink", and the numbers "side", "experts", "groups".
# An A has "is_paced". Unless it starts at zero, its updates are multiplied by its group's "pace".
# A head's weight has the entries of an A, and a "gain" that multiplies its updates.
Coordinates = dict[str, Any]
LAST_EXPONENT = 5.5  # of the updates' P, at the run's last step. At the first it is 1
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

    _coordinates: Callable[[], dict[Tensor, Coordinates]] = dict  # none, for a pickle that lacks them
    rising_schedule: LambdaLR | None = None  # a copy leaves it behind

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
        stacks = [stack for group in self.param_groups for stack in stacks_of(group, self.state)]
        with full_precision(stack.parameters[0].device for stack in stacks):
            gradients = [stack.whitened(stack.gradients()) for stack in stacks]
            _clip(stacks, gradients, self.param_groups[0]["max_grad_norm"])
            if rise.is_followed(self):
                for group in self.param_groups:
                    _note_rise(group, stacks, gradients)
            for stack in stacks:
                _move(stack, _adam(stack, gradients.pop(0)))
        return loss

    def __getstate__(self) -> dict[str, Any]:
        """A copy from before a factor's first step needs the coordinates too."""
        return super().__getstate__() | {"_coordinates": partial(dict, self._coordinates())}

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
        new = [p for p in self._parameters() if _trains(p) and not self.state.get(p)]
        if not new or all(parameter.grad is None for parameter in new):
            return
        known = self._coordinates()
        are_hidden = any(p.requires_grad for p in known) and known.keys().isdisjoint(self._parameters())
        if are_hidden and not self.state:
            warn(HIDDEN_FACTORS)
        for parameter in new:
            zeros = torch.zeros_like(parameter, dtype=torch.promote_types(parameter.dtype, torch.float32))
            self.state[parameter] = {"step": 0, "exp_avg": zeros, "exp_avg_sq": zeros.clone()}
            self.state[parameter] |= known.get(parameter, {})


def _trains(parameter: Tensor) -> bool:
    """It may have been frozen since the backward pass."""
    return parameter.requires_grad or parameter.grad is not None


def _clip(stacks: list[Stack], gradients: list[Tensor], most: float | None) -> None:
    if not gradients or not most:
        return
    squares = [
        summed_over_shards(torch.linalg.vector_norm(shards, dim=-1).square().sum(), stack.parameters[0])
        for stack, shards in zip(stacks, gradients, strict=True)
    ]
    factor = (most / (_total(squares).sqrt() + 1e-6)).clamp(max=1)
    for shards in gradients:
        shards.mul_(factor.to(shards.device))


def _note_rise(group: dict[str, Any], stacks: list[Stack], gradients: list[Tensor]) -> None:
    """Only whitened factors count: an engine that hides them gives each rank other numbers."""
    sums, count = [], 0
    for stack, shards in zip(stacks, gradients, strict=True):
        step, like = stack.shared["step"] + 1, stack.parameters[0]
        if stack.group is group and stack.is_of_factors and rise.is_open(group, step):
            mean, square = (torch.stack(stack.moments(name)) for name in ("exp_avg", "exp_avg_sq"))
            sums.append(summed_over_shards(rise.agreements(shards, mean, square, group, step).sum(), like))
            count += len(shards) * like.numel()
    if sums:  # the step's one wait for the device
        rise.note(group, float(_total(sums)) / count)


def _total(numbers: list[Tensor]) -> Tensor:
    return torch.stack([each.to(numbers[0]) for each in numbers]).sum()


def _adam(stack: Stack, gradients: Tensor) -> Tensor:
    """Overwrites the gradients with Adam's directions."""
    for state in stack.states:
        state["step"] += 1
    step, (beta1, beta2), each = stack.shared["step"], stack.group["betas"], gradients.unbind()
    means, squares = stack.moments("exp_avg"), stack.moments("exp_avg_sq")
    torch._foreach_lerp_(means, each, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, each, each, 1 - beta2)
    sizes = torch.stack(squares).div_(1 - beta2**step).sqrt_().add_(stack.group["eps"])
    # The mean as it would be one step on, if this gradient came again.
    gradients.mul_((1 - beta1) / (1 - beta1**step))
    torch._foreach_add_(each, means, alpha=beta1 / (1 - beta1 ** (step + 1)))
    return gradients.div_(sizes)


def _move(stack: Stack, directions: Tensor) -> None:
    group, shared = stack.group, stack.shared
    exponent = _exponent(shared["step"], group.get("steps"))
    updates = stack.whitened(directions, exponent, even=stack.is_of_factors)
    values = list(map(local, stack.parameters))
    if group["weight_decay"]:
        torch._foreach_mul_(values, 1 - group["lr"] * group["weight_decay"])
    size = float(group["lr"]) * shared.get("gain", 1)
    if shared.get("is_paced"):  # a rise is for the other factor, until that catches up
        size *= max(1, group.get("pace", 1) / group.get("rise", 1))
    torch._foreach_add_(values, updates.unbind(), alpha=-size)


def _exponent(step: int, steps: int | None) -> float:
    progress = min(1, (step - 1) / max(1, steps - 1)) if steps else 0
    return 1 + (LAST_EXPONENT - 1) * progress
