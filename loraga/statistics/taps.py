"""Hooks that hand each layer's input and output gradient to a sink, while all weights stay frozen."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from loraga.compat import peft_private
from loraga.compat.lightning_private import allow_plain_backward
from loraga.compat.torch_private import is_compiled
from loraga.distributed.sharding import has_master_copy
from loraga.errors import LoraGAError
from loraga.model.norms import held_in_eval_mode
from loraga.model.snapshot import autocast_dtypes
from loraga.model.subject import Subject
from loraga.model.targets import Target

Sink = Callable[[Target, Tensor, Tensor], None]


class _Tap(torch.autograd.Function):
    """The identity on `y`, whose backward pass reports `x` and `dy`.

    Saving `x` through autograd, not in a closure, lets gradient checkpointing drop and recompute it.
    `anchor` needs a gradient, so the backward pass comes here even if `y` needs none.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, anchor: Tensor, x: Tensor | None, report: Any) -> Tensor:
        ctx.report = report
        ctx.save_for_backward(x)
        return y.detach()  # not a view, so a later in-place activation is allowed

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None]:
        if ctx.report is not None:
            ctx.report(ctx.saved_tensors[0], dy)
        return dy if ctx.needs_input_grad[0] else None, None, None, None


class Taps:
    """Changes the model's modes and `requires_grad`: use it under a snapshot."""

    def __init__(self, subject: Subject, sink: Sink, head: Iterable[Target] = ()) -> None:
        self._subject, self._sink, self._head = subject, sink, head
        self._anchor = torch.zeros((), requires_grad=True)
        self._parameters = list(subject.runner.parameters())
        self._tripwires: set[Tensor] = set()
        self._untapped = {
            layer
            for target in subject.targets
            if target.why_unsupported
            for layer in target.layer.modules()
            if isinstance(layer, LoraLayer)
        }
        self.saw_fp16 = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        subject = self._subject
        subject.activate()
        allow_plain_backward(subject.runner)
        held = held_in_eval_mode(subject.runner)
        subject.runner.train()  # as in training; transformers also checkpoints only in this mode
        for module in held:
            module.training = False
        with ExitStack() as hooks:
            if any(map(is_compiled, subject.runner.modules())):  # each layer's hooks would recompile it
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
            for module in _trainable_leaves(subject.runner):
                hooks.enter_context(module.register_forward_hook(self._keep_in_graph))
            for target in subject.targets:
                if target.layer in self._untapped:
                    continue
                self._skip_adapter(target, hooks)
                if target.parameter_name:
                    self._tap_parameter(target, hooks)
                else:
                    self._tap_layer(target, hooks)
                    self._watch_for_bypass(target, hooks)
            for target in self._head:
                self._tap_layer(target, hooks)
            yield

    def freeze(self) -> None:
        """Keep autograd away from every `.grad`.

        Call it before each pass: a loss such as DPO's switches adapters, which unfreezes them.
        """
        for parameter in self._parameters:
            parameter.requires_grad = parameter in self._tripwires
        for layer in self._untapped:
            peft_private.set_active_adapters(layer, _others(layer, self._subject.adapter))

    def _skip_adapter(self, target: Target, hooks: ExitStack) -> None:
        """The fresh adapter adds zero, so the layer's forward pass need not run it."""
        before = []

        def switch_off(layer: Any, _: Any) -> None:
            before.append(layer.active_adapters)
            peft_private.set_active_adapters(layer, _others(layer, target.adapter))

        def switch_on(layer: Any, *_: Any) -> None:
            if before:
                peft_private.set_active_adapters(layer, before.pop())

        hooks.enter_context(target.layer.register_forward_pre_hook(switch_off))
        hooks.enter_context(target.layer.register_forward_hook(switch_on, always_call=True))

    def _watch_for_bypass(self, target: Target, hooks: ExitStack) -> None:
        """The layer's forward skips the adapter, so only code that goes around it gives it a gradient."""
        parameter = target.parameter(target.zero_side)
        if has_master_copy(parameter) or isinstance(parameter, DTensor):
            return  # the engine counts on which parameters train; such kernels do not run under one

        def refuse(_: Tensor) -> None:
            raise LoraGAError(
                f"Other code computes {target.name} from its weights and bypasses its forward, as Unsloth's "
                "and axolotl's LoRA kernels do, so its gradient cannot be seen. Call loraga.init before "
                "those kernels are patched in, or switch them off."
            )

        self._tripwires.add(parameter.requires_grad_())
        hooks.enter_context(parameter.register_hook(refuse))

    def _tap(self, target: Target, y: Tensor, x: Tensor | None) -> Tensor:
        # bitsandbytes casts to its compute dtype and back, and autocast leaves an embedding in fp32.
        dtypes = (
            y.dtype,
            getattr(target.base, "compute_dtype", None),
            *autocast_dtypes({y.device.type}).values(),
        )
        self.saw_fp16 |= torch.float16 in dtypes
        return _Tap.apply(y, self._anchor, x, partial(self._sink, target))

    def _tap_layer(self, target: Target, hooks: ExitStack) -> None:
        def tap(_: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
            x = args[0] if args else kwargs.get("x", kwargs.get("input"))
            return self._tap(target, y, x.detach()) if torch.is_grad_enabled() else y

        hooks.enter_context(target.layer.register_forward_hook(tap, with_kwargs=True))

    def _tap_parameter(self, target: Target, hooks: ExitStack) -> None:
        """How a module uses a bare parameter is its own affair, so autograd forms this gradient, for one
        parameter at a time. PEFT's training of such a layer forms it too."""
        name, originals = str(target.parameter_name), []

        def swap_in(module: nn.Module, _: Any) -> None:
            originals.append(module._parameters[name])
            module._parameters[name] = self._tap(target, originals[-1], None)  # type: ignore[assignment,arg-type]

        def swap_out(module: nn.Module, *_: Any) -> None:
            if originals:
                module._parameters[name] = originals.pop()

        hooks.enter_context(target.base.register_forward_pre_hook(swap_in))
        hooks.enter_context(target.base.register_forward_hook(swap_out, prepend=True, always_call=True))

    def _keep_in_graph(self, _: nn.Module, __: Any, y: Any) -> Any:
        """A reentrant checkpoint gets a backward pass only if its input needs a gradient. In training a
        module such as this one sees to that, but here it is frozen."""
        if isinstance(y, Tensor) and y.is_floating_point() and not y.requires_grad:
            return _Tap.apply(y, self._anchor, None, None)
        return y


def _others(layer: Any, adapter: str) -> list[str]:
    return [name for name in layer.active_adapters if name != adapter]


def _trainable_leaves(model: nn.Module) -> list[nn.Module]:
    factors = {id(m) for layer in model.modules() if isinstance(layer, LoraLayer) for m in layer.modules()}
    return [
        module
        for module in model.modules()
        if id(module) not in factors and any(p.requires_grad for p in module.parameters(recurse=False))
    ]
