"""One adapter on one of PEFT's layers, described as one or more [d_out, d_in] matrices."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from loraga.distributed.sharding import compute_device, full_shape
from loraga.maths.halves import Layout, Side
from loraga.maths.terms import Term

# Path segments that wrappers add. Without them a layer has one name, however the model is wrapped.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module)(?:\.|$)")

Terms = Iterator[tuple[int, Term]]  # each with the index of its block


@dataclass(eq=False)
class Target(ABC):
    """What all kinds of layer share; `kinds.py` has a subclass for each.

    `rank`, `d_out` and `d_in` are those of one block.
    """

    layer: Any
    adapter: str
    path: str = ""  # of the layer inside the base model, as in an adapter file's keys

    zero_side: ClassVar[Side] = "B"  # the factor that is zero in a fresh LoRA
    bare_factors: ClassVar[bool] = False  # Parameters, where other kinds have modules
    is_linear: ClassVar[bool] = False  # only these can be quantised, or split by tensor parallelism
    may_be_an_outlier: ClassVar[bool] = True  # and so no measure for the rate
    why_unsupported: ClassVar[str | None] = None  # the reason that this kind always gets a plain init

    @abstractmethod
    def terms(self, x: Tensor, dy: Tensor) -> Terms:
        """One call's part of the weight's gradient, from the input and the output's gradient."""

    @abstractmethod
    def as_blocks(self, weight: Tensor) -> Tensor:
        """The stored weight as [block, d_out, d_in]."""

    @property
    def parameter_name(self) -> str | None:
        """Set where the adapter is on a bare parameter, and not on a module."""
        return None

    @property
    def can_hold_offset(self) -> bool:
        return False

    @property
    def has_plain_factors(self) -> bool:
        return not self.is_linear or isinstance(self.trained("A"), nn.Linear)

    @cached_property
    def layout(self) -> Layout:
        return Layout()

    @cached_property
    def name(self) -> str:
        """The module's or parameter's name in the model before PEFT wrapped it."""
        name = self.path.replace(".base_layer", "")
        return f"{name}.{self.parameter_name}" if self.parameter_name else name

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
        return getattr(self.base, self.parameter_name or "weight", None)

    @property
    def scaling(self) -> float:
        return self.layer.scaling[self.adapter]

    @property
    def device(self) -> torch.device:
        return compute_device(self.parameter("A"))

    def container_name(self, side: Side) -> str:
        return f"lora_{side}"

    def container(self, side: Side) -> Any:
        return getattr(self.layer, self.container_name(side))

    def trained(self, side: Side) -> Any:
        """PEFT's own module or Parameter for this factor, which holds the trained half."""
        return dict(self.container(side).items())[self.adapter]

    def parameter(self, side: Side) -> nn.Parameter:
        return self.trained(side) if self.bare_factors else self.trained(side).weight

    def shape(self, side: Side) -> tuple[int, ...]:
        return full_shape(self.parameter(side))

    def block_name(self, block: int) -> str:
        return self.name if self.layout.blocks == 1 else f"{self.name}[{block}]"


def unwrapped_name(name: str) -> str:
    return _WRAPPERS.sub("", name).rstrip(".")
