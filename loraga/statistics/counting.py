"""How many tokens and labels a batch holds, whatever its container and its padding. The rate follows both."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from heapq import nlargest
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from loraga.compat.transformers_private import shifts_labels
from loraga.model.heads import HeadLayer
from loraga.model.targets import Target
from loraga.statistics.batches import IGNORED_LABEL, inner_model, supervised_tokens

Arguments = Mapping[str, Any]


class Counts:
    """Of the batch in hand.

    A loss may call the model several times: for each text of a pair, or a part of the batch at a time. Those
    calls add up. A layer's repeats within one call do not, as where blocks share their weights.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._calls: dict[nn.Module, list[Arguments]] = defaultdict(list)
        self._rows: dict[Target, list[int]] = defaultdict(list)  # with the padding
        self._examples: dict[Target, list[int]] = defaultdict(list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A loss may call any of the nested models, and a call of `forward` itself passes a hook by."""
        with ExitStack() as hooks:
            for module in self._model.modules():
                if module is self._model or isinstance(module, PeftModel | PreTrainedModel):
                    hooks.enter_context(module.register_forward_pre_hook(self._note_call, with_kwargs=True))
            yield

    def clear(self) -> None:
        for seen in (self._calls, self._rows, self._examples):
            seen.clear()

    def note_gradient(self, target: Target, x: Tensor | None, dy: Tensor) -> None:
        self._rows[target].append(0 if x is None else dy.numel() // target.d_out)
        if isinstance(target, HeadLayer):
            self._examples[target].append(target.labels_in(dy))

    def tokens_and_labels(self, batch: Any) -> tuple[float, float]:
        """The tokens are those of the layer that has most. Where no labels show, each token is one."""
        calls: list[Arguments] = max([*self._calls.values(), [{}]], key=len)
        arguments = _by_name(batch)
        rows, examples = (
            {sum(nlargest(len(calls), counts)) for counts in seen.values()}
            for seen in (self._rows, self._examples)
        )
        tokens = _unpadded_tokens(self._model, arguments, _masks(self._model, arguments, calls), rows)
        labels = supervised_tokens(self._model, batch) or max(examples, default=0)
        return tokens, labels or supervised_tokens(self._model, arguments) or tokens

    def _note_call(self, module: nn.Module, args: Any, kwargs: Arguments) -> None:
        if torch.is_grad_enabled():
            # sentence-transformers passes one mapping, and puts the outputs in it, so it is not kept.
            given = {**args[0], **kwargs} if args and isinstance(args[0], Mapping) else kwargs
            self._calls[module].append({name: given.get(name) for name in ("attention_mask", "labels")})


def _by_name(batch: Any) -> Arguments:
    """The model's arguments, as far as they can be told in a batch that only the user's loss unpacks."""
    batch = _as_mapping(batch)
    return {**_inside(batch), **batch} if isinstance(batch, Mapping) else _inside(batch)


def _masks(model: nn.Module, batch: Arguments, calls: list[Arguments]) -> list[Tensor]:
    """For a single call the batch's own comes first, since reading it need not wait for the device."""

    def found_in(parts: list[Arguments]) -> list[Tensor]:
        return [mask for part in parts if (mask := _real_positions(model, part)) is not None]

    first, second = ([batch], calls) if len(calls) == 1 else (calls, [batch])
    return found_in(first) or found_in(second)


def _unpadded_tokens(model: nn.Module, batch: Arguments, masks: list[Tensor], rows: set[int]) -> float:
    positions, labels = sum(mask.numel() for mask in masks), batch.get("labels")
    share = sum(int(mask.count_nonzero()) for mask in masks) / positions if positions else 1
    tokens = {count: count * share for count in rows}
    has_a_decoder = getattr(getattr(inner_model(model), "config", None), "is_encoder_decoder", False)
    if has_a_decoder and isinstance(labels, Tensor) and labels.ndim == 2 and labels.numel() in rows:
        # The mask is the encoder's, and the decoder's padding shows in the labels.
        in_the_encoder = tokens[positions] if positions == labels.numel() else 0
        tokens[labels.numel()] = max(in_the_encoder, supervised_tokens(model, batch) or 0)
    return max(tokens.values(), default=0)


def _real_positions(model: nn.Module, batch: Arguments) -> Tensor | None:
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask
    if isinstance(mask, Tensor) and mask.ndim == 4:  # a float one is added to the scores
        return (mask == 0 if mask.is_floating_point() else mask).any(2).any(1)
    if isinstance(labels, Tensor) and labels.ndim == 2 and shifts_labels(inner_model(model)):
        return (labels != IGNORED_LABEL).flip(1).cumsum(1) > 0  # up to each row's last label
    return None


def _as_mapping(part: Any) -> Any:
    if is_dataclass(part) and not isinstance(part, type):
        return {field.name: getattr(part, field.name, None) for field in fields(part)}
    return part._asdict() if isinstance(part, tuple) and hasattr(part, "_asdict") else part


def _inside(part: Any) -> dict[str, Any]:
    """Labels that have no name are known by an ignored one."""
    part = _as_mapping(part)
    if isinstance(part, Mapping) and "input_ids" in part:
        return {**part}
    if isinstance(part, Tensor):
        holds_ids = part.dtype == torch.long and part.layout == torch.strided and not part.is_nested
        return {"labels": part} if holds_ids and bool((part == IGNORED_LABEL).any()) else {}
    members = part.values() if isinstance(part, Mapping) else part if isinstance(part, list | tuple) else []
    return {name: value for member in members for name, value in _inside(member).items()}
