"""Reading base weights, however they are stored."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from loraga.checkpoint.fingerprint import Sample, sample_positions
from loraga.distributed.sharding import entries, full_shape, gathered, is_partitioned, whole
from loraga.model.targets import Target, unwrapped_name

MOST_SAMPLED_LAYERS = 256
PLAIN_TYPES = {nn.Parameter, Tensor}  # quantisers use subclasses


def is_plain(weight: Any) -> bool:
    """Whether a tensor's entries are the weight's entries."""
    ordinary = type(weight) in PLAIN_TYPES or isinstance(weight, DTensor)
    return ordinary and weight.is_floating_point() and weight.element_size() >= 2


def is_quantised(module: nn.Module) -> bool:
    return not is_plain(getattr(module, "weight", None))


def as_matrix(module: nn.Module, weight: Tensor) -> Tensor:
    """A view of a linear, convolution or embedding weight with Linear's orientation."""
    return weight.T if isinstance(module, Conv1D) else weight.flatten(1)


@torch.no_grad()
def dense_blocks(target: Target) -> Tensor:
    """The whole weight as fp32 [block, d_out, d_in]. A collective, if it is sharded."""
    if target.is_linear and is_quantised(target.base):
        chunks = torch.arange(target.d_in).split(1024)
        return torch.cat([_probe_columns(target, columns) for columns in chunks], 1)[None]
    with gathered([target.weight]):
        return target.as_blocks(whole(target.weight).to(torch.float32, copy=True))


@torch.no_grad()
def sample_target(target: Target) -> Sample | None:
    if target.is_linear and is_quantised(target.base):
        rows, column = sample_positions(target.d_out, target.d_in)
        values = _probe_columns(target, torch.tensor([column]))[rows, 0]
        return Sample.of((target.d_out, target.d_in), values.tolist(), quantised=True)
    return None if target.parameter_name or target.why_unsupported else _sample_module(target.base)


def fingerprint(base_model: nn.Module, targets: list[Target]) -> dict[str, Sample]:
    """A few entries of the targeted weights and of the input embedding, by module name. No targeted
    embedding is skipped, since its start is sized by these."""
    stride = -(-len(targets) // MOST_SAMPLED_LAYERS)
    sampled = [t for index, t in enumerate(targets) if index % stride == 0 or t.zero_side == "A"]
    samples = {target.name: sample_target(target) for target in sampled}
    # Quantisers leave embeddings alone, so this one tells a quantised model from its fine-tunes.
    for path, module in base_model.named_modules():
        if isinstance(module, nn.Embedding):
            name = unwrapped_name(path).removesuffix(".base_layer").removesuffix(".original_module")
            if not module.weight.requires_grad:
                samples.setdefault(name, _sample_module(module))
            break
    return {name: sample for name, sample in samples.items() if sample is not None}


@torch.no_grad()
def _sample_module(module: Any) -> Sample | None:
    if is_quantised(module):
        return None
    with gathered([module.weight]):
        matrix = as_matrix(module, module.weight.detach())
        rows, column = sample_positions(*matrix.shape)
        values = entries(matrix, *torch.tensor([rows, [column] * len(rows)], device="cpu"))
        return Sample.of((matrix.shape[0], matrix.shape[1]), values.tolist())


def sample_as_stored(weight: Tensor) -> Sample:
    """Never a collective, so of a weight that is sharded or offloaded it has only the shape."""
    height, *rest = full_shape(weight)
    shape = height, math.prod(rest)
    if isinstance(weight, DTensor) or weight.is_meta or is_partitioned(weight):
        return Sample.of(shape, [])
    rows, column = sample_positions(*shape)
    return Sample.of(shape, weight.detach().flatten(1)[rows, column].tolist())


def input_dtype(target: Target) -> torch.dtype:
    """What the base layer computes in. GPTQ's and AWQ's kernels take only the dtype of their scales."""
    module = target.base
    tensors = target.weight, getattr(module, "scales", None), getattr(module, "bias", None)
    dtypes = (getattr(module, "compute_dtype", None), *(getattr(tensor, "dtype", None) for tensor in tensors))
    return next((d for d in dtypes if d and d.is_floating_point and d.itemsize >= 2), torch.float32)


def _probe_columns(target: Target, columns: Tensor) -> Tensor:
    """Columns of a quantised weight, read by running the layer: that needs no knowledge of its format."""
    module = target.base
    # The row that stays zero gives the bias.
    inputs = torch.zeros(len(columns) + 1, target.d_in, dtype=torch.float32)
    inputs[torch.arange(len(columns)), columns] = 1
    attributes = dict(vars(module))
    try:
        module.training = True  # in eval mode bitsandbytes may repack its weights for the CPU
        outputs = module(inputs.to(target.device, input_dtype(target))).float()
    finally:
        vars(module).update(attributes)
    return (outputs[:-1] - outputs[-1]).T
