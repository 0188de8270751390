"""Making PEFT see rank 2r where rank r trains.

PEFT keeps a layer's factors in two dicts, `lora_A` and `lora_B`, and computes with `lora_A[name]`. Only
that lookup is changed: it returns the trained half joined to the frozen one. The modules and Parameters
stay PEFT's own, under their usual names, so optimizers, DDP, FSDP2, tensor parallelism and DeepSpeed
find what they would with plain LoRA. The frozen half is a buffer on the dict.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from loraga.adapter.split.mirror import mirror
from loraga.compat.torch_private import inside_a_forward_pass, keys_being_set
from loraga.distributed.sharding import editing, has_master_copy, is_partitioned, is_under_fsdp, sharded_like
from loraga.errors import LoraGAError, warn
from loraga.maths.halves import SIDES, Halves, Layout, Side
from loraga.model.targets import Target


@dataclass
class Status:
    """What an adapter's layers share."""

    pending: bool = True  # neither estimated nor loaded yet; the frozen half is still zero
    warnings: set[str] = field(default_factory=set)

    def warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            warn(message)

    def check_initialised(self) -> None:
        if self.pending:
            raise LoraGAError(
                "This adapter is still waiting for its LoRA-GA init. Train it with the Trainer that has "
                "the LoraGACallback, or call loraga.init."
            )


@dataclass
class Split:
    """One LoRA-GA adapter's state on one layer, shared by its two dicts."""

    layout: Layout
    status: Status
    in_weights: float = 0.0  # the multiple of B0·A0 that has been subtracted from the base weight
    unrounded: dict[Side, Tensor] = field(default_factory=dict)  # A and B0, while a checkpoint loads

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release pickled `pending` here."""
        vars(self).update({"status": Status(state.pop("pending", False)), "unrounded": {}} | state)


def check_halves_match(trained: Tensor, frozen: Tensor) -> None:
    if trained.shape != frozen.shape and not is_partitioned(trained):
        raise LoraGAError(
            f"A LoRA-GA factor of shape {tuple(frozen.shape)} was replaced by one of {tuple(trained.shape)}. "
            "To change an adapter's shapes, load its save with PeftModel.from_pretrained."
        )


def frozen_name(adapter: str) -> str:
    return f"{adapter}_frozen"


def frozen_half(target: Target, side: Side) -> Tensor:
    return getattr(target.container(side), frozen_name(target.adapter))


def splits_of(layer: Any) -> dict[str, Split]:
    return getattr(layer.lora_A, "splits", None) or getattr(layer.lora_embedding_A, "splits", {})


def split_of(target: Target) -> Split:
    return splits_of(target.layer)[target.adapter]


def add_split(target: Target, status: Status) -> None:
    split = Split(target.layout, status)
    for side in SIDES:
        container, parameter = target.container(side), target.parameter(side)
        if not isinstance(container, _SplitDict):
            # In place: a sharding engine may already hold a reference to this dict.
            container.__class__ = SplitParameters if target.bare_factors else SplitModules
            container.side, container.splits = side, {}
        container.splits[target.adapter] = split
        zeros = torch.zeros(target.shape(side), dtype=parameter.dtype, device=target.device)
        container.register_buffer(frozen_name(target.adapter), zeros)


def remove_split(target: Target) -> None:
    for side in SIDES:
        target.container(side).forget(target.adapter)


def write_halves(parameter: nn.Parameter, frozen: Tensor, halves: Halves) -> None:
    with editing([parameter]):
        parameter.copy_(sharded_like(halves[0].to(parameter.dtype), parameter))
        frozen.copy_(halves[1])


class JoinedFactor:
    """Stands in for PEFT's `lora_A[name]` or `lora_B[name]` module."""

    def __init__(self, module: Any, frozen: Tensor, side: Side, split: Split) -> None:
        self._module, self._frozen, self._side, self._split = module, frozen, side, split

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_module"), name)

    @property
    def weight(self) -> Tensor:
        return _joined(self._module.weight, self._frozen, self._side, self._split)

    def __call__(self, x: Tensor) -> Tensor:
        """Computes with the difference form, which is exactly zero at step 0 and loses nothing in bf16."""
        module, layout, weight = self._module, self._split.layout, self._module.weight
        check_halves_match(weight, self._frozen)
        if weight.requires_grad and torch.is_grad_enabled():
            self._check_can_train()
        if self._split.in_weights:
            return module(x)
        if not (module._forward_hooks or module._forward_pre_hooks or isinstance(weight, DTensor)):
            joined = layout.difference_form(self._side, weight, self._frozen.to(weight))
            return self._apply(x, joined, module.bias)
        # An engine gathers, shards or moves things around the module's call, so it must be called.
        channel = -1 if isinstance(module, nn.Linear) else -1 - len(module.kernel_size)
        if self._side == "A":
            trained, frozen = (y.movedim(channel, 0) for y in (module(x), self.frozen_only(x)))
            return layout.difference_form("A", trained, frozen).movedim(0, channel)
        change, start = (half.movedim(0, channel) for half in layout.halve("A", x.movedim(channel, 0)))
        return module(change + start) - self.frozen_only(start)

    def frozen_only(self, x: Tensor) -> Tensor:
        module, weight = self._module, self._module.weight
        if not isinstance(weight, DTensor) or isinstance(module, FSDPModule):
            return self._apply(x, self._frozen.to(x.dtype), None)
        # Tensor parallel: borrow the module, whose hooks do the communication.
        tensors = {"weight": sharded_like(self._frozen.to(weight.dtype), weight)}
        if module.bias is not None:
            tensors["bias"] = torch.zeros_like(module.bias)
        return torch.func.functional_call(module, tensors, (x,))

    def _check_can_train(self) -> None:
        module, status = self._module, self._split.status
        status.check_initialised()
        if module.weight.element_size() > 2 or torch.compiler.is_compiling():
            return
        if not (has_master_copy(module.weight) or is_under_fsdp(module)):
            status.warn_once(
                f"The adapter trains in {module.weight.dtype}, where most updates to LoRA-GA's large "
                "factors round away. Keep it in fp32. TRL casts it on quantised models: give the trainer "
                "a loraga.LoraGACallback(), which casts it back."
            )

    def _apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if isinstance(self._module, nn.Linear):
            return nn.functional.linear(x, weight, bias)
        return self._module._conv_forward(x, weight, bias)


