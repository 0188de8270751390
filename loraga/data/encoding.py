"""From texts and chats to batches whose labels leave the prompts out."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from loraga.data.replies import Messages, Render, reply_spans
from loraga.data.toolcalls import with_arguments_as_text
from loraga.errors import LoraGAError
from loraga.statistics.batches import IGNORED_LABEL

Tokens = dict[str, list[int]]  # "input_ids" and "labels"


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    max_length: int = 512
    encoder_decoder: bool = False

    def text(self, text: str) -> Tokens:
        ids = self._ended(self.tokenizer(text, verbose=False)["input_ids"])
        return self._cut(ids, ids)

    def pair(self, prompt: str, response: str) -> Tokens:
        if self.encoder_decoder:
            cut = {"truncation": True, "max_length": self.max_length}
            labels = self.tokenizer(text_target=response, **cut)["input_ids"]
            return {"input_ids": self.tokenizer(prompt, **cut)["input_ids"], "labels": labels}
        head = self.tokenizer(prompt, verbose=False)["input_ids"]
        tail = self._ended(self.tokenizer(response, add_special_tokens=False, verbose=False)["input_ids"])
        return self._cut(head + tail, [IGNORED_LABEL] * len(head) + tail)

    def chat(self, messages: Messages, tools: list[Any] | None = None, *, by_tags: bool = False) -> Tokens:
        """With `by_tags`, a template's own `{% generation %}` tags say what is learned, as they do in TRL."""
        weights = [message.get("weight", 1) for message in messages if message["role"] == "assistant"]
        render = partial(self._render, tools=tools)
        if any(message.get("tool_calls") for message in messages):
            messages = _with_calls_it_writes(messages, render)
        if (
            by_tags
            and all(weights)
            and re.search(r"{%-?\s*generation", self.tokenizer.get_chat_template(tools=tools))
        ):
            found = render(messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
            ids, marks = found["input_ids"], found["assistant_masks"]
        else:
            text = render(messages)
            in_reply = bytearray(len(text) + 1)  # for each place where a token may end
            spans = reply_spans(text, messages, render, self.tokenizer.eos_token or "", self._added_tokens)
            for (start, end), weight in zip(spans, weights, strict=True):
                in_reply[start + 1 : end + 1] = bytes([bool(weight)]) * (end - start)
            found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            ids, marks = found["input_ids"], [in_reply[last] for _, last in found["offset_mapping"]]
        return self._cut(
            ids, [token if mark else IGNORED_LABEL for token, mark in zip(ids, marks, strict=True)]
        )

    def collate(self, rows: list[Tokens]) -> dict[str, Tensor]:
        ids, labels = ([torch.tensor(row[key]) for row in rows] for key in ("input_ids", "labels"))
        return {
            "input_ids": pad_sequence(ids, True, self.tokenizer.pad_token_id or 0),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True),
            "labels": pad_sequence(labels, True, IGNORED_LABEL),
        }

    def batches(self, examples: Iterable[Tokens], size: int) -> Iterator[dict[str, Tensor]]:
        examples = iter(examples)
        while group := list(islice(examples, size)):
            yield self.collate(group)

    @cached_property
    def _added_tokens(self) -> list[str]:
        return list(self.tokenizer.get_added_vocab())

    def _render(self, messages: Messages, tokenize: bool = False, **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=tokenize, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise LoraGAError(f"the chat template rejects these messages: {error}") from error

    def _ended(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]

    def _cut(self, ids: list[int], labels: list[int]) -> Tokens:
        return {"input_ids": ids[: self.max_length], "labels": labels[: self.max_length]}


def _with_calls_it_writes(messages: Messages, render: Render) -> Messages:
    try:
        text = render(messages)
    except LoraGAError:  # most templates take a call's arguments as a mapping, but a few only as JSON
        text = render(messages := with_arguments_as_text(messages))
    if not any(turn.get("tool_calls") and turn.get("weight", 1) for turn in messages):
        return messages
    without = None
    with suppress(LoraGAError):  # a template that knows calls may insist on them
        without = render([{key: turn[key] for key in turn.keys() - {"tool_calls"}} for turn in messages])
    if without == text:
        raise LoraGAError("the chat template leaves tool calls out, so the model would learn to make none")
    return messages
