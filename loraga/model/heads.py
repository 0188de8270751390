"""A task's head, such as a classifier: it starts random, and trains whole beside the adapter."""

import re
from functools import cached_property
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel

from loraga.distributed.sharding import compute_device, local
from loraga.model.kinds import Linear
from loraga.model.targets import unwrapped_name
from loraga.model.weights import is_plain

HEADS = {"classification_head", "classifier", "pre_classifier", "qa_outputs", "score"}
# timm's and torchvision's. Parts of a backbone have these names too.
LAST_LAYERS = {"fc", "head", "heads"}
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
    return [
        HeadLayer(layer, adapter, unwrapped_name(path))
        for name, wrapper in base_model.named_modules()
        if isinstance(wrapper, ModulesToSaveWrapper)
        and adapter in wrapper.modules_to_save
        and _is_head(name, base_model)
        for path, layer in wrapper.modules_to_save[adapter].named_modules(prefix=name)
        if isinstance(layer, nn.Linear) and is_plain(layer.weight)
    ]


def _is_head(path: str, base_model: nn.Module) -> bool:
    name = unwrapped_name(path).rpartition(".")[2]
    if name not in LAST_LAYERS:
        return name in HEADS
    linear = [each for each, module in base_model.named_modules() if isinstance(module, nn.Linear)]
    return any(last.startswith(f"{path}.") for last in linear[-1:])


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
    if not is_task_model(base):
        return None
    paths = [path for path, _ in base.named_modules()]
    by_name = {path.rpartition(".")[2] for path in paths} & {*HEADS, "pooler"}
    # PEFT matches a path's end, so a common name would take parts of the backbone along.
    by_place = {name for name in _beside_the_backbone(base) if sum(p.endswith(name) for p in paths) == 1}
    return sorted(by_name | by_place) or None


def unsaved_new_modules(base: Any) -> list[str]:
    """Those of a task model that was loaded from another kind of model's checkpoint."""
    config, has_head = getattr(base, "config", None), re.search(f"{TASKS}|{OTHER_TASKS}", type(base).__name__)
    if not has_head or not getattr(config, "name_or_path", None):
        return []
    if type(base).__name__ in (base.config.architectures or []):
        return []
    poolers = {name: part for name, part in base.named_modules() if name.endswith(".pooler")}
    parts = _beside_the_backbone(base) | {name: part for name, part in poolers.items() if _is_untrained(part)}
    return [name for name, part in parts.items() if not isinstance(part, ModulesToSaveWrapper)]


def _is_untrained(module: nn.Module) -> bool:
    """A checkpoint's class does not say whether it had a pooler, but a new one's bias is zero."""
    biases = [local(p) for name, p in module.named_parameters() if name.endswith("bias")]
    return any(bias.numel() and not bias.is_meta and not bias.any() for bias in biases)
