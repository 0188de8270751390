"""Every use of a name that PEFT does not publish. Check this file first when PEFT's version moves."""

import copy
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

from peft import LoraConfig, LoraModel
from peft.tuners.lora import layer as peft_layers
from peft.tuners.lora import variants
from peft.tuners.tuners_utils import BaseTuner
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from loraga.compat.caller import calling_argument, calling_instance, calling_scope
from loraga.errors import LoraGAError, listed

ConvLayer = peft_layers._ConvNd
EmbeddingLayer = peft_layers.Embedding
AttentionLayer = peft_layers.MultiheadAttention
ParameterLayer = peft_layers.ParamWrapper
SavedModuleWrapper = AuxiliaryTrainingWrapper
_HARMLESS_FIELDS = {"peft_version", "runtime_config", "qalora_group_size", "megatron_core"}


def variant_name(layer: Any, adapter: str) -> str | None:
    """None for vanilla LoRA, "DoRA", or the class name of another variant."""
    variant = layer.lora_variant.get(adapter)
    if variant is None:
        return None
    is_dora = isinstance(variant, variants.DoraLinearVariant | variants._DoraConvNdVariant)
    return "DoRA" if is_dora else type(variant).__name__


def set_active_adapters(layer: Any, adapters: list[str]) -> None:
    """Unlike `layer.set_adapter`, this leaves `requires_grad` and train mode alone."""
    vars(layer)["_active_adapter"] = adapters  # twice in each layer's pass, where `setattr` is slow


def stores_transposed(layer: Any) -> bool:
    """Whether a `target_parameters` layer's weight is [experts, d_in, d_out]."""
    return layer.get_param().ndim == 3 and not getattr(layer, "_did_swap_in_out_features", False)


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


def config_of_update(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The config behind a call of `update_layer` or of a layer factory, from its later arguments."""
    given = (value for value in (*args, kwargs.get("config")) if isinstance(value, LoraConfig))
    return next(given, None) or calling_argument("lora_config")  # PEFT 0.18 passes single fields


def config_being_added(adapter: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The one that the model will keep, which `before_it_is_added` may have put in the given one's place."""
    kept = getattr(calling_instance(BaseTuner), "peft_config", {})
    return kept.get(adapter) or config_of_update(args, kwargs)


class Addition(NamedTuple):
    model: nn.Module  # the base
    configs: dict[str, Any]  # the model's, with the new adapter's
    adapter: str
    layers: list[Any]  # the LoRA layers that the model has so far


def addition_under_way() -> Addition | None:
    """If PEFT is about to add an adapter."""
    if (scope := calling_scope("_prepare_model", "peft")) is None:
        return None
    layers = [module for module in scope["model"].modules() if isinstance(module, peft_layers.LoraLayer)]
    return Addition(scope["model"], scope["self"].peft_config, calling_argument("adapter_name"), layers)


def hotswap_under_way() -> tuple[Any, str] | None:
    """The model and the adapter's name, if PEFT is about to overwrite that adapter's Parameters."""
    scope = calling_scope("hotswap_adapter_from_state_dict", "peft")
    return None if scope is None else (scope["model"], scope["adapter_name"])


def set_rslora(layer: Any, adapter: str, rslora: bool) -> None:
    if hasattr(layer, "use_rslora"):
        layer.use_rslora[adapter] = rslora


def lora_config_from(saved: dict[str, Any]) -> LoraConfig:
    """A later PEFT's fields are dropped if they are switched off. One that is on could change the result."""
    known = {field.name for field in fields(LoraConfig) if field.init} - {"runtime_config"}
    unknown = {key for key, value in saved.items() if value and key not in known} - _HARMLESS_FIELDS
    if unknown:
        raise LoraGAError(f"The adapter uses {listed(sorted(unknown))}, which this PEFT lacks. Upgrade peft.")
    return LoraConfig(**copy.deepcopy({key: value for key, value in saved.items() if key in known}))


def name_being_adapted(kwargs: dict[str, Any]) -> str:
    """From the arguments of a layer factory."""
    return kwargs.get("target_name") or calling_argument("current_key")  # PEFT 0.18.0 does not pass it
