"""From a row to a checked text, prompt and response, or chat, in any of the field's usual layouts."""

import re
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from loraga.data.chats import read_chat, read_content, read_tools
from loraga.data.rows.row import Row
from loraga.data.spec import Data
from loraga.data.values import as_text, is_missing
from loraga.errors import LoraGAError, listed, warn

_PLACEHOLDER = re.compile(r"\{(\w[\w .-]*)\}")
_BRACES = re.compile(r"\{([^{}]+)\}")  # with anything else inside they are text, unless that names a column
_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")  # as JSON or Python prints them
# An answer may well be JSON of another kind.
_REPLY = re.compile(r"""\s*\[\s*\{\s*["'](role|from)["']\s*:\s*["'](assistant|gpt)["']""")
# Columns that usually hold a part of what is asked.
_OF_THE_PROMPT = ("prompt", "instruction", "question", "input", "context", "history", "system_prompt")
_OF_THE_RESPONSE = ("completion", "response", "output", "answer", "chosen", "labels")


@dataclass(frozen=True)
class Example:
    """It has `messages`, or else a `response` and its `prompt`, or else just `text`."""

    where: str
    text: str = ""
    prompt: str | None = None
    response: str = ""
    system: str = ""
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[Any] | None = None


# A row is read by the first of these whose columns it has.
STANDARD = (
    {"messages": "messages"},  # OpenAI, TRL
    {"messages": "conversations"},  # ShareGPT
    {"prompt": "prompt", "response": "completion"},  # TRL
    {"prompt": "prompt", "response": "response"},
    {"prompt": "instruction", "response": "output"},  # Alpaca
    {"prompt": "question", "response": "answer"},
    {"text": "text"},
)


def is_template(value: str | None) -> bool:
    return bool(_BRACES.search(value or ""))


def layouts_for(data: Data) -> list[list[str]]:
    """The columns of each layout that the rows may have."""
    if not data.templates:
        return [list(keys.values()) for keys in STANDARD]
    names = (_PLACEHOLDER.findall(each) or _BRACES.findall(each) or [each] for each in data.templates)
    return [list(chain(*names))]


def read_example(data: Data, row: Row) -> Example:
    try:
        return _by_keys(data, row) if data.templates else _standard(data, row)
    except LoraGAError as error:
        raise LoraGAError(f"{row.where}: {error}") from error


def _standard(data: Data, row: Row) -> Example:
    # Parquet and the Hub give every row all columns, with None in those that it lacks.
    present = [keys for keys in STANDARD if all(column in row for column in keys.values())]
    filled = [keys for keys in present if all(row[column] is not None for column in keys.values())]
    if not present:
        raise LoraGAError(
            f"the layout is not a standard one. {row.columns} Name them in data.text, or data.prompt and "
            "data.response, or data.messages."
        )
    keys = (filled or present)[0]
    if "text" in keys and "label" in row:
        raise LoraGAError(
            "it has 'text' and 'label'. To learn the label, set data.prompt and data.response; to learn the "
            "text, set data.text."
        )
    is_like_kto = keys.get("response") == "completion" or "messages" in keys
    if is_like_kto and str(row.get("label")).lower() == "false":
        raise LoraGAError("its 'label' is false, which marks a completion to avoid. Delete such rows.")
    example = _by_keys(data.model_copy(update=keys), row)
    read = list(keys.values())
    if keys.get("prompt") == "instruction" and not example.messages:
        read.append("input")
        if _is_filled(row, "history"):
            raise LoraGAError("it has a 'history'. Write the turns out under 'messages'.")
        example = replace(
            example, prompt="\n\n".join(filter(None, [example.prompt, _optional(row, "input")]))
        )
    if unread := [repr(name) for name in _needed(example) if name not in read and _is_filled(row, name)]:
        warn(
            f"Rows are read by {listed(map(repr, keys.values()))}, so {listed(unread)} is left out. To "
            "choose, name the columns or a template in data.prompt and data.response, or data.text."
        )
    return example if example.prompt is None else replace(example, system=_optional(row, "system"))


def _needed(example: Example) -> tuple[str, ...]:
    """The columns that would have added to it."""
    if example.messages:
        return ("system_prompt", *(() if example.messages[-1]["role"] == "assistant" else _OF_THE_RESPONSE))
    return _OF_THE_PROMPT + (_OF_THE_RESPONSE if example.prompt is None else ())


def _is_filled(row: Row, column: str) -> bool:
    return not is_missing(value := row.get(column)) and bool(value) and value != "[]"


def _by_keys(data: Data, row: Row) -> Example:
    if data.text:
        return Example(row.where, text=_filled(data.text, row))
    if data.messages:
        return _chat(row, read_chat(row[data.messages], data.messages))
    prompt, response = str(data.prompt), str(data.response)
    if not is_template(prompt) and isinstance(row[prompt], list):  # TRL's conversational form
        asked = [
            turn | {"weight": 0} if turn["role"] == "assistant" else turn
            for turn in read_chat(row[prompt], prompt)
        ]
        is_turns = not is_template(response) and isinstance(row[response], list)
        reply = (
            read_chat(row[response], response) if is_turns else [_turn("assistant", _filled(response, row))]
        )
        return _chat(row, asked + reply)
    question, answer = _filled(prompt, row), _filled(response, row)
    sides = ("prompt", prompt, _TURNS.match(question)), ("response", response, _REPLY.match(answer))
    for key, column, holds_turns in sides:
        if holds_turns and not is_template(column):
            raise LoraGAError(
                f"{column!r} holds a chat's turns, written out as text. Save the rows as JSON Lines, with "
                f"lists. If it is meant as text, name both columns, with data.{key} as '{{{column}}}'."
            )
    if not answer.strip():
        raise LoraGAError(f"{response!r} is empty. Fill it in, or delete the row.")
    return Example(row.where, prompt=question, response=_named(answer, data.classes))


def _chat(row: Row, messages: list[dict[str, Any]]) -> Example:
    if not any(turn["role"] == "assistant" for turn in messages):
        raise LoraGAError("it has no message with the role 'assistant', so nothing to learn from.")
    if isinstance(system := row.get("system"), str | list) and system and messages[0]["role"] != "system":
        messages = [_turn("system", read_content(system, "system")), *messages]
    tools = read_tools(row.get("tools"))
    if tools is None and str(row.get("functions")).lstrip("[ \n").startswith("{"):  # OpenAI's older name
        tools = read_tools(row["functions"])
    return Example(row.where, messages=messages, tools=tools)


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _named(response: str, classes: list[str] | None) -> str:
    """pandas writes whole numbers as 1.0 once their column has had a gap."""
    by_number = {str(number): name for number, name in enumerate(classes or [])}
    if classes and response.removesuffix(".0") not in by_number:
        raise LoraGAError(f"the response {response!r:.40} is not a position in data.classes.")
    return by_number.get(response.removesuffix(".0"), response)


def _filled(template: str, row: Row) -> str:
    def is_column(braces: re.Match[str]) -> bool:
        return bool(_PLACEHOLDER.fullmatch(braces[0])) or braces[1] in row

    if any(map(is_column, _BRACES.finditer(template))):
        return _BRACES.sub(lambda m: _or_empty(row[m[1]], m[1]) if is_column(m) else m[0], template)
    if not (text := as_text(row[template], template)).strip():
        raise LoraGAError(f"{template!r} is empty. Fill it in, or delete the row.")
    return text


def _optional(row: Row, column: str) -> str:
    return _or_empty(row.get(column), column)


def _or_empty(value: Any, column: str) -> str:
    return "" if is_missing(value) else as_text(value, column)