def _joined(trained: nn.Parameter, frozen: Tensor, side: Side, split: Split) -> Tensor:
    """The difference form, as the one weight that PEFT and other readers expect."""
    if is_partitioned(trained):
        return trained  # empty, as it would be with plain LoRA; PEFT reads only its dtype
    check_halves_match(trained, frozen)
    # Some trainers cast only Parameters. The halves cancel only if both are rounded alike.
    joined = split.layout.difference_form(side, trained, sharded_like(frozen.to(trained), trained))
    if torch.compiler.is_compiling():
        return joined

    def write_back(new: Tensor) -> None:
        if split.in_weights:
            raise LoraGAError(
                'With offset="weights" a factor cannot be written to. Load a state dict instead.'
            )
        check_halves_match(new, joined)
        write_halves(trained, frozen, split.layout.split_difference(side, new))

    return mirror(joined, write_back, _refuse_a_bypass if split.in_weights else None)


def _refuse_a_bypass(_: Tensor) -> None:
    if inside_a_forward_pass():  # PEFT's own asks only for the dtype
        raise LoraGAError(
            "This forward pass reads a layer's factors and base weight itself, as Unsloth's and axolotl's "
            'LoRA kernels do, so with offset="weights" it would subtract the offset twice. Use '
            'offset="adapter".'
        )


class _SplitDict(nn.Module):
    side: Side
    splits: dict[str, Split]

    def forget(self, name: str) -> None:
        if self.splits.pop(name, None) is not None:
            delattr(self, frozen_name(name))

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        """torch's `set_model_state_dict` wants a key for each buffer, and a joined factor has only one."""
        keys = keys_being_set()
        for name, buffer in super().named_buffers(*args, **kwargs):
            if keys is None or any(key.endswith(f".{name}") for key in keys):
                yield name, buffer

    def __delitem__(self, name: str) -> None:
        self.forget(name)
        super().__delitem__(name)  # type: ignore[misc]


class SplitModules(_SplitDict, nn.ModuleDict):
    def __getitem__(self, name: str) -> Any:
        module = self._modules[name]
        if name not in self.splits:
            return module
        return JoinedFactor(module, getattr(self, frozen_name(name)), self.side, self.splits[name])


class SplitParameters(_SplitDict, nn.ParameterDict):
    """For embeddings, whose factors are bare Parameters."""

    def __getitem__(self, name: str) -> Tensor:
        parameter = getattr(self, name)
        if name not in self.splits:
            return parameter
        return _joined(parameter, getattr(self, frozen_name(name)), self.side, self.splits[name])

    def __setitem__(self, name: str, value: Tensor) -> None:
        if name not in self.splits:
            super().__setitem__(name, value)
            return
        # PEFT casts a factor by storing back what it looked up.
        parameter, value = getattr(self, name), value.detach().clone()
        is_cast = torch.equal(self[name].to(value), value)
        parameter.data = parameter.data.to(value)
        if not is_cast:
            halves = self.splits[name].layout.split_difference(self.side, value)
            write_halves(parameter, getattr(self, frozen_name(name)), halves)

    def items(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, getattr(self, name)) for name in self.keys())

    def values(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.items())
