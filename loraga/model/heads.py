"""A task's head, such as a classifier: it starts random, and trains whole beside the adapter."""

import re
from functools import cached_property
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from loraga.distributed.sharding import compute_device, local
from loraga.model.hosts import is_from
from loraga.model.kinds import Linear
from loraga.model.targets import unwrapped_name
from loraga.model.weights import is_plain

HEADS = {"classification_head", "classifier", "pre_classifier", "qa_outputs", "score"}
# timm's and torchvision's. Parts of a backbone have these names too.
LAST_LAYERS = {"fc", "head", "head_dist", "heads"}
TASKS = "Classification|QuestionAnswering|MultipleChoice|ForCTC"
# Their heads may be lists, or shared with the backbone, so the default config leaves them out.
OTHER_TASKS = "Segmentation|Detection|DepthEstimation|XVector"


class HeadLayer(Linear):
    """One `nn.Linear` of a head. It has no factors, but the passes read it as they read a target."""

    @cached_property
    def rank(self) -> int:
        return 0

    @cached_property
    def d_in(self) -> int:
        return self.layer.in_features

    @cached_property
    def d_out(self) -> int:
        return self.layer.out_features

    @property
    def base(self) -> Any:
        return self.layer

    @property
    def device(self) -> torch.device:
        return compute_device(self.weight)


def find_head(base_model: nn.Module, adapter: str) -> list[HeadLayer]:
    """The layers in the adapter's own copy, which `modules_to_save` made."""
    last = _last_modules(base_model)
    return [
        HeadLayer(layer, adapter, unwrapped_name(path))
        for name, wrapper in base_model.named_modules()
        if isinstance(wrapper, ModulesToSaveWrapper)
        and adapter in wrapper.modules_to_save
        and (unwrapped_name(name).rpartition(".")[2] in HEADS or unwrapped_name(name) in last)
        for path, layer in wrapper.modules_to_save[adapter].named_modules(prefix=name)
        if isinstance(layer, nn.Linear) and is_plain(layer.weight)
    ]


def _last_modules(base: nn.Module) -> dict[str, nn.Module]:
    """Those with a head's name that hold the model's last linear layer, or stand beside one that does."""
    modules = {unwrapped_name(path): module for path, module in base.named_modules()}
    last = next((path for path in reversed(modules) if isinstance(modules[path], nn.Linear)), "").split(".")
    named = [depth for depth, name in enumerate(last) if name in HEADS | LAST_LAYERS]
    paths = [".".join([*last[:depth], name]) for depth in named for name in sorted(HEADS | LAST_LAYERS)]
    return {path: modules[path] for path in paths if path in modules}


def is_task_model(base: nn.Module) -> bool:
    return bool(re.search(TASKS, type(base).__name__))


def _beside_the_backbone(base: nn.Module) -> dict[str, nn.Module]:
    parts = {name: child for name, child in base.named_children() if any(True for _ in child.parameters())}
    backbone = [getattr(base, "base_model", base)]
    if base in backbone:  # a few models, such as Whisper's classifier, do not say which part it is
        backbone = [part for part in parts.values() if isinstance(part, PreTrainedModel)]
    shared = {parameter for part in backbone for parameter in part.parameters()}
    return {
        name: part
        for name, part in parts.items()
        if name in HEADS or (shared and not shared.issuperset(part.parameters()))
    }


def modules_to_save(base: nn.Module) -> list[str] | None:
    """A head starts random on each load, so an adapter that left it out could never be reloaded. Some
    models' poolers do too."""
    paths = [path for path, _ in base.named_modules()]

    def is_unique(name: str) -> bool:
        """PEFT matches a path's end, so a common name would take parts of the backbone along."""
        return sum(path.endswith(name) for path in paths) == 1

    new = list(filter(is_unique, _new_by_their_values(base)))
    if not is_task_model(base):
        return new or None
    by_name = {path.rpartition(".")[2] for path in paths} & {*HEADS, "pooler"}
    by_place = set(filter(is_unique, _beside_the_backbone(base)))
    inside = {path for path in new if not {*path.split(".")} & (by_name | by_place)}
    return sorted(by_name | by_place | inside) or None


def _new_by_their_values(base: nn.Module) -> list[str]:
    """Heads that the model's class does not tell of: timm's, the user's own, or one with new labels."""
    if is_from(base, "diffusers") or (isinstance(base, PreTrainedModel) and not base.name_or_path):
        return []
    found = {path: part for path, part in base.named_modules() if path.endswith("classifier")}
    found |= _last_modules(base)
    # A language model's head is as large as its embeddings, and may be tied to them.
    vocabularies = {part.num_embeddings for part in base.modules() if isinstance(part, nn.Embedding)}

    def is_new(head: nn.Module) -> bool:
        own = [part for name, part in head.named_modules() if "lora_" not in name]
        last = [part for part in own if isinstance(part, nn.Linear | nn.Conv2d)][-1:]
        return any(
            _is_untrained(part) and getattr(part, "out_features", 0) not in vocabularies for part in last
        )

    return _outermost({path for path, head in found.items() if is_new(head)})


def unsaved_new_modules(base: Any) -> list[str]:
    """Those that the base's own checkpoint seems to lack, and that the adapter does not save."""
    saved = [path for path, part in base.named_modules() if isinstance(part, ModulesToSaveWrapper)]
    new = _outermost({*_new_by_the_class(base), *_new_by_their_values(base), *saved})
    return [path for path in new if path not in saved]


def _outermost(paths: set[str]) -> list[str]:
    return sorted(path for path in paths if not any(path.startswith(f"{outer}.") for outer in paths))


def _new_by_the_class(base: Any) -> list[str]:
    """Those of a task model that was loaded from another kind of model's checkpoint."""
    config, has_head = getattr(base, "config", None), re.search(f"{TASKS}|{OTHER_TASKS}", type(base).__name__)
    if not has_head or not getattr(config, "name_or_path", None):
        return []
    if type(base).__name__ in (base.config.architectures or []):
        return []
    poolers = [
        name for name, part in base.named_modules() if name.endswith(".pooler") and _is_untrained(part)
    ]
    return [*_beside_the_backbone(base), *poolers]


def _is_untrained(module: nn.Module) -> bool:
    """transformers starts a bias at zero. torch draws a weight evenly up to `1 / sqrt(d_in)`."""

    def is_as_drawn(name: str, values: torch.Tensor) -> bool:
        if name.endswith("bias"):
            return not values.any()
        return values.ndim > 1 and 0.9 < values.abs().max().item() * values[0].numel() ** 0.5 < 1.004  # bf16

    held = {name: local(p.detach()) for name, p in module.named_parameters() if is_plain(p) and not p.is_meta}
    return any(is_as_drawn(name, values) for name, values in held.items() if values.numel())
