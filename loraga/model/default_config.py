"""The adapter that a model gets when the user gives no config."""

from dataclasses import replace

from peft import LoraConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from loraga.model.heads import is_task_model
from loraga.model.new_modules import modules_to_save
from loraga.settings import PAPER_LORA

# Their kernels read `out_proj`'s weight themselves, so PEFT refuses it.
_STATE_SPACE_MODELS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def default_config(base: nn.Module) -> LoraConfig:
    saved = modules_to_save(base) or []
    config = LoraConfig(**PAPER_LORA, modules_to_save=saved or None, exclude_modules=cannot_be_adapted(base))
    left = {
        path: module
        for path, module in base.named_modules()
        if not any(f".{name}." in f".{path}." for name in saved)
    }
    linear = {path for path, module in left.items() if isinstance(module, nn.Linear | Conv1D)}
    convolutions = {
        path
        for path, module in left.items()
        if type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and module.groups == 1
    }
    if not linear:  # as in a ResNet
        return replace(config, target_modules=convolutions) if convolutions else LoraConfig(**PAPER_LORA)
    # Outside transformers' usual tasks, "all-linear" would list a saved head too.
    if "lm_head" in saved or (saved and not is_task_model(base)):
        language_head = getattr(base, "get_output_embeddings", lambda: None)()
        config.target_modules = {path for path in linear if left[path] is not language_head}
    return config


def cannot_be_adapted(base: nn.Module) -> list[str] | None:
    """The linear layers on which "all-linear" fails. A router that is one returns a tuple."""
    names = {
        path.rpartition(".")[2]
        for path, module in base.named_modules()
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")
    }
    if getattr(getattr(base, "config", None), "model_type", None) in _STATE_SPACE_MODELS:
        names.add("out_proj")
    return sorted(names) or None
