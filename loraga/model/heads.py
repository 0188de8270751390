"""A task's head, such as a classifier: it starts random, and trains whole beside the adapter."""

import re
from functools import cached_property
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn

from loraga.distributed.sharding import compute_device
from loraga.model.kinds import Linear
from loraga.model.targets import unwrapped_name
from loraga.model.weights import is_plain

HEADS = {"classification_head", "classifier", "pre_classifier", "qa_outputs", "score"}
# timm's and torchvision's. Parts of a backbone have these names too.
LAST_LAYERS = {"fc", "head", "head_dist", "heads"}
TASKS = "Classification|QuestionAnswering|MultipleChoice|ForCTC"
# Their heads may be lists, or shared with the backbone, so the default config cannot go by their place.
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
    by_place = {*last_modules(base_model), *["lm_head"] * type(base_model).__name__.endswith("ForCTC")}
    return [
        HeadLayer(layer, adapter, unwrapped_name(path))
        for name, wrapper in base_model.named_modules()
        if isinstance(wrapper, ModulesToSaveWrapper)
        and adapter in wrapper.modules_to_save
        and (unwrapped_name(name).rpartition(".")[2] in HEADS or unwrapped_name(name) in by_place)
        for path, layer in wrapper.modules_to_save[adapter].named_modules(prefix=name)
        if isinstance(layer, nn.Linear) and is_plain(layer.weight)
    ]


def last_modules(base: nn.Module) -> dict[str, nn.Module]:
    """Those with a head's name that hold the model's last linear layer, or stand beside one that does."""
    modules = {unwrapped_name(path): module for path, module in base.named_modules()}
    last = next((path for path in reversed(modules) if isinstance(modules[path], nn.Linear)), "").split(".")
    named = [depth for depth, name in enumerate(last) if name in HEADS | LAST_LAYERS]
    paths = [".".join([*last[:depth], name]) for depth in named for name in sorted(HEADS | LAST_LAYERS)]
    return {path: modules[path] for path in paths if path in modules}


def has_labels(base: nn.Module) -> bool:
    return bool(re.search(f"{TASKS}|{OTHER_TASKS}", type(base).__name__))


def is_task_model(base: nn.Module) -> bool:
    return bool(re.search(TASKS, type(base).__name__))
