"""A task's head, such as a classifier: it starts random, and trains whole beside the adapter."""

import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from loraga.distributed.sharding import compute_device, full_shape
from loraga.model.kinds import Convolution, Linear
from loraga.model.targets import Target, unwrapped_name
from loraga.model.weights import is_plain

HEADS = {"classification_head", "classifier", "pre_classifier", "qa_outputs", "score"}
DETECTOR_HEADS = {"class_labels_classifier", "class_predictor"}
# timm's and torchvision's. Parts of a backbone have these names too.
LAST_LAYERS = {"fc", "head", "head_dist", "heads"}
TASKS = "Classification|QuestionAnswering|MultipleChoice|ForCTC"
# Their heads may be lists, or shared with the backbone, so the default config cannot go by their place.
OTHER_TASKS = "Segmentation|Detection|DepthEstimation|XVector"
_CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d


class HeadLayer(Target):
    """One layer of a head. It has no factors, but the passes read it as they read a target."""

    @cached_property
    def rank(self) -> int:
        return 0

    @cached_property
    def d_in(self) -> int:
        return math.prod(full_shape(self.weight)[1:])

    @cached_property
    def d_out(self) -> int:
        return full_shape(self.weight)[0]

    @property
    def base(self) -> Any:
        return self.layer

    @property
    def device(self) -> torch.device:
        return compute_device(self.weight)

    def labels_in(self, dy: Tensor) -> int:
        """For a batch that does not show its labels: one for each pixel or query."""
        return dy.numel() // self.d_out


class _LinearOfAHead(HeadLayer, Linear):
    def labels_in(self, dy: Tensor) -> int:
        """A text classifier may score every token, and use one."""
        is_a_detector_s = not DETECTOR_HEADS.isdisjoint(self.path.split("."))
        return super().labels_in(dy) if is_a_detector_s else len(dy)


class _ConvolutionOfAHead(HeadLayer, Convolution):
    pass


def find_head(base_model: nn.Module, adapter: str) -> list[HeadLayer]:
    """The layers in the adapter's own copies, which `modules_to_save` made."""
    by_place = {*last_modules(base_model), *["lm_head"] * type(base_model).__name__.endswith("ForCTC")}
    saved = {
        unwrapped_name(path): part
        for name, wrapper in base_model.named_modules()
        if isinstance(wrapper, ModulesToSaveWrapper) and adapter in wrapper.modules_to_save
        for path, part in wrapper.modules_to_save[adapter].named_modules(prefix=name)
    }
    if type(base_model).__name__.endswith("ForSemanticSegmentation"):  # DPT's has only a number
        classes = getattr(getattr(base_model, "config", None), "num_labels", None)
        by_place |= {path for path, part in saved.items() if getattr(part, "out_channels", 0) == classes}
    heads = outermost({p for p in saved if p.rpartition(".")[2] in HEADS | DETECTOR_HEADS or p in by_place})
    return [layer for path in saved if path in heads for layer in _layers_of(saved[path], path, adapter)]


def _layers_of(head: nn.Module, path: str, adapter: str) -> Iterator[HeadLayer]:
    """Its linear layers, and a convolution that ends it. Earlier ones are a decoder's, and are many."""
    layers = {p: m for p, m in head.named_modules(prefix=path) if isinstance(m, nn.Linear | _CONVOLUTIONS)}
    for name, layer in layers.items():
        if not is_plain(layer.weight):
            continue
        if isinstance(layer, nn.Linear):
            yield _LinearOfAHead(layer, adapter, name)
        elif name == [*layers][-1] and layer.groups == 1:
            yield _ConvolutionOfAHead(layer, adapter, name)


def count_below_the_head(modules: set[nn.Module], base_model: nn.Module, adapter: str) -> int:
    """Not those that share an entry of `modules_to_save` with the head, as a segmenter's decoder does."""
    if not modules:
        return 0
    head = find_head(base_model, adapter)
    saved = ({*part.modules()} for part in base_model.modules() if isinstance(part, ModulesToSaveWrapper))
    return len(modules.difference(*(entry for entry in saved if any(layer.base in entry for layer in head))))


def outermost(paths: set[str]) -> list[str]:
    return sorted(path for path in paths if not any(path.startswith(f"{outer}.") for outer in paths))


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
