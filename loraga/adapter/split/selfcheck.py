"""A split layer relies on how PEFT computes. If a later PEFT computes otherwise, that must not go unseen."""

from importlib.metadata import version

import torch
from torch.distributed.tensor import DTensor

from loraga.adapter.split.containers import frozen_half
from loraga.distributed.sharding import is_zero3
from loraga.errors import LoraGAError
from loraga.model.snapshot import full_precision, restored
from loraga.model.targets import Target
from loraga.model.weights import input_dtype


@torch.no_grad()
def check_a_layer_computes_right(targets: list[Target]) -> None:
    """Runs one layer on one input, and compares it with the base layer plus `B·A − B0·A0`."""
    if (target := next(filter(_can_run_alone, targets), None)) is None:
        return
    layer, scaling = target.layer, target.scaling
    a, b = target.parameter("A").float(), target.parameter("B").float()
    a0, b0 = frozen_half(target, "A").float(), frozen_half(target, "B").float()
    x = (a0 / a0.norm(dim=1, keepdim=True)).to(input_dtype(target))  # where the offset is largest
    with restored(layer), full_precision([target.device]):
        layer.eval().base_layer.train()  # no dropout; and in eval mode bitsandbytes may repack its weights
        found, base = layer.forward(x).float(), layer.base_layer(x).float()
        offset, product = scaling * x.float() @ a0.T @ b0.T, scaling * x.float() @ a.T @ b.T
    if (found - base - product + offset).norm() > 0.1 * offset.norm() + 0.02 * (base.norm() + product.norm()):
        raise LoraGAError(
            f"With PEFT {version('peft')}, {target.name} does not compute what LoRA-GA needs. Upgrade "
            'loraga, or use recipe="whitened", which leaves PEFT\'s layers as they are.'
        )


def _can_run_alone(target: Target) -> bool:
    layer = target.layer
    sharded = any(isinstance(p, DTensor) or is_zero3(p) or p.is_meta for p in layer.parameters())
    plain = not (layer.lora_variant or layer.lora_bias[target.adapter] or layer.disable_adapters)
    alone = layer.active_adapters == [target.adapter]
    return target.is_linear and plain and alone and not sharded and bool(frozen_half(target, "A").any())
