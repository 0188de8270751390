"""From a data set's rows to checked texts, prompt and response pairs, or chats."""

import json
import os
import re
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from loraga.data.rows.columns import MOST_ROW_CHARACTERS, too_long
from loraga.data.rows.sources import read_rows
from loraga.data.spec import Data
from loraga.errors import LoraGAError

_PLACEHOLDER = re.compile(r"\{(\w[\w .-]*)\}")


@dataclass(frozen=True)
class Example:
    where: str
    parts: tuple[Any, ...]  # (text,), (prompt, response) or (messages,)


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def read_examples(data: Data, count: int) -> list[Example]:
    templates = [template for template in (data.text, data.prompt, data.response, data.messages) if template]
    columns = [name for template in templates for name in _PLACEHOLDER.findall(template) or [template]]
    examples = []
    with closing(read_rows(data, columns)) as rows:
        for where, row in islice(rows, count):
            if sum(len(str(value)) for value in row.values()) > MOST_ROW_CHARACTERS:
                raise too_long(where)
            try:
                examples.append(Example(where, _parts(data, row)))
            except LoraGAError as error:
                raise LoraGAError(f"{where}: {error}") from error
    if not examples:
        raise LoraGAError(f"{data.path}: there are no rows.")
    return examples


def is_template(value: str) -> bool:
    return bool(_PLACEHOLDER.search(value))


def _parts(data: Data, row: dict[str, Any]) -> tuple[Any, ...]:
    if data.messages:
        return (_chat(row[data.messages], data.messages),)
    texts = [_filled(template, row) for template in (data.text, data.prompt, data.response) if template]
    if data.classes:
        by_number = {str(number): name for number, name in enumerate(data.classes)}
        if texts[-1] not in by_number:
            raise LoraGAError(f"the response {texts[-1]!r:.40} is not a position in data.classes.")
        texts[-1] = by_number[texts[-1]]
    return tuple(texts)


def _filled(template: str, row: dict[str, Any]) -> str:
    if is_template(template):
        return _PLACEHOLDER.sub(lambda match: _text(row[match[1]], match[1]), template)
    if not (text := _text(row[template], template)).strip():
        raise LoraGAError(f"{template!r} is empty. Fill it in, or delete the row.")
    return text


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str | int | float) or isinstance(value, bool) or value != value:
        hint = " For chats, use data.messages." if isinstance(value, list) else ""
        raise LoraGAError(f"{column!r} must be text, not {value!r:.40}.{hint}")
    if re.search("[\ud800-\udfff]", text := str(value)):
        raise LoraGAError(f"{column!r} holds half of a character: a lone surrogate escape.")
    return text


def _chat(messages: Any, column: str) -> list[dict[str, Any]]:
    if isinstance(messages, str):  # as in a CSV cell
        try:
            messages = json.loads(messages)
        except (ValueError, RecursionError) as error:
            raise LoraGAError(f"{column!r} is not a JSON list of messages: {error}.") from error
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and {"role", "content"} <= message.keys() for message in messages
    ):
        raise LoraGAError(f"{column!r} must be a list of objects with 'role' and 'content'.")
    chat = [
        {
            **message,
            "role": _text(message["role"], "role").lower(),
            "content": _text(message["content"], "content"),
        }
        for message in messages
    ]
    if not any(message["role"] == "assistant" for message in chat):
        raise LoraGAError(f"{column!r} has no message with the role 'assistant', so nothing to learn from.")
    return chat
