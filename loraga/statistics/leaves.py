"""A loss may reach trainable tensors outside the model, such as a text encoder's beside a UNet."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


@contextmanager
def gradients_kept(loss: Tensor) -> Iterator[None]:
    """A backward pass in the block leaves no trace in `.grad`, or the run's first step would take it in.

    `backward(inputs=...)` would be shorter, but reentrant checkpoints refuse it.
    """
    before = [(leaf, leaf.grad) for leaf in _leaves(loss)]
    try:
        for leaf, _ in before:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in before:
            leaf.grad = gradient


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    waiting: list[Any] = [loss.grad_fn]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
            yield from _behind_a_checkpoint(node)


def _behind_a_checkpoint(node: Any) -> Iterator[Tensor]:
    """A reentrant one has no graph until the backward pass, but it knows the module that it will run."""
    function = getattr(node, "run_function", None)
    for part in (function.func, *function.args) if isinstance(function, partial) else (function,):
        if isinstance(module := getattr(part, "__self__", part), nn.Module):
            yield from (parameter for parameter in module.parameters() if parameter.requires_grad)
