"""Finding the adapter in whatever the user passed."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.tuners_utils import cast_adapter_dtype
from torch import nn

from loraga.distributed.sharding import fsdp_modules
from loraga.errors import LoraGAError, suggest
from loraga.model import refusals
from loraga.model.default_config import default_config
from loraga.model.hosts import Host, find_host, is_from, takes_diffusers_adapters
from loraga.model.kinds import find_targets
from loraga.model.snapshot import own_random_state
from loraga.model.targets import Target
from loraga.model.weights import is_plain

# Wrappers that keep the model in `.module`. Their own forward would start a gradient reduction.
_ENGINES = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}


@dataclass
class Subject:
    given: Any  # what the caller gets back, wrappers included
    runner: nn.Module  # what batches go through: the host's model, or a module around it
    host: Host
    adapter: str
    targets: list[Target]
    has_default_config: bool = False  # loraga made it, and the user has no copy

    @property
    def config(self) -> Any:
        return self.host.configs[self.adapter]

    @property
    def base_model(self) -> nn.Module:
        return self.host.base_model

    def activate(self) -> None:
        if self.adapter not in self.host.active_adapters:
            self.host.activate(self.adapter)


def strip_wrappers(model: Any) -> nn.Module:
    classes = {cls.__name__ for cls in type(model).__mro__}
    if "DiffusionPipeline" in classes:
        raise LoraGAError("Pass the model that is to train, such as the pipeline's unet or transformer.")
    if any("Pipeline" in name for name in classes):
        raise LoraGAError(f"{type(model).__name__} is a pipeline; pipeline parallelism is not supported.")
    if not isinstance(model, nn.Module):
        raise LoraGAError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if "OptimizedModule" in classes:
        return strip_wrappers(model._orig_mod)
    return strip_wrappers(model.module) if classes & _ENGINES else model


def has_adapter(model: Any) -> bool:
    return find_host(strip_wrappers(model)) is not None


def open_subject(
    model: Any, lora_config: LoraConfig | None, adapter_name: str | None, *, wrap: bool = False
) -> Subject:
    """Adds an adapter to a model that has none, which changes it: call this under a snapshot.

    With `wrap` that makes a PeftModel, even of a model whose library has its own way to hold an adapter.
    """
    host = find_host(strip_wrappers(model))
    if host is None:
        model = _with_adapter(model, lora_config, adapter_name or "default", wrap)
        return replace(open_subject(model, None, adapter_name), has_default_config=lora_config is None)
    if lora_config is not None:
        raise LoraGAError(
            "The model is already a PeftModel, or has an adapter, so lora_config would be ignored. Leave it "
            "out, or add the adapter with the model's add_adapter and pass its name as adapter_name."
        )
    adapter = choose_adapter(host, adapter_name)
    refusals.check_config(host.configs[adapter])
    return Subject(model, strip_wrappers(model), host, adapter, find_targets(host.base_model, adapter))


def choose_adapter(host: Host, adapter_name: str | None) -> str:
    if adapter_name is None:
        active = host.active_adapters
        if len(active) != 1:
            raise LoraGAError(f"The active adapters are {active}: choose one with adapter_name.")
        return active[0]
    if adapter_name not in host.configs:
        raise LoraGAError(f"No adapter {adapter_name!r}: {suggest(adapter_name, host.configs)}")
    return adapter_name


def initialised_config(model: Any, adapter_name: str | None) -> Any:
    """The adapter's config if loraga has put a record on it, or else None."""
    host = find_host(strip_wrappers(model))
    config = host.configs[choose_adapter(host, adapter_name)] if host else None
    return config if getattr(config, "record", None) else None


def _with_adapter(model: Any, lora_config: LoraConfig | None, adapter: str, wrap: bool) -> Any:
    base = strip_wrappers(model)
    if base is not getattr(model, "_orig_mod", model) or fsdp_modules(base):
        raise LoraGAError(
            "The model is already distributed, so a new adapter would not be kept in step across ranks. "
            "Call get_peft_model first, and distribute its result."
        )
    if lora_config is None:
        lora_config = default_config(_inside_sentence_transformers(base) or base)
    refusals.check_config(lora_config)
    refusals.check_in_memory(base)
    trainable = [parameter for parameter in base.parameters() if parameter.requires_grad]
    was_frozen = {id(p) for p in base.parameters() if not p.requires_grad and is_plain(p)}
    try:
        with own_random_state(base, 0):
            model = _add_adapter(base, copy.deepcopy(lora_config), adapter, wrap)
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise LoraGAError(f"PEFT cannot add this adapter: {error}") from error
    except RuntimeError as error:
        if "can require gradients" not in str(error):
            raise
        raise LoraGAError(
            "A module that trains whole, such as a head or a pooler, is quantised. Load the model with its "
            "full name, such as bert.pooler, in llm_int8_skip_modules or modules_to_not_convert."
        ) from error
    # PEFT freezes everything. If the user had already frozen the targets, what they left trainable
    # was a choice. Quantised weights come frozen, so there the embeddings tell instead.
    weights = [target.weight for target in find_targets(base, adapter) if is_plain(target.weight)]
    weights = weights or [module.weight for module in base.modules() if isinstance(module, nn.Embedding)]
    if weights and all(id(weight) in was_frozen for weight in weights):
        originals = {id(p) for name, p in base.named_parameters() if ".original_module." in name}
        for parameter in trainable:
            parameter.requires_grad = id(parameter) not in originals
    return model


def _inside_sentence_transformers(base: Any) -> nn.Module | None:
    """The model that its `add_adapter` passes a config on to."""
    return base.transformers_model if is_from(base, "sentence_transformers") else None


def _add_adapter(base: Any, config: LoraConfig, adapter: str, wrap: bool) -> Any:
    """Inside a PeftModel, the save and load calls of these two libraries would miss the adapter."""
    if wrap or not (takes_diffusers_adapters(base) or _inside_sentence_transformers(base)):
        return get_peft_model(base, config, adapter_name=adapter)
    base.add_adapter(config, adapter_name=adapter)
    cast_adapter_dtype(base, adapter)  # to fp32, as get_peft_model does
    return base
