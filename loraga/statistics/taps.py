"""Hooks that hand each layer's input and output gradient to a sink, while all weights stay frozen."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from loraga.compat import peft_private
from loraga.model.subject import Subject
from loraga.model.targets import Kind, Target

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

    def __init__(self, subject: Subject, sink: Sink) -> None:
        self._subject, self._sink = subject, sink
        self._anchor = torch.zeros((), requires_grad=True)
        self._parameters = list(subject.runner.parameters())
        self._others: dict[Target, list[str]] = {}
        self.saw_fp16 = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        subject = self._subject
        if subject.adapter not in subject.peft_model.active_adapters:
            subject.peft_model.set_adapter(subject.adapter)
        subject.runner.train()  # as in training; transformers also checkpoints only in this mode
        with ExitStack() as hooks:
            for module in _trainable_leaves(subject.runner):
                hooks.enter_context(module.register_forward_hook(self._keep_in_graph))
            for target in subject.targets:
                self._others[target] = [
                    name for name in target.layer.active_adapters if name != target.adapter
                ]
                if target.kind is Kind.PARAMETER:
                    self._tap_parameter(target, hooks)
                elif target.kind is not Kind.ATTENTION:
                    tap = partial(self._tap_output, target)
                    hooks.enter_context(target.layer.register_forward_hook(tap, with_kwargs=True))
            yield

    def freeze(self) -> None:
        """Skip the fresh adapter, which adds zero, and keep autograd away from every `.grad`.

        Call it before each pass: a loss such as DPO's switches adapters, which undoes both.
        """
        for parameter in self._parameters:
            parameter.requires_grad = False
        for target, others in self._others.items():
            peft_private.set_active_adapters(target.layer, others)

    def _tap(self, target: Target, y: Tensor, x: Tensor | None) -> Tensor:
        self.saw_fp16 |= y.dtype == torch.float16
        return _Tap.apply(y, self._anchor, x, partial(self._sink, target))

    def _tap_output(self, target: Target, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        x = args[0] if args else kwargs["x"]
        return self._tap(target, y, x.detach()) if torch.is_grad_enabled() else y

    def _tap_parameter(self, target: Target, hooks: ExitStack) -> None:
        """How a module uses a bare parameter is its own affair, so autograd forms this gradient, for one
        parameter at a time. PEFT's training of such a layer forms it too."""
        name, originals = target.layer.parameter_name, []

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


def _trainable_leaves(model: nn.Module) -> list[nn.Module]:
    factors = {id(m) for layer in model.modules() if isinstance(layer, LoraLayer) for m in layer.modules()}
    return [
        module
        for module in model.modules()
        if id(module) not in factors and any(p.requires_grad for p in module.parameters(recurse=False))
    ]
