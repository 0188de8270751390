"""How many tokens and labels a batch holds, whatever its container and its padding. The rate follows both."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from heapq import nlargest
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from loraga.model.heads import HeadLayer
from loraga.model.subject import Subject
from loraga.model.targets import Target
from loraga.statistics.batches import supervised_tokens
from loraga.statistics.padding import Padding, is_encoder_decoder, parts_of


class _Seen(NamedTuple):
    """By one layer, with the padding."""

    model: nn.Module  # whose calls they came through
    rows: int
    rows_of_one_call: int


class Counts:
    """Of the batch in hand.

    A loss may call the model several times: for each text of a pair, or a part of the batch at a time. Those
    calls add up. A layer's repeats within one call do not, as where blocks share their weights.
    """

    def __init__(self, subject: Subject) -> None:
        self._model, self._base = subject.runner, subject.base_model
        # A loss may call any of these, and a call of `forward` itself passes a hook by. The innermost first.
        self._models = {
            module: set(module.modules())
            for module in reversed(list(self._model.modules()))
            if module in (self._model, self._base) or isinstance(module, PeftModel | PreTrainedModel)
        }
        self._masks: dict[nn.Module, list[Any]] = defaultdict(list)  # one for each call, or None
        self._outer_mask: Any = None
        self._rows: dict[Target, list[int]] = defaultdict(list)
        self._examples: dict[Target, list[int]] = defaultdict(list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for model in self._models:
                hooks.enter_context(model.register_forward_pre_hook(self._note_call, with_kwargs=True))
            yield

    def clear(self) -> None:
        for seen in (self._masks, self._rows, self._examples):
            seen.clear()
        self._outer_mask = None

    def note_gradient(self, target: Target, x: Tensor | None, dy: Tensor) -> None:
        self._rows[target].append(0 if x is None else dy.numel() // target.d_out)
        if isinstance(target, HeadLayer):
            self._examples[target].append(target.labels_in(dy))

    def tokens_and_labels(self, batch: Any, supervised: int | None) -> tuple[float, float]:
        """The tokens are those of the layer that has most. Where no labels show, each token is one."""
        parts = parts_of(batch)
        by_masks = Padding.of_masks(part.get("attention_mask") for part in parts)
        by_labels = Padding.of_labels(self._base, (part.get("labels") for part in parts))
        layers = {self._seen(target, counts) for target, counts in self._rows.items()}
        tokens = max((self._unpadded(seen, by_masks, by_labels) for seen in layers), default=0)
        examples = max((self._seen(*head).rows for head in self._examples.items()), default=0)
        in_the_parts = (supervised_tokens(self._model, part) or 0 for part in parts)
        return tokens, supervised or examples or sum(in_the_parts) or tokens

    def _seen(self, target: Target, counts: list[int]) -> _Seen:
        around = (model for model, members in self._models.items() if target.layer in members)
        model = max(around, key=lambda model: len(self._masks[model]))
        return _Seen(model, sum(nlargest(len(self._masks[model]) or 1, counts)), max(counts))

    def _unpadded(self, seen: _Seen, by_masks: Padding, by_labels: Padding) -> float:
        if getattr(seen.model, "main_input_name", None) == "pixel_values":
            return seen.rows  # a caption may be padded to just as many
        # A batch's mask may be of something else, so its size must fit. If it fits each call, the same rows
        # were run again.
        sizes = {seen.rows, seen.rows_of_one_call} - {0}
        fitting = [padding for padding in (by_masks, by_labels) if padding.size in sizes]
        if is_encoder_decoder(self._base) and fitting:  # with two of one size, it may be either's layer
            return max(padding.real for padding in fitting)
        if by_masks in fitting:  # before the calls' masks, which are on the device
            return by_masks.real
        if (in_the_calls := Padding.of_masks(self._masks[seen.model])).size:
            # Rows beyond the mask's are the model's own, such as Longformer's further padding.
            return in_the_calls.real * min(1, seen.rows / in_the_calls.size)
        return by_labels.real if fitting else seen.rows

    def _note_call(self, model: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        if torch.is_grad_enabled():
            # sentence-transformers passes one mapping.
            given = {**args[0], **kwargs} if args and isinstance(args[0], Mapping) else kwargs
            mask = given.get("attention_mask")
            if isinstance(mask, Mapping):  # Gemma3 hands its decoder a ready one for each kind of layer
                mask = self._outer_mask
            elif given.get("input_ids") is not None:
                self._outer_mask = mask
            is_a_caption_s = given.get("pixel_values") is not None
            self._masks[model].append(None if is_a_caption_s else mask)
