"""Each kind of layer's input and output gradient, as fp32 terms for the estimators."""

from collections.abc import Callable, Iterator

import torch
from einops import rearrange
from torch import Tensor

from loraga.compat import peft_private
from loraga.errors import LoraGAError
from loraga.maths.terms import Lookups, Rows, Term, Whole
from loraga.model.targets import Kind, Target

# Patches are several times the size of the image that they come from, so they are cut a few at a time.
MOST_PATCH_ENTRIES = 2**23

Terms = Iterator[tuple[int, Term]]  # each with the index of its block


def _linear(target: Target, x: Tensor, dy: Tensor) -> Terms:
    x, dy = (rearrange(tensor, "... features -> (...) features").float() for tensor in (x, dy))
    if len(x) != len(dy):
        raise LoraGAError(
            f"The layout of {target.name} is not recognised: it has {len(x)} rows of input and {len(dy)} of "
            "output, as under sequence parallelism. Keep its input and output whole along the sequence."
        )
    yield 0, Rows(x, dy)


def _embedding(target: Target, ids: Tensor, dy: Tensor) -> Terms:
    ids, dy = ids.flatten(), rearrange(dy, "... features -> (...) features").float()
    if target.base.padding_idx is not None:
        dy = dy * (ids != target.base.padding_idx)[:, None]
    if target.base.scale_grad_by_freq:
        dy = dy / torch.bincount(ids)[ids, None]
    yield 0, Lookups(ids, dy, target.d_in)


def _conv(target: Target, x: Tensor, dy: Tensor) -> Terms:
    if x.ndim == len(target.base.kernel_size) + 1:
        x, dy = x[None], dy[None]
    step = max(1, MOST_PATCH_ENTRIES // (dy[0, 0].numel() * target.d_in))
    for images, gradients in zip(x.split(step), dy.split(step), strict=True):
        patches = _patches(target, images.float())
        # PEFT's A reads every input channel, also in a grouped convolution. Only B is grouped.
        by_group = rearrange(gradients.float(), "n (g out) ... -> g (n ...) out", g=target.layout.groups)
        for group, rows in enumerate(by_group):
            yield group, Rows(patches, rows)


def _patches(target: Target, x: Tensor) -> Tensor:
    """[n, channels, *space] to [(n *positions), (channels *kernel)]."""
    conv = target.base
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    x = torch.nn.functional.pad(x, conv._reversed_padding_repeated_twice, mode)
    geometry = list(zip(conv.kernel_size, conv.stride, conv.dilation, strict=True))
    for axis, (size, stride, dilation) in enumerate(geometry, start=2):
        x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return x.movedim(1, 1 + len(geometry)).reshape(-1, target.d_in)


def _parameter(target: Target, _: Tensor, gradient: Tensor) -> Terms:
    gradient = gradient.reshape(-1, *gradient.shape[-2:])
    if peft_private.stores_transposed(target.layer):
        gradient = gradient.mT
    # The only wait for the device inside a hook. It saves the QRs of every expert that saw no token.
    for expert, used in enumerate(gradient.any(dim=(1, 2)).tolist()):
        if used:
            yield expert, Whole(gradient[expert].float())


TERMS: dict[Kind, Callable[[Target, Tensor, Tensor], Terms]] = {
    Kind.LINEAR: _linear,
    Kind.EMBEDDING: _embedding,
    Kind.CONV: _conv,
    Kind.PARAMETER: _parameter,
}
