"""Modules that start random on each load, so that an adapter is wrong without them."""

import re
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from loraga.distributed.sharding import local
from loraga.model.heads import HEADS, TASKS, is_task_model, last_modules
from loraga.model.hosts import is_from
from loraga.model.weights import is_plain

# Their heads may be lists, or shared with the backbone, so the default config saves only a classifier.
OTHER_TASKS = "Segmentation|Detection|DepthEstimation|XVector"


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
    """For the default config: heads, and some models' poolers."""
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
    found |= last_modules(base)
    # A language model's head is as large as its embeddings, and may be tied to them.
    vocabularies = {part.num_embeddings for part in base.modules() if isinstance(part, nn.Embedding)}

    def is_new(head: nn.Module) -> bool:
        own = [part for name, part in head.named_modules() if "lora_" not in name]
        last = [part for part in own if isinstance(part, nn.Linear | nn.Conv2d)][-1:]
        can_train = [part for part in last if is_plain(part.weight)]
        return any(_is_untrained(p) and getattr(p, "out_features", 0) not in vocabularies for p in can_train)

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
        if name.endswith("bias"):  # a ranking loss leaves a single one at zero
            return len(values) > 1 and not values.any()
        return values.ndim > 1 and 0.9 < values.abs().max().item() * values[0].numel() ** 0.5 < 1.004  # bf16

    held = {name: local(p.detach()) for name, p in module.named_parameters() if is_plain(p) and not p.is_meta}
    return any(is_as_drawn(name, values) for name, values in held.items() if values.numel())
