"""A simulated accelerator. Its tensors keep their values on the host, and refuse to mix with the host's.

It registers a backend for the whole process, and autograd counts the devices at its first backward pass,
so use it only in a new process.
"""

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from loraga.model import snapshot, weights

TYPE = "second"
DEVICE = f"{TYPE}:0"
aten = torch.ops.aten
# As on a GPU, these may cross between devices, or take their indices from the host.
CROSSING = {aten._to_copy, aten.copy_, aten._foreach_copy_}
INDEXING = {aten.index, aten.index_put_, aten.index_put}


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        tensor = cls._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def untyped_storage(self):
        return self.held.untyped_storage()

    def tolist(self):
        return self.held.tolist()


def _run(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    ours, wanted = [isinstance(tensor, OnDevice) for tensor in tensors], kwargs.get("device")
    if not any(ours) and (wanted is None or wanted.type in ("cpu", "meta")):
        return func(*args, **kwargs)
    strays = [t for t, is_ours in zip(tensors, ours, strict=True) if not is_ours and t.ndim]
    if strays and func.overloadpacket not in CROSSING and not (func.overloadpacket in INDEXING and ours[0]):
        raise RuntimeError(f"{func} got tensors on two devices")
    held_args, held_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
    result = func(*held_args, **held_kwargs | ({"device": torch.device("cpu")} if wanted else {}))
    if func._schema.is_mutable and func._schema.returns:
        return kwargs.get("out", args[0])
    if wanted is not None and wanted.type == "cpu":
        return result
    result = tree_map_only(torch.Tensor, OnDevice, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if func.is_view else result


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return NotImplemented if DTensor in types else _run(func, args, kwargs or {})  # its shards come back


class _FromData(torch.overrides.TorchFunctionMode):
    """These copy to the device below the reach of a dispatch mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.new_tensor:
            return torch.tensor(args[1], dtype=args[0].dtype).to(args[0].device)
        if func is torch.tensor and (device := kwargs.pop("device", None)):
            return func(*args, **kwargs).to(device)
        return func(*args, **kwargs)


def start():
    _setup_privateuseone_for_python_backend(TYPE)
    torch.autograd.set_multithreading_enabled(False)  # the modes are this thread's
    backend = torch.get_device_module(torch.device(DEVICE))
    backend.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    backend.get_rng_state, backend.set_rng_state = lambda _: torch.zeros(0), lambda *_: None
    for name in ("Stream", "Event", "stream", "current_stream", "set_device", "synchronize"):
        setattr(backend, name, getattr(torch.cpu, name))  # FSDP2 asks for them, and nothing here is queued
    snapshot.seeded_state = lambda device, seed: torch.zeros(0)  # torch has no generator for it
    weights.PLAIN_TYPES.add(OnDevice)
    torch.__future__.set_swap_module_params_on_conversion(True)
    _Factories().__enter__()
    _FromData().__enter__()
