"""A task's head, such as a classifier: it starts random, and trains whole beside the adapter."""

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
        and unwrapped_name(name).rpartition(".")[2] in HEADS
        and adapter in wrapper.modules_to_save
        for path, layer in wrapper.modules_to_save[adapter].named_modules(prefix=name)
        if isinstance(layer, nn.Linear) and is_plain(layer.weight)
    ]


def modules_to_save(base: nn.Module) -> list[str] | None:
    """A head starts random on each load, so an adapter that left it out could never be reloaded. Some
    models' poolers do too."""
    if not type(base).__name__.endswith(("Classification", "QuestionAnswering", "MultipleChoice")):
        return None
    return sorted({name.rpartition(".")[2] for name, _ in base.named_modules()} & {*HEADS, "pooler"}) or None
