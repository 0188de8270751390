"""The layers that carry an adapter, each described as one or more [d_out, d_in] matrices."""

import math
import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

from loraga.compat import peft_private
from loraga.distributed.sharding import full_shape
from loraga.maths.halves import Layout, Side

# Path segments that wrappers add. Without them a layer has one name, however the model is wrapped.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module)(?:\.|$)")


class Kind(Enum):
    LINEAR = auto()  # whatever PEFT treats as linear, so Conv1D and quantised layers too
    EMBEDDING = auto()
    CONV = auto()
    PARAMETER = auto()  # `target_parameters`, such as fused experts
    ATTENTION = auto()  # nn.MultiheadAttention


_KINDS = (
    (peft_private.EmbeddingLayer, Kind.EMBEDDING),
    (peft_private.ConvLayer, Kind.CONV),
    (peft_private.ParameterLayer, Kind.PARAMETER),
    (peft_private.AttentionLayer, Kind.ATTENTION),
)


@dataclass(eq=False)
class Target:
    """One adapter on one of PEFT's layers. `rank`, `d_out` and `d_in` are those of one block."""

    layer: Any
    adapter: str
    path: str = ""  # of the layer inside the base model, as in an adapter file's keys

    @cached_property
    def kind(self) -> Kind:
        return next((kind for cls, kind in _KINDS if isinstance(self.layer, cls)), Kind.LINEAR)

    @cached_property
    def name(self) -> str:
        """The module's or parameter's name in the model before PEFT wrapped it."""
        name = self.path.replace(".base_layer", "")
        return f"{name}.{self.layer.parameter_name}" if self.kind is Kind.PARAMETER else name

    @cached_property
    def layout(self) -> Layout:
        if self.kind is Kind.PARAMETER:
            return Layout(experts=self.layer.num_experts)
        return Layout(groups=self.base.groups if self.kind is Kind.CONV else 1)

    @cached_property
    def rank(self) -> int:
        return self.shape("A")[0] // self.layout.blocks

    @cached_property
    def d_in(self) -> int:
        return math.prod(self.shape("A")[1:])

    @cached_property
    def d_out(self) -> int:
        return self.shape("B")[0] // self.layout.groups

    @property
    def base(self) -> Any:
        return self.layer.get_base_layer()

    @property
    def weight(self) -> Any:
        """The base weight as it is stored, or None for a quantiser that keeps it under another name."""
        name = self.layer.parameter_name if self.kind is Kind.PARAMETER else "weight"
        return getattr(self.base, name, None)

    @property
    def scaling(self) -> float:
        return self.layer.scaling[self.adapter]

    @property
    def zero_side(self) -> Side:
        """The factor that is zero in a fresh LoRA."""
        return "A" if self.kind is Kind.EMBEDDING else "B"

    def container_name(self, side: Side) -> str:
        return f"lora_embedding_{side}" if self.kind is Kind.EMBEDDING else f"lora_{side}"

    def container(self, side: Side) -> Any:
        return getattr(self.layer, self.container_name(side))

    def trained(self, side: Side) -> Any:
        """PEFT's own module or Parameter for this factor, which holds the trained half."""
        return dict(self.container(side).items())[self.adapter]

    def parameter(self, side: Side) -> nn.Parameter:
        return self.trained(side) if self.kind is Kind.EMBEDDING else self.trained(side).weight

    def shape(self, side: Side) -> tuple[int, ...]:
        return full_shape(self.parameter(side))

    def block_name(self, block: int) -> str:
        return self.name if self.layout.blocks == 1 else f"{self.name}[{block}]"


def unwrapped_name(name: str) -> str:
    return _WRAPPERS.sub("", name).rstrip(".")


def find_targets(base_model: nn.Module, adapter: str, prefix: str = "") -> list[Target]:
    return [
        Target(layer, adapter, unwrapped_name(path))
        for path, layer in base_model.named_modules(prefix=prefix)
        if isinstance(layer, LoraLayer) and adapter in (*layer.lora_A, *layer.lora_embedding_A)
    ]
