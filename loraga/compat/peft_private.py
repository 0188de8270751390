"""Every use of a name that PEFT does not publish. Check this file first when PEFT's version moves."""

import copy
from collections.abc import Callable
from typing import Any

from peft import LoraConfig, LoraModel
from peft.tuners.lora import layer as peft_layers
from peft.tuners.lora import variants
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

ConvLayer = peft_layers._ConvNd
EmbeddingLayer = peft_layers.Embedding
AttentionLayer = peft_layers.MultiheadAttention
ParameterLayer = peft_layers.ParamWrapper
SavedModuleWrapper = AuxiliaryTrainingWrapper


def variant_name(layer: Any, adapter: str) -> str | None:
    """None for vanilla LoRA, "DoRA", or the class name of another variant."""
    variant = layer.lora_variant.get(adapter)
    if variant is None:
        return None
    return "DoRA" if isinstance(variant, variants.DoraLinearVariant) else type(variant).__name__


def set_active_adapters(layer: Any, adapters: list[str]) -> None:
    """Unlike `layer.set_adapter`, this leaves `requires_grad` and train mode alone."""
    layer._active_adapter = adapters


def stores_transposed(layer: Any) -> bool:
    """Whether a `target_parameters` layer's weight is [experts, d_in, d_out]."""
    return layer._param_ndim == 3 and not layer._did_swap_in_out_features


def layer_factories(config: LoraConfig) -> dict[type, Callable[..., nn.Module]] | None:
    return config._custom_modules


def set_layer_factories(config: LoraConfig, factories: dict[type, Callable[..., nn.Module]] | None) -> None:
    config._custom_modules = factories


def create_layer(
    config: LoraConfig, factories: Any, base_layer: nn.Module, adapter: str, **kwargs: Any
) -> Any:
    """The LoRA layer that PEFT would make if `factories` were all that the config had registered."""
    config = copy.copy(config)
    set_layer_factories(config, factories)
    return LoraModel._create_new_module(config, adapter, base_layer, **kwargs)
