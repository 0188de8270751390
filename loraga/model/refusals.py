"""Configs and models that loraga cannot initialise right."""

from collections import Counter
from typing import Any

import torch
from peft import LoraConfig, PeftType
from peft.utils import ModulesToSaveWrapper
from torch import nn

from loraga.checkpoint.record import UNSUPPORTED_VARIANTS, offsets_the_base
from loraga.compat import peft_private
from loraga.distributed.sharding import is_zero3, local
from loraga.errors import LoraGAError, listed, warn
from loraga.model.targets import Target
from loraga.model.weights import is_plain


def check_config(config: Any) -> None:
    if not isinstance(config, LoraConfig) or config.peft_type != PeftType.LORA:
        raise LoraGAError(f"LoRA-GA needs a LoraConfig, not {type(config).__name__}.")
    if config.init_lora_weights not in (True, "gaussian"):
        raise LoraGAError(
            f"init_lora_weights={config.init_lora_weights!r} is another initialisation, and may offset the "
            "base weights. Start from the original base model, with init_lora_weights=True."
        )
    if getattr(config, "lora_ga_config", None):
        warn("lora_ga_config is for PEFT's own init, and is ignored. Pass direction=, scale= and gamma=.")
    for field in (*UNSUPPORTED_VARIANTS, "megatron_config", "target_modules_to_tie"):
        if getattr(config, field, None):
            option = "ensure_weight_tying on LoRA targets" if field == "target_modules_to_tie" else field
            raise LoraGAError(f"{option} is not supported by loraga. Take it out of the LoraConfig.")


def check_in_memory(model: nn.Module) -> None:
    if absent := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise LoraGAError(
            f"Some weights are on the meta device, as under accelerate's CPU or disk offload: "
            f"{listed(absent, 3)}. Load the model without offload: quantise it, or spread it over devices."
        )


def check_layers(targets: list[Target]) -> None:
    if not targets:
        raise LoraGAError("The adapter has no LoRA layer. Check target_modules.")
    for target in targets:
        if target.layer.merged:
            raise LoraGAError(
                f"{target.layer.merged_adapters} is merged into {target.name}. Call unmerge_adapter() first."
            )
        if (variant := peft_private.variant_name(target.layer, target.adapter)) not in (None, "DoRA"):
            raise LoraGAError(f"{target.name} uses {variant}; only plain LoRA and DoRA are supported.")
        if not target.has_plain_factors:
            raise LoraGAError(
                f"{target.name} is a {type(target.base).__name__} whose factors are not nn.Linear or plain "
                "convolutions, so its update is not their product. Take it out of target_modules."
            )


def check_saved_modules(base_model: nn.Module, adapter: str) -> None:
    for path, outer in base_model.named_modules():
        for name, inner in outer.named_children() if isinstance(outer, ModulesToSaveWrapper) else ():
            if isinstance(inner, ModulesToSaveWrapper) and adapter in inner.modules_to_save:
                raise LoraGAError(
                    f"modules_to_save matches both {path} and {path}.{name}. PEFT would neither train the "
                    "second nor load the save. It matches a path's end: give names that match only one."
                )


def check_base_is_original(configs: dict[str, Any]) -> None:
    for name, config in configs.items():
        method = getattr(config, "init_lora_weights", None)
        if offsets_the_base(method):
            raise LoraGAError(
                f"Adapter {name!r} has changed the base weights ({method}), so a save would not fit the "
                "original base model. Load the base model again."
            )


def check_untrained(targets: list[Target]) -> None:
    for target in targets:
        parameter = target.parameter(target.zero_side)
        # Each rank looks at its own shard. ZeRO-3 pads its shards with whatever was in memory.
        held = local(parameter.detach())
        if is_zero3(parameter):
            held = _zero3_shard(parameter)
        if held.any():
            raise LoraGAError(
                f"Adapter {target.adapter!r} is not fresh: {target.name} has been trained or initialised, "
                "and would be overwritten. Use a new adapter, or loraga.resume to continue a run."
            )


def _zero3_shard(parameter: Any) -> torch.Tensor:
    shard = parameter.ds_tensor
    start = torch.distributed.get_rank(parameter.ds_process_group) * shard.numel()
    return shard[: max(0, parameter.ds_numel - start)]


def check_weights_mode(base_model: nn.Module, targets: list[Target]) -> None:
    owners = Counter(id(p) for _, p in base_model.named_parameters(remove_duplicate=False))
    head = base_model.get_output_embeddings() if hasattr(base_model, "get_output_embeddings") else None  # type: ignore[operator]
    for target in targets:
        if reason := _why_not_in_weights(target, tied=owners[id(target.weight)] > 1, head=head):
            raise LoraGAError(
                f'offset="weights" cannot be right for {target.name}: {reason}. Use offset="adapter".'
            )


def _why_not_in_weights(target: Target, *, tied: bool, head: Any) -> str | None:
    layer, weight = target.layer, target.weight
    if not target.can_hold_offset:
        return "only linear layers and plain, ungrouped convolutions can hold the offset"
    if not is_plain(weight):
        return "it is quantised, and quantising the offset would destroy the weights"
    reasons = {
        "its weight is computed from other tensors": not isinstance(weight, nn.Parameter),
        "its weight is tied to another layer, which would change too": tied,
        "it is the output head, whose weight PEFT saves with the adapter": (
            layer is head or target.name.endswith("lm_head")
        ),
        "its weight is trainable": weight.requires_grad,
        "LoRA dropout would mask the adapter but not the offset": (
            getattr(layer.lora_dropout[target.adapter], "p", 0) > 0
        ),
        "DoRA takes its norms from the weight": bool(layer.lora_variant),
        "ZeRO-3 partitions the weight, and its checkpoints cannot follow the offset": is_zero3(weight),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
