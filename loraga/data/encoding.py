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

from loraga.data.omissions import omissions
from loraga.data.replies import Messages, Render, Span, after_a_reply, reply_spans, token_at
from loraga.data.toolcalls import with_arguments_as_text
from loraga.errors import LoraGAError, warn
from loraga.statistics.batches import IGNORED_LABEL

Tokens = dict[str, list[int]]  # "input_ids" and "labels"
# OpenAI's newest and oldest names, which many templates do not know.
_USUAL_ROLES = {"developer": "system", "function": "tool"}


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    max_length: int = 512
    encoder_decoder: bool = False

    def text(self, text: str) -> Tokens:
        ids = self._ended(self._started(text))
        return self._cut(ids, ids)

    def pair(self, prompt: str, response: str) -> Tokens:
        if self.encoder_decoder:
            cut = {"truncation": True, "max_length": self.max_length}
            labels = self.tokenizer(text_target=response, **cut)["input_ids"]
            return {"input_ids": self.tokenizer(prompt, **cut)["input_ids"], "labels": labels}
        head = self._started(prompt)
        tail = self._ended(self.tokenizer(response, add_special_tokens=False, verbose=False)["input_ids"])
        return self._cut(head + tail, [IGNORED_LABEL] * len(head) + tail)

    def chat(self, messages: Messages, tools: list[Any] | None = None, *, by_tags: bool = False) -> Tokens:
        """With `by_tags`, a template's own `{% generation %}` tags say what is learned, as they do in TRL."""
        weights = [message.get("weight", 1) for message in messages if message["role"] == "assistant"]
        render = partial(self._render, tools=tools)
        messages = _with_roles_it_writes(messages, render)
        if any(message.get("tool_calls") for message in messages):
            messages, text = _with_calls_it_writes(messages, render)
        else:
            text = render(messages)
        for part in omissions(text, messages, tools):
            warn(f"The model's chat template leaves out {part}, so the model neither reads nor learns that.")
        if (
            by_tags
            and all(weights)
            and re.search(r"{%-?\s*generation", self.tokenizer.get_chat_template(tools=tools))
        ):
            found = render(messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
            ids, marks = found["input_ids"], found["assistant_masks"]
        else:
            spans = reply_spans(text, messages, render, self.tokenizer.eos_token or "", self._added_tokens)
            if self._leaves_replies_open:
                text, spans = self._closed(text, spans, messages[-1])
            in_reply = bytearray(len(text) + 1)  # for each place where a token may end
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

    @cached_property
    def _leaves_replies_open(self) -> bool:
        """As GLM's template does. There a model stops by opening the next turn."""
        with suppress(LoraGAError):
            return not after_a_reply(self._render)
        return False

    def _closed(self, text: str, spans: list[Span], last: dict[str, Any]) -> tuple[str, list[Span]]:
        if last["role"] == "assistant":
            next_turn = after_a_reply(self._render, "tool" if last.get("tool_calls") else "user")
            text += token_at(next_turn, 0, self._added_tokens) or self.tokenizer.eos_token or ""

        def closed(end: int) -> int:
            return end + len(token_at(text, end, self._added_tokens))

        return text, [(start, closed(end)) for start, end in spans]

    def _render(self, messages: Messages, tokenize: bool = False, **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=tokenize, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise LoraGAError(f"the chat template rejects these messages: {error}") from error

    def _started(self, text: str) -> list[int]:
        """The text may have its start token written out already."""
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        return ids[1:] if ids[:2] == [self.tokenizer.bos_token_id] * 2 else ids

    def _ended(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]

    def _cut(self, ids: list[int], labels: list[int]) -> Tokens:
        return {"input_ids": ids[: self.max_length], "labels": labels[: self.max_length]}


def _with_roles_it_writes(messages: Messages, render: Render) -> Messages:
    for role in sorted(_USUAL_ROLES.keys() & {turn["role"] for turn in messages}):
        with suppress(LoraGAError):
            if render(messages) != render(_changed(messages, role, content="?")):
                continue
        messages = _changed(messages, role, role=_USUAL_ROLES[role])
    return messages


def _changed(messages: Messages, of_role: str, **changes: str) -> Messages:
    return [turn | changes if turn["role"] == of_role else turn for turn in messages]


def _with_calls_it_writes(messages: Messages, render: Render) -> tuple[Messages, str]:
    """And their text."""
    try:
        text = render(messages)
    except LoraGAError:  # most templates take a call's arguments as a mapping, but a few only as JSON
        text = render(messages := with_arguments_as_text(messages))
    if not any(turn.get("tool_calls") and turn.get("weight", 1) for turn in messages):
        return messages, text
    without = None
    with suppress(LoraGAError):  # a template that knows calls may insist on them
        without = render([{key: turn[key] for key in turn.keys() - {"tool_calls"}} for turn in messages])
    if without == text:
        raise LoraGAError("the chat template leaves tool calls out, so the model would learn to make none")
    return messages, text
