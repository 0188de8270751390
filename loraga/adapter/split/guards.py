"""Checks on one PeftModel's own `load_adapter` and `save_pretrained`. No class is patched."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer

from loraga.adapter.split import state
from loraga.adapter.split.containers import splits_of
from loraga.checkpoint.fingerprint import check_same_base
from loraga.checkpoint.folder import CONFIG_FILE, check_same_size
from loraga.checkpoint.record import Record, read_json
from loraga.distributed.sharding import gathered, is_zero3, reshard


def guard(peft_model: PeftModel) -> None:
    vars(peft_model).update(
        load_adapter=partial(_load_adapter, peft_model),
        save_pretrained=partial(_save_pretrained, peft_model),
    )


def adapter_parameters(peft_model: PeftModel) -> list[Any]:
    return [p for name, p in peft_model.named_parameters() if p.requires_grad or ".lora_" in name]


def record_to_continue(config: Any, folder: Path) -> Record | None:
    """The record that an adapter takes on with the checkpoint in `folder`. Refuses another run's."""
    ours = getattr(config, "record", None)
    if ours is None or not (folder / CONFIG_FILE).is_file():
        return None
    check_same_size(read_json(folder / CONFIG_FILE), vars(config), folder)
    if (theirs := Record.read(folder)) is None:
        return None
    check_same_base(theirs.fingerprint, ours.fingerprint, str(folder))
    return theirs.continued(ours.settings.get("offset", "adapter"))


def _load_adapter(peft_model: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Trainer resumes through this, and PEFT would take any tensors of the right shape."""
    config = peft_model.peft_config.get(adapter_name)
    record = record_to_continue(config, Path(model_id) / (kwargs.get("subfolder") or ""))
    reshard(peft_model)
    result = type(peft_model).load_adapter(peft_model, model_id, adapter_name, *args, **kwargs)
    if record is not None:
        config.record = record
    return result


def _save_pretrained(peft_model: Any, *args: Any, **kwargs: Any) -> None:
    """Under ZeRO-3 a state dict is either empty or, from Trainer, built without our hooks."""
    layers = {path: m for path, m in peft_model.named_modules() if isinstance(m, LoraLayer) and splits_of(m)}
    for layer in layers.values():
        for split in splits_of(layer).values():
            split.check_initialised()
    save = partial(type(peft_model).save_pretrained, peft_model, *args)
    if kwargs.get("state_dict") is None:
        parameters = adapter_parameters(peft_model)
        # accelerate's get_state_dict gathers the state on rank 0, and returns None on the other ranks.
        if "state_dict" in kwargs and any(map(is_zero3, parameters)) and torch.distributed.get_rank() > 0:
            return
        with gathered(parameters):
            save(**kwargs)
        return
    joined = dict(kwargs["state_dict"])
    for path, layer in layers.items():
        state.join_on_save(layer, joined, f"{path}.")
    save(**{**kwargs, "state_dict": joined})
