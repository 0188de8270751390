"""Modules that start random on each load, so that an adapter is wrong without them."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from loraga.checkpoint.fingerprint import Sample
from loraga.checkpoint.overrides import loaded_anew, may_have_other_layers
from loraga.compat.transformers_private import never_stored, was_loaded
from loraga.distributed.sharding import full_shape, local
from loraga.model.heads import HEADS, has_labels, is_task_model, last_modules, outermost
from loraga.model.hosts import is_from
from loraga.model.targets import unwrapped_name
from loraga.model.weights import is_plain, sample_as_stored

_SAVED_OR_UNUSED = ("lora_", "modules_to_save", "original_module", "pooler")
# BERT's two token types would make any binary head look like a language model's.
_NOT_OF_WORDS = re.compile("token_type|segment|position|relative|pos_emb|wpe")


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

    new = outermost({*_new_by_their_values(base), *_left_by_the_loader(base)})
    wanted = set(new)

    def is_unique(name: str) -> bool:
        """PEFT matches a path's end, so a common name would take parts of the backbone along."""
        return all(path == name or path in wanted for path in paths if path.endswith(name))

    new = list(filter(is_unique, new))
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
    vocabularies = _vocabularies(base)

    def is_new(head: nn.Module) -> bool:
        own = [part for name, part in head.named_modules() if "lora_" not in name]
        last = [part for part in own if isinstance(part, nn.Linear | nn.Conv2d)][-1:]
        can_train = [part for part in last if is_plain(part.weight) and not was_loaded(part.weight)]
        return any(_is_untrained(p) and getattr(p, "out_features", 0) not in vocabularies for p in can_train)

    return outermost({path for path, head in found.items() if is_new(head)})


def _left_by_the_loader(base: nn.Module) -> set[str]:
    """transformers marks each tensor that it loads. A copy, a shard or a quantised weight has no mark."""
    if not isinstance(base, PreTrainedModel):
        return set()
    modules = dict(base.named_modules())
    weights = {
        unwrapped_name(path): weight
        for path, part in modules.items()
        if type(weight := dict(part.named_parameters(recurse=False)).get("weight")) is nn.Parameter
        and not (weight.is_meta or any(name in path for name in _SAVED_OR_UNUSED))
    }
    unmarked = {path for path, weight in weights.items() if not was_loaded(weight)}
    if not unmarked or len(unmarked) >= len(weights) / 2:
        return set()
    loaded = loaded_anew(base.config)
    if _has_its_checkpoint_s_class(base) and not may_have_other_layers(base.config, loaded):
        return set()  # copies, as a merge of an earlier adapter leaves
    new = {path for path in unmarked if not _is_made_from_the_checkpoint(path, weights, base, loaded)}
    hold_old = {outer for path in weights.keys() - new for outer in _with_parents(path)}
    only_new = {outer for path in new for outer in _with_parents(path)} - hold_old
    # PEFT cannot save a list as one module.
    return {path for path in only_new if not isinstance(modules.get(path), nn.ModuleList | nn.ModuleDict)}


def _has_its_checkpoint_s_class(base: Any) -> bool:
    return type(base).__name__ in (base.config.architectures or [])


def _is_made_from_the_checkpoint(path: str, weights: dict[str, nn.Parameter], base: Any, loaded: Any) -> bool:
    """A fixed table, a resized vocabulary's layer, or one that the user has untied by a copy."""
    weight = weights[path]
    if f"{path}.weight" in never_stored(base):
        return True
    if len(weight) not in _vocabularies(base):
        return False
    sizes = {getattr(each.get_text_config(), "vocab_size", None) for each in (base.config, loaded) if each}
    twins = (other for other in weights.values() if was_loaded(other) and other.shape == weight.shape)
    return (
        not loaded or len(sizes) > 1 or any(torch.equal(other[0].cpu(), weight[0].cpu()) for other in twins)
    )


def _with_parents(path: str) -> Iterator[str]:
    """The outermost first."""
    return accumulate(path.split("."), "{}.{}".format)


def _vocabularies(base: nn.Module) -> set[int]:
    """A language model's head is as large as its embeddings, and may be tied to them or resized with them."""
    tables = {path: part for path, part in base.named_modules() if isinstance(part, nn.Embedding)}
    return {table.num_embeddings for path, table in tables.items() if not _NOT_OF_WORDS.search(path)}


def unsaved_new_modules(base: Any) -> list[str]:
    """Those that the base's own checkpoint seems to lack, and that the adapter does not save."""
    saved = [path for path, part in base.named_modules() if isinstance(part, ModulesToSaveWrapper)]
    new = outermost(
        {*_new_by_the_class(base), *_new_by_their_values(base), *_left_by_the_loader(base), *saved}
    )
    return [path for path in new if any(_unsaved_parameters(base.get_submodule(path), path))]


def unsaved_new_layers(base: Any) -> dict[str, Sample]:
    """The matrices in those modules, by their layers' names without the adapter."""
    return {
        unwrapped_name(key).replace(".base_layer", "").removesuffix(".weight"): sample_as_stored(weight)
        for path in unsaved_new_modules(base)
        for key, weight in _unsaved_parameters(base.get_submodule(path), path)
        if key.endswith(".weight") and is_plain(weight) and len(full_shape(weight)) > 1
    }


def _unsaved_parameters(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Parameter]]:
    """A module may be saved in parts."""
    if not isinstance(module, ModulesToSaveWrapper):
        yield from module.named_parameters(path, recurse=False)
        for name, child in module.named_children():
            if not name.startswith("lora_"):
                yield from _unsaved_parameters(child, f"{path}.{name}")


def _new_by_the_class(base: Any) -> list[str]:
    """Those of a task model that was loaded from another kind of model's checkpoint."""
    if not has_labels(base) or not getattr(getattr(base, "config", None), "name_or_path", None):
        return []
    if _has_its_checkpoint_s_class(base):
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
