"""One model's own `save_pretrained` and `load_adapter`, for split layers. No class is patched."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from loraga.adapter.config import record_to_continue
from loraga.adapter.split import state
from loraga.adapter.split.containers import check_halves_match, frozen_half, split_of, splits_of
from loraga.checkpoint.extras import read_extras, write_extras
from loraga.distributed.sharding import gathered, is_zero3, reshard, whole
from loraga.errors import warn
from loraga.maths.halves import SIDES, Side
from loraga.model.hosts import Host, PeftHost, host_of
from loraga.model.kinds import find_targets, target_of
from loraga.model.targets import Target

# What the difference form has rounded: A is there only as A − A0, and B0 only as B − B0.
UNROUNDED: dict[Side, str] = {"A": "A", "B": "B0"}


def guard(host: Host) -> None:
    if host.saves_peft_folders:
        vars(host.model)["save_pretrained"] = partial(_save_pretrained, host.model)
    if isinstance(host, PeftHost):
        vars(host.model)["load_adapter"] = partial(_load_adapter, host.model)


def adapter_parameters(model: Any) -> list[Any]:
    return [p for name, p in model.named_parameters() if p.requires_grad or ".lora_" in name]


@contextmanager
def loading_from(folder: Path, targets: list[Target]) -> Iterator[None]:
    """Lets a load of that folder's adapter find the halves to the bit."""
    extras = read_extras(folder)
    splits = {
        target.name: split_of(target) for target in targets if target.adapter in splits_of(target.layer)
    }
    try:
        for name, split in splits.items():
            found = {side: extras.get(f"{name}.{part}") for side, part in UNROUNDED.items()}
            split.unrounded = {side: tensor for side, tensor in found.items() if tensor is not None}
        yield
    finally:
        for split in splits.values():
            split.unrounded = {}


def _load_adapter(model: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Trainer resumes through this, and PEFT would take any tensors of the right shape."""
    config, folder = model.peft_config.get(adapter_name), Path(model_id) / (kwargs.get("subfolder") or "")
    record = record_to_continue(config, folder)
    reshard(model)
    with loading_from(folder, find_targets(host_of(model).base_model, adapter_name)):
        result = type(model).load_adapter(model, model_id, adapter_name, *args, **kwargs)
    if record is not None:
        config.take_over(record, folder)
    return result


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """Saves the difference form, from whichever form the state dict has."""
    save, host = type(model).save_pretrained, host_of(model)
    call = inspect.signature(save).bind(model, *args, **kwargs).arguments
    names = {
        target.layer: target.path for name in host.configs for target in find_targets(host.base_model, name)
    }
    targets = {
        (f"{path}.", adapter): target_of(layer, adapter, names[layer])
        for path, layer in model.named_modules()
        if isinstance(layer, LoraLayer)
        for adapter in splits_of(layer)
    }
    if not targets:
        return save(model, *args, **kwargs)
    for target in targets.values():
        split_of(target).status.check_initialised()
    if kwargs.pop("path_initial_model_for_weight_conversion", None) is not None:
        warn(
            "The save already fits the original base, so path_initial_model_for_weight_conversion is ignored."
        )
    given, parameters = kwargs.get("state_dict"), adapter_parameters(model)
    # Under ZeRO-3 accelerate gathers the state on rank 0, and passes None on the other ranks.
    if (
        given is None
        and "state_dict" in kwargs
        and any(map(is_zero3, parameters))
        and torch.distributed.get_rank()
    ):
        return None
    with gathered(parameters if given is None else []), state.halves_apart():
        tensors = dict(model.state_dict() if given is None else given)
        extras: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for (prefix, adapter), target in targets.items():
            extras[adapter] |= _to_difference_form(target, tensors, prefix)
        save(model, *args, **kwargs | {"state_dict": tensors})
        if call.get("is_main_process", True):
            for adapter, folder in host.saved_folders(Path(call["save_directory"]), call).items():
                if extras[adapter]:
                    write_extras(folder, extras[adapter])
    return None


def _to_difference_form(target: Target, tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Changes `tensors`, and returns what that has rounded. All is on the host, to spare the device."""
    extras = {}
    for side in SIDES:
        key, frozen_key = state.keys_of(target, side, prefix)
        if key not in tensors:  # a state dict drops the names of checkpointing wrappers
            key, frozen_key = state.keys_of(target, side, prefix.replace("_checkpoint_wrapped_module.", ""))
        frozen = tensors.pop(frozen_key, frozen_half(target, side))
        if key not in tensors or tensors[key].numel() == 0:
            continue
        trained = whole(tensors[key].detach()).cpu()
        if trained.numel() == 2 * frozen.numel():
            check_halves_match(target.parameter(side), frozen)
            trained, frozen = target.layout.split_exact(side, trained.clone())
        check_halves_match(trained, frozen)
        frozen = frozen.cpu().to(trained.dtype)
        tensors[key] = target.layout.difference_form(side, trained, frozen)
        extras[f"{target.name}.{UNROUNDED[side]}"] = (trained if side == "A" else frozen).contiguous()
    return extras
