"""One class for each kind of layer that PEFT adapts. Nothing else needs to know the kinds apart."""

import copy
from functools import cached_property, partial
from typing import Any

import torch
from einops import rearrange
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from loraga.compat import peft_private
from loraga.errors import LoraGAError
from loraga.maths.halves import SIDES, Layout, Side
from loraga.maths.terms import Lookups, Rows, Whole
from loraga.model.targets import Target, Terms, unwrapped_name

# Patches are several times the size of the image that they come from, so they are cut a few at a time.
MOST_PATCH_ENTRIES = 2**23


class Linear(Target):
    """Whatever PEFT treats as linear, so GPT-2's Conv1D and quantised layers too."""

    is_linear = True

    @property
    def can_hold_offset(self) -> bool:
        return True

    def terms(self, x: Tensor, dy: Tensor) -> Terms:
        x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
        if len(x) != len(dy):
            raise LoraGAError(
                f"The layout of {self.name} is not recognised: it has {len(x)} rows of input and {len(dy)} "
                "of output, as under sequence parallelism. Keep its input and output whole along the "
                "sequence."
            )
        yield 0, Rows(x, dy)

    def as_blocks(self, weight: Tensor) -> Tensor:
        return (weight.T if isinstance(self.base, Conv1D) else weight)[None]


class Attention(Linear):
    """It computes with its weights directly, so no hook sees their inputs."""

    is_linear = False
    why_unsupported = "nn.MultiheadAttention is not supported"

    @property
    def can_hold_offset(self) -> bool:
        return False


class Embedding(Target):
    zero_side = "A"
    bare_factors = True

    def container_name(self, side: Side) -> str:
        return f"lora_embedding_{side}"

    def terms(self, x: Tensor, dy: Tensor) -> Terms:
        ids, dy = x.flatten(), dy.reshape(-1, dy.shape[-1]).float()
        if self.base.padding_idx is not None:
            dy = dy * (ids != self.base.padding_idx)[:, None]
        if self.base.scale_grad_by_freq:
            dy = dy / ids.new_zeros(self.d_in).scatter_add_(0, ids.long(), torch.ones_like(ids))[ids, None]
        yield 0, Lookups(ids, dy, self.d_in)

    def as_blocks(self, weight: Tensor) -> Tensor:
        return weight.T[None]


class Convolution(Target):
    may_be_an_outlier = False  # a ResNet's differ by hundreds of times, and all of them count

    @cached_property
    def layout(self) -> Layout:
        return Layout(groups=self.base.groups)

    @property
    def can_hold_offset(self) -> bool:
        return self.base.groups == 1 and _is_a_plain_convolution(self.base)

    @property
    def has_plain_factors(self) -> bool:
        """PEFT makes them of the layer's own class."""
        return all(_is_a_plain_convolution(self.trained(side)) for side in SIDES)

    def terms(self, x: Tensor, dy: Tensor) -> Terms:
        if x.ndim == len(self.base.kernel_size) + 1:
            x, dy = x[None], dy[None]
        step = max(1, MOST_PATCH_ENTRIES // (dy[0, 0].numel() * self.d_in))
        for images, gradients in zip(x.split(step), dy.split(step), strict=True):
            patches = self._patches(images)
            # PEFT's A reads every input channel, also in a grouped convolution. Only B is grouped.
            by_group = rearrange(gradients, "n (g out) ... -> g (n ...) out", g=self.layout.groups)
            for group, rows in enumerate(by_group):
                yield group, Rows(patches, rows)

    def as_blocks(self, weight: Tensor) -> Tensor:
        return rearrange(weight, "(group out) ... -> group out (...)", group=self.layout.groups)

    def _patches(self, x: Tensor) -> Tensor:
        """[n, channels, *space] to [(n *positions), (channels *kernel)]."""
        conv = self.base
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        x = nn.functional.pad(x, conv._reversed_padding_repeated_twice, mode)
        geometry = list(zip(conv.kernel_size, conv.stride, conv.dilation, strict=True))
        for axis, (size, stride, dilation) in enumerate(geometry, start=2):
            x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        return x.movedim(1, 1 + len(geometry)).reshape(-1, self.d_in)


def _is_a_plain_convolution(conv: Any) -> bool:
    """A subclass may standardise its weight, pad or add an activation, or only cast. A trial tells."""
    if type(conv).forward.__module__ == nn.Conv2d.__module__:
        return True
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    twin = copy.copy(conv)  # with weights of its own, since the real ones may be zero or sharded
    weight = draw(conv.out_channels, conv.in_channels // conv.groups, *conv.kernel_size)
    twin._parameters = conv._parameters | {"weight": weight, "bias": None}
    x = draw(
        1,
        conv.in_channels,
        *(size * step + 1 for size, step in zip(conv.kernel_size, conv.dilation, strict=True)),
    )
    try:
        found, plain = type(conv).forward(twin, x), conv._conv_forward(x, weight, None)
        return found.shape == plain.shape and torch.allclose(found, plain)
    except Exception:  # it is the user's code, and may need anything
        return False


class BareParameter(Target):
    """`target_parameters`, such as fused experts. Its `dy` is the parameter's own gradient."""

    @property
    def parameter_name(self) -> str:
        return self.layer.parameter_name

    @cached_property
    def layout(self) -> Layout:
        return Layout(experts=self.layer.num_experts)

    def terms(self, x: Tensor, dy: Tensor) -> Terms:
        """None for an idle expert, whose zeros would use up its second iterations. That takes one wait."""
        blocks = self.as_blocks(dy)
        for index, has_gradient in enumerate(blocks.any((1, 2)).tolist()):
            if has_gradient:
                yield index, Whole(blocks[index])

    def as_blocks(self, weight: Tensor) -> Tensor:
        weight = weight.reshape(-1, *weight.shape[-2:])
        return weight.mT if peft_private.stores_transposed(self.layer) else weight


_KINDS: tuple[tuple[type, type[Target]], ...] = (
    (peft_private.EmbeddingLayer, Embedding),
    (peft_private.ConvLayer, Convolution),
    (peft_private.ParameterLayer, BareParameter),
    (peft_private.AttentionLayer, Attention),
)


def target_of(layer: Any, adapter: str, path: str = "") -> Target:
    return next((kind for cls, kind in _KINDS if isinstance(layer, cls)), Linear)(layer, adapter, path)


def find_targets(base_model: nn.Module, adapter: str, prefix: str = "") -> list[Target]:
    return [
        target_of(layer, adapter, unwrapped_name(path))
        for path, layer in base_model.named_modules(prefix=prefix)
        if isinstance(layer, LoraLayer) and adapter in (*layer.lora_A, *layer.lora_embedding_A)
    ]
