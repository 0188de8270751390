"""OpenAI's and ShareGPT's turns, as chat templates take them."""

import json
from typing import Any

from loraga.data.rows.jsonfiles import with_numbers
from loraga.data.rows.row import TWO_VALUES, by_name, folded
from loraga.data.toolcalls import as_tool, with_arguments_as_mappings, wrapped
from loraga.data.values import as_text, is_missing
from loraga.errors import LoraGAError, warn

_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
_LEARN_FLAGS = ("train", "training", "loss")  # axolotl's and ms-swift's
_KEYS = {"role", "content", "from", "value", "weight", "tool_calls", *_LEARN_FLAGS}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


def read_chat(messages: Any, column: str) -> list[dict[str, Any]]:
    messages = _decoded(messages, column)
    messages = list(map(_with_usual_keys, messages)) if isinstance(messages, list) else [{}]
    if not all(turn.keys() & {"role", "from"} for turn in messages):
        raise LoraGAError(f"{column!r} must be a list of objects with 'role' and 'content'.")
    return [_openai(turn if "role" in turn else _from_sharegpt(turn)) for turn in messages]


def read_tools(tools: Any) -> list[Any] | None:
    if not tools or is_missing(tools):
        return None
    if not isinstance(tools := with_numbers(_decoded(tools, "tools")), list):
        raise LoraGAError(f"'tools' must be a list, not {tools!r:.40}.")
    return list(map(as_tool, tools)) or None


def read_content(content: Any, column: str) -> str:
    return "".join(map(_text_part, content)) if isinstance(content, list) else as_text(content, column)


def _with_usual_keys(turn: Any) -> dict[str, Any]:
    """Parquet and the Hub give every turn all keys, with None in those that it lacks."""
    pairs = turn.items() if isinstance(turn, dict) else []
    found = by_name((folded(k) if folded(k) in _KEYS else k, v) for k, v in pairs if v is not None)
    if repeated := [key for key, value in found.items() if value is TWO_VALUES]:
        raise LoraGAError(f"a turn's {repeated[0]!r} has two values.")
    if any(str(found.get(flag)).lower() in ("false", "0") for flag in _LEARN_FLAGS):
        found["weight"] = 0
    return found


def _decoded(value: Any, column: str) -> Any:
    """A CSV cell holds its list as JSON."""
    try:
        return json.loads(as_text(value, column)) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise LoraGAError(f"{column!r} is not valid JSON: {error}.") from error


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker = as_text(turn["from"], "from").lower()
    rest = {key: turn[key] for key in turn if key not in ("from", "value")}
    if speaker == "function_call":
        calls = _decoded(turn.get("value"), "value")
        calls = list(map(wrapped, calls if isinstance(calls, list) else [calls]))
        return rest | {"role": "assistant", "tool_calls": calls}
    content = turn.get("value", turn.get("content"))
    return rest | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": content}


def _openai(turn: dict[str, Any]) -> dict[str, Any]:
    rest = with_numbers({key: value for key, value in turn.items() if value is not None and key != "content"})
    if rest.get("weight", 1) not in (0, 1):
        raise LoraGAError(f"a turn's weight must be 0 or 1, not {rest['weight']!r:.40}.")
    if rest.get("tool_calls"):
        rest["tool_calls"] = _decoded(rest["tool_calls"], "tool_calls")
    if call := rest.get("function_call"):  # OpenAI's older form
        rest.setdefault("tool_calls", [wrapped(_decoded(call, "function_call"))])
    rest, content = with_arguments_as_mappings(rest), turn.get("content")
    if content is None and rest.get("tool_calls"):
        content = ""
    # A template may have roles of its own, so this is no refusal.
    if (role := as_text(turn["role"], "role").lower()) not in _ROLES:
        warn(f"The role {role!r:.40} is not a usual one. Only the turns of 'assistant' are learned.")
    content = read_content(content, "content")
    if role == "assistant" and rest.get("weight", 1) and not (content.strip() or rest.get("tool_calls")):
        warn("An assistant's turn is empty, so the model will learn to give no reply there.")
    return rest | {"role": role, "content": content}


def _text_part(part: Any) -> str:
    if isinstance(part, str):
        return as_text(part, "text")
    if not isinstance(part, dict) or part.get("type", "text") != "text":
        kind = part.get("type") if isinstance(part, dict) else part
        raise LoraGAError(f"a turn has a part of type {kind!r:.40}, and the command line reads only text.")
    return as_text(part.get("text"), "text")
