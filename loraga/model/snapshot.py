"""Putting a model and the random state back as they were."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from loraga.model.weights import is_quantised


class Snapshot:
    """Each module's class, attributes, children, hooks and mode; `requires_grad`; buffer values.

    Parameter values are not copied: they are too large, and no forward pass changes them.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "__dict__")}
        self._objects = [(item, type(item), dict(vars(item))) for item in (*modules, *configs.values())]
        # Children, hooks and PEFT's per-adapter settings are dicts that change in place.
        self._dicts = [
            (value, tuple(value.items()))
            for module in modules
            for value in vars(module).values()
            if isinstance(value, dict)
        ]
        self._requires_grad = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
        self._buffers = [
            (buffer, buffer.detach().to("cpu", copy=True))
            for module in modules
            if not _keeps_weights_in_buffers(module)
            for buffer in module.buffers(recurse=False)
            if not buffer.is_meta
        ]

    def restore(self) -> None:
        for item, cls, attributes in self._objects:
            if type(item) is not cls:
                item.__class__ = cls
            vars(item).clear()
            vars(item).update(attributes)
        for mapping, items in self._dicts:
            if mapping or items:
                mapping.clear()
                mapping.update(items)
        for parameter, requires_grad in self._requires_grad:
            parameter.requires_grad = requires_grad
        for buffer, values in self._buffers:
            if buffer.shape != values.shape or not torch.equal(buffer.cpu(), values):
                buffer.data = values.to(buffer.device, copy=True)


def _keeps_weights_in_buffers(module: nn.Module) -> bool:
    return any(hasattr(module, name) for name in ("in_features", "infeatures")) and is_quantised(module)


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(model)
    try:
        yield
    finally:
        snapshot.restore()


@contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    snapshot = Snapshot(model)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise


@contextmanager
def own_random_state(model: nn.Module, seed: int) -> Iterator[None]:
    """Dropout, shuffling and augmentation in the block depend on `seed` alone, and leave no trace."""
    devices = {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}
    backends: dict[torch.device, Any] = {device: torch.get_device_module(device) for device in devices}
    device_states = {device: backend.get_rng_state(device) for device, backend in backends.items()}
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        for device, backend in backends.items():
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        for device, backend in backends.items():
            backend.set_rng_state(device_states[device], device)
