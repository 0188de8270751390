"""What torch has gained or changed since 2.6."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

_CAN_SKIP_THE_BROADCAST = "src_data_rank" in inspect.signature(distribute_tensor).parameters


def cut_into_shards(value: Tensor, mesh: Any, placements: Any) -> DTensor:
    """`value` is the same on every rank, so nothing need be sent."""
    if _CAN_SKIP_THE_BROADCAST:
        return distribute_tensor(value, mesh, placements, src_data_rank=None)
    return DTensor.from_local(value.to(mesh.device_type), mesh).redistribute(mesh, placements)


def accelerator() -> torch.device | None:
    return torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None


def memory_counters(device: torch.device) -> Any:
    """A module with `max_memory_allocated` and its kin, or None for a device that has none."""
    module = torch.get_device_module(device)
    return module if hasattr(module, "max_memory_allocated") else None


def forget_unfinished_pass(root: Any) -> None:
    """For FSDP2's root. An older torch clears this itself at the end of the next backward pass."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()


def uses_tf32(device: torch.device) -> bool:
    """For fp32 matrix products. Once torch 2.9's switch has been set, reading the older one raises."""
    if device.type != "cuda":
        return False
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
