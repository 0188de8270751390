"""Finding the PEFT model and its adapter in whatever the user passed."""

import copy
from dataclasses import dataclass
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from loraga.distributed.sharding import fsdp_modules
from loraga.errors import LoraGAError, suggest
from loraga.model import refusals
from loraga.model.snapshot import own_random_state
from loraga.model.targets import Target, find_targets
from loraga.model.weights import is_plain
from loraga.settings import PAPER_LORA

# Wrappers that keep the model in `.module`. Their own forward would start a gradient reduction.
_ENGINES = {"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"}
_HEADS = {"classification_head", "classifier", "pooler", "pre_classifier", "qa_outputs", "score"}


@dataclass
class Subject:
    given: Any  # what the caller gets back, wrappers included
    runner: nn.Module  # what batches go through: the PEFT model, or a user's module around it
    peft_model: PeftModel
    adapter: str
    targets: list[Target]

    @property
    def config(self) -> Any:
        return self.peft_model.peft_config[self.adapter]

    @property
    def base_model(self) -> nn.Module:
        return self.peft_model.base_model.model


def strip_wrappers(model: Any) -> nn.Module:
    classes = {cls.__name__ for cls in type(model).__mro__}
    if any("Pipeline" in name for name in classes):
        raise LoraGAError(f"{type(model).__name__} is a pipeline; pipeline parallelism is not supported.")
    if not isinstance(model, nn.Module):
        raise LoraGAError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if "OptimizedModule" in classes:
        return strip_wrappers(model._orig_mod)
    return strip_wrappers(model.module) if classes & _ENGINES else model


def find_peft_model(model: Any) -> PeftModel | None:
    modules = list(strip_wrappers(model).modules())
    found = [module for module in modules if isinstance(module, PeftModel)]
    if len(found) > 1:
        raise LoraGAError(
            f"The model holds {len(found)} PEFT models. Pass them one at a time, with a loss_fn that runs "
            "the whole model."
        )
    if not found and any(isinstance(module, BaseTunerLayer) for module in modules):
        raise LoraGAError(
            "The model has adapter layers but is not a PeftModel. Pass what get_peft_model returned, or "
            "a model without adapters."
        )
    return found[0] if found else None


def open_subject(model: Any, lora_config: LoraConfig | None, adapter_name: str | None) -> Subject:
    """Wraps a plain model, which changes it: call this under a snapshot."""
    peft_model = find_peft_model(model)
    if peft_model is None:
        peft_model = model = _wrap(model, lora_config, adapter_name or "default")
    elif lora_config is not None:
        raise LoraGAError(
            "The model is already a PeftModel, so lora_config would be ignored. Leave it out, or add the "
            "adapter with model.add_adapter(name, config) and pass adapter_name=name."
        )
    adapter = choose_adapter(peft_model, adapter_name)
    refusals.check_config(peft_model.peft_config[adapter])
    targets = find_targets(peft_model.base_model.model, adapter)
    return Subject(model, strip_wrappers(model), peft_model, adapter, targets)


def choose_adapter(peft_model: PeftModel, adapter_name: str | None) -> str:
    if adapter_name is None:
        active = peft_model.active_adapters
        if len(active) != 1:
            raise LoraGAError(f"The active adapters are {active}: choose one with adapter_name.")
        return active[0]
    if adapter_name not in peft_model.peft_config:
        raise LoraGAError(f"No adapter {adapter_name!r}: {suggest(adapter_name, peft_model.peft_config)}")
    return adapter_name


def _wrap(model: Any, lora_config: LoraConfig | None, adapter: str) -> PeftModel:
    base = strip_wrappers(model)
    if base is not getattr(model, "_orig_mod", model) or fsdp_modules(base):
        raise LoraGAError(
            "The model is already distributed, so a new adapter would not be kept in step across ranks. "
            "Call get_peft_model first, and distribute its result."
        )
    if lora_config is None:
        lora_config = LoraConfig(**PAPER_LORA, modules_to_save=_new_head(base))
    refusals.check_config(lora_config)
    refusals.check_in_memory(base)
    trainable = [parameter for parameter in base.parameters() if parameter.requires_grad]
    was_frozen = {id(p) for p in base.parameters() if not p.requires_grad and is_plain(p)}
    try:
        with own_random_state(base, 0):
            peft_model = get_peft_model(base, copy.deepcopy(lora_config), adapter_name=adapter)
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise LoraGAError(f"PEFT cannot add this adapter: {error}") from error
    # PEFT freezes everything. If the user had already frozen the targets, what they left trainable
    # was a choice. Quantised weights come frozen, so there the embeddings tell instead.
    weights = [target.weight for target in find_targets(base, adapter) if is_plain(target.weight)]
    weights = weights or [module.weight for module in base.modules() if isinstance(module, nn.Embedding)]
    if weights and all(id(weight) in was_frozen for weight in weights):
        originals = {id(p) for name, p in base.named_parameters() if ".original_module." in name}
        for parameter in trainable:
            parameter.requires_grad = id(parameter) not in originals
    return peft_model


def _new_head(base: nn.Module) -> list[str] | None:
    """A task head starts random on each load, so an adapter that left it out could never be reloaded."""
    if not type(base).__name__.endswith(("Classification", "QuestionAnswering", "MultipleChoice")):
        return None
    return sorted({name.rpartition(".")[2] for name, _ in base.named_modules()} & _HEADS) or None
