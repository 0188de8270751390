"""Reading and writing parameters that FSDP2, tensor parallelism or DeepSpeed may have sharded."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Replicate

from loraga.compat.torch_private import along
from loraga.compat.torch_versions import cut_into_shards, forget_unfinished_pass


def is_zero3(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def is_partitioned(parameter: Tensor) -> bool:
    """Whether ZeRO-3 has, for now, left an empty tensor in the parameter's place."""
    return is_zero3(parameter) and parameter.numel() == 0


def has_master_copy(parameter: Tensor) -> bool:
    """Whether DeepSpeed keeps the parameter in fp32 elsewhere, whatever its dtype here."""
    return is_zero3(parameter) or hasattr(parameter, "_hp_mapping")


def is_under_fsdp(module: nn.Module) -> bool:
    return hasattr(module, "_is_fsdp_managed_module")


def full_shape(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def compute_device(parameter: Tensor) -> torch.device:
    """Where a parameter is while it is used. FSDP may keep the shards themselves on the host."""
    if isinstance(parameter, DTensor) and parameter.is_cpu and parameter.device_mesh.device_type != "cpu":
        return torch.empty(0, device=parameter.device_mesh.device_type).device  # with the current index
    return parameter.device


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """A collective, if the tensor is sharded."""
    if not isinstance(tensor, DTensor):
        return tensor
    on_device: Any = tensor.to(compute_device(tensor))
    return on_device.full_tensor()


def sharded_like(value: Tensor, parameter: Tensor) -> Tensor:
    """`value`, which every rank holds whole, in the parameter's placement. Nothing is sent."""
    if not isinstance(parameter, DTensor):
        return value
    shard = cut_into_shards(value, parameter.device_mesh, parameter.placements)
    return shard.to(parameter.device) if parameter.is_cpu else shard


def shard_what_is_loaded(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for before `load_state_dict`. PEFT 0.18 hands a sharded parameter its whole value."""
    for name, parameter in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        value = state.get(name)
        if value is not None and not isinstance(value, DTensor) and value.shape == parameter.shape:
            state[name] = sharded_like(value, parameter)


def placed_like(gradient: Any, parameter: Tensor) -> Tensor:
    """Under tensor parallelism a gradient may still be a sum that is spread over the ranks."""
    if isinstance(parameter, DTensor) and gradient.placements != parameter.placements:
        return gradient.redistribute(placements=parameter.placements)
    return gradient


def whole_stack(shards: Tensor, parameter: Tensor) -> Tensor:
    """From a stack of this rank's shards, each placed as the parameter is. One collective for them all."""
    if not isinstance(parameter, DTensor):
        return shards
    full = torch.empty(len(shards), *parameter.shape, device="meta")
    places = parameter.device_mesh, _placements_in_a_stack(parameter)
    on_device = shards.to(compute_device(parameter))
    return DTensor.from_local(on_device, *places, shape=full.shape, stride=full.stride()).full_tensor()


def shards_of_stack(stack: Tensor, parameter: Tensor) -> Tensor:
    """The inverse of `whole_stack`. Nothing is sent."""
    if not isinstance(parameter, DTensor):
        return stack
    shards = cut_into_shards(stack, parameter.device_mesh, _placements_in_a_stack(parameter))
    return shards.to_local().to(parameter.device)


def _placements_in_a_stack(parameter: DTensor) -> list[Any]:
    dims = (sharded_dim(placement, parameter.ndim) for placement in parameter.placements)
    return [
        p if dim is None else along(p, dim + 1) for p, dim in zip(parameter.placements, dims, strict=True)
    ]


def local_indices(tensor: Tensor, dim: int) -> Tensor:
    """The positions along `dim` that this rank's shard holds."""
    indices = torch.arange(tensor.shape[dim], device=tensor.device)
    if not isinstance(tensor, DTensor):
        return indices
    along_dim = indices.view([-1 if axis == dim else 1 for axis in range(tensor.ndim)])
    placements = [p if sharded_dim(p, tensor.ndim) == dim else Replicate() for p in tensor.placements]
    shard = cut_into_shards(along_dim, tensor.device_mesh, placements)
    return shard.to_local().flatten().to(tensor.device)


def sharded_dim(placement: Any, ndim: int) -> int | None:
    return placement.dim % ndim if hasattr(placement, "dim") else None


def entries(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`matrix[rows, columns]` in fp32 on the host. For a sharded matrix only those entries travel."""
    if not isinstance(matrix, DTensor):
        return matrix[rows, columns].float().cpu()
    row_hits = rows[:, None] == local_indices(matrix, 0).cpu()
    column_hits = columns[:, None] == local_indices(matrix, 1).cpu()
    held = row_hits.any(1) & column_hits.any(1)
    ours = torch.zeros(len(rows), dtype=torch.float32, device="cpu")
    if held.any():
        here = row_hits[held].int().argmax(1), column_hits[held].int().argmax(1)
        ours[held] = matrix.to_local()[here].float().cpu()
    return summed_over_shards(ours, matrix).cpu()


def summed_over_shards(ours: Tensor, tensor: Tensor) -> Tensor:
    """The sum of what each shard of `tensor` gave. A collective, if it is sharded."""
    if not isinstance(tensor, DTensor):
        return ours
    placements = [p if p.is_replicate() else Partial() for p in tensor.placements]
    return DTensor.from_local(ours.to(compute_device(tensor)), tensor.device_mesh, placements).full_tensor()


def gathered(parameters: Iterable[Tensor], *, modify: bool = False) -> Any:
    """A context in which ZeRO-3 parameters are whole. Entering it is a collective."""
    zero3 = [p for p in parameters if is_partitioned(p) or (modify and is_zero3(p))]
    if not zero3:
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(zero3, modifier_rank=0 if modify else None)


@contextmanager
def editing(parameters: list[nn.Parameter]) -> Iterator[None]:
    """A context for writing to parameters. DeepSpeed's optimizer keeps master copies, which would
    overwrite the new values at its next step, so they are updated too."""
    with torch.no_grad(), gathered(parameters, modify=True):
        yield
        for parameter in parameters:
            if hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer"):
                from deepspeed.utils import safe_set_full_fp32_param

                safe_set_full_fp32_param(parameter, parameter.detach().float())


def fsdp_modules(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def fsdp_dtypes(model: nn.Module) -> set[torch.dtype]:
    """What FSDP2's mixed precision casts the weights to for a pass."""
    policies = (module._get_fsdp_state()._mp_policy for module in fsdp_modules(model))
    return {policy.param_dtype for policy in policies if policy.param_dtype}


def reshard(model: nn.Module) -> None:
    """After a forward pass FSDP2 may leave whole copies in place, and writes to those are lost."""
    for module in fsdp_modules(model):
        module.reshard()


def start_fsdp(model: nn.Module) -> None:
    """Do now what FSDP2 does in its first forward pass. It notes there which parameters train, and
    the estimate's passes run with all of them frozen."""
    for module in fsdp_modules(model):
        module._get_fsdp_state()._lazy_init()


def stop_fsdp(model: nn.Module) -> None:
    """Clear what a pass that ended early left behind."""
    for module in fsdp_modules(model):
        if module._get_fsdp_state()._is_root:
            forget_unfinished_pass(module)
    reshard(model)
