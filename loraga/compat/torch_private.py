"""Every use of a name that torch does not publish, except for FSDP2's in `distributed/sharding.py`."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from loraga.compat.caller import calling_scope


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()`, or by `torch.compile` around the module or its forward."""
    in_place = module._compiled_call_impl is not None
    return in_place or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")


def own_buffers(module: nn.Module) -> Mapping[str, Any]:
    """The module's own dict, so it follows `module.to`, which replaces the tensors."""
    return module._buffers


def inside_a_forward_pass() -> bool:
    return calling_scope("_call_impl", "torch.nn") is not None


def saving_to_reshard() -> bool:
    """Whether the state dict being made is a whole one that torch will cut up again by the Parameters' own
    shapes. That is how accelerate checkpoints FSDP2 under FULL_STATE_DICT."""
    scope = calling_scope("_get_model_state_dict", "torch.distributed")
    if scope is None or not scope["info"].full_state_dict:
        return False
    return scope["info"].ignore_frozen_params or calling_scope("save_fsdp_model", "accelerate") is not None


def leaves_out_frozen_parameters() -> bool:
    scope = calling_scope("_get_model_state_dict", "torch.distributed")
    return scope is not None and scope["info"].ignore_frozen_params


def keys_being_set() -> Iterable[str] | None:
    """Those of the state that `set_model_state_dict` is loading, if it is and every rank has them."""
    scope = calling_scope("_load_model_state_dict", "torch.distributed")
    return None if scope is None or scope["info"].broadcast_from_rank0 else scope["state_dict"]


def as_plain_tensors() -> Any:
    """A context in which a tensor subclass's `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def writes_so_far(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def along(shard: Any, dim: int) -> Any:
    """The same placement on another axis. FSDP2 over tensor parallelism uses a strided one."""
    stride = {"split_factor": shard.split_factor} if hasattr(shard, "split_factor") else {}
    return type(shard)(dim, **stride)


def timeout_of(group: Any) -> timedelta | None:
    """None for a backend that does not say."""
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return max((each._timeout for each in options if each is not None), default=None)
