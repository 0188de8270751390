"""Putting a model and the random state back as they were."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import nn

from loraga.distributed.sharding import compute_device
from loraga.model.weights import is_quantised


class Snapshot:
    """Each module's class, attributes, children, hooks and mode; `requires_grad`; buffer values.

    Parameter values are not copied: they are too large, and no forward pass changes them.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        configs = {id(c): c for m in modules if hasattr(c := vars(m).get("config"), "__dict__")}
        self._objects = [(item, type(item), _entries(vars(item))) for item in (*modules, *configs.values())]
        # Children, hooks and PEFT's per-adapter settings are dicts that change in place.
        dicts = [value for module in modules for value in vars(module).values() if isinstance(value, dict)]
        self._dicts = [(mapping, _entries(mapping)) for mapping in dicts if mapping]
        self._empty = [mapping for mapping in dicts if not mapping]  # nearly all, and so kept more cheaply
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
            _refill(vars(item), attributes)
        for mapping, items in self._dicts:
            _refill(mapping, items)
        for mapping in filter(None, self._empty):
            mapping.clear()
        for parameter, requires_grad in self._requires_grad:
            parameter.requires_grad = requires_grad
        for buffer, values in self._buffers:
            if buffer.shape != values.shape or not torch.equal(buffer.cpu(), values):
                buffer.data = values.to(buffer.device, copy=True)


def _entries(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """A plain copy, whatever the mapping's class."""
    return dict(mapping.items())


def _refill(mapping: dict[Any, Any], items: dict[Any, Any]) -> None:
    """One that has not changed is left alone. It may be frozen, as diffusers' configs are."""
    if list(mapping) != list(items) or not all(map(is_, mapping.values(), items.values())):
        mapping.clear()
        mapping.update(items)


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
def restored_on_error(model: nn.Module) -> Iterator[ExitStack]:
    """Whoever changes a Parameter's values adds the way back to the stack. One handler undoes the values
    and the structure, so that no Ctrl-C can come between the two and keep only one."""
    undo = ExitStack()
    undo.callback(Snapshot(model).restore)
    try:
        yield undo
    except BaseException:
        undo.close()
        raise


def autocast_dtypes(kinds: set[str]) -> dict[str, torch.dtype]:
    """For those kinds of device where autocast is on."""
    return {
        kind: torch.get_autocast_dtype(kind) for kind in kinds - {"meta"} if torch.is_autocast_enabled(kind)
    }


@contextmanager
def full_precision(devices: Iterable[torch.device]) -> Iterator[None]:
    """Switches off the caller's autocast. Each layer's hook comes here, so it must cost little."""
    kinds = autocast_dtypes({"cpu", *(device.type for device in devices)})
    try:
        for kind in kinds:
            torch.set_autocast_enabled(kind, False)
        yield
    finally:
        for kind in kinds:
            torch.set_autocast_enabled(kind, True)


def seeded_state(device: torch.device, seed: int) -> torch.Tensor:
    return torch.Generator(device).manual_seed(seed).get_state()


@contextmanager
def own_random_state(model: nn.Module, seed: int) -> Iterator[None]:
    """Dropout, shuffling and augmentation in the block depend on `seed` alone, and leave no trace."""
    devices = {d for d in map(compute_device, model.parameters()) if d.type not in ("cpu", "meta")}
    backends: dict[torch.device, Any] = {device: torch.get_device_module(device) for device in devices}
    device_states = {device: backend.get_rng_state(device) for device, backend in backends.items()}
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        for device, backend in backends.items():
            backend.set_rng_state(seeded_state(device, seed), device)
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        for device, backend in backends.items():
            backend.set_rng_state(device_states[device], device)
