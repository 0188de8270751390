"""From texts and chats to batches whose labels leave the prompts out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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

    def chat(self, messages: list[dict[str, Any]]) -> Tokens:
        text = self._render(messages)
        replies = [
            self._reply_span(text, messages[: turn + 1])
            for turn, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        labels = [
            token if any(start < last <= end for start, end in replies) else IGNORED_LABEL
            for token, (_, last) in zip(found["input_ids"], found["offset_mapping"], strict=True)
        ]
        return self._cut(found["input_ids"], labels)

    def batches(self, examples: Iterable[Tokens], size: int) -> Iterator[dict[str, Tensor]]:
        examples = iter(examples)
        while group := list(islice(examples, size)):
            ids, labels = ([torch.tensor(each[key]) for each in group] for key in ("input_ids", "labels"))
            yield {
                "input_ids": pad_sequence(ids, True, self.tokenizer.pad_token_id or 0),
                "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True),
                "labels": pad_sequence(labels, True, IGNORED_LABEL),
            }

    def _reply_span(self, text: str, so_far: list[dict[str, Any]]) -> tuple[int, int]:
        """Where in the rendered chat its last message so far lies, with the tokens that end it."""
        before, after = self._render(so_far[:-1], add_generation_prompt=True), self._render(so_far)
        if text.startswith(after) and after.startswith(before):
            return len(before), len(after)
        # Some templates write a turn differently once others follow it. Look for the reply itself.
        reply = so_far[-1]["content"].strip()
        start = text.find(reply, len(self._render(so_far[:-1])))
        if start < 0:
            raise LoraGAError("the chat template rewrites a reply, so the prompts cannot be masked")
        end, eos = start + len(reply), self.tokenizer.eos_token or ""
        return start, end + len(eos) * text.startswith(eos, end)

    def _render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise LoraGAError(f"the chat template rejects these messages: {error}") from error

    def _ended(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]

    def _cut(self, ids: list[int], labels: list[int]) -> Tokens:
        return {"input_ids": ids[: self.max_length], "labels": labels[: self.max_length]}
