"""OpenAI's and ShareGPT's turns, as chat templates take them."""

import json
from typing import Any

from loraga.data.rows.jsonfiles import with_numbers
from loraga.data.values import as_text
from loraga.errors import LoraGAError, warn

_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}


def read_chat(messages: Any, column: str) -> list[dict[str, Any]]:
    messages = _decoded(messages, column)
    if not isinstance(messages, list) or not all(
        isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in messages
    ):
        raise LoraGAError(f"{column!r} must be a list of objects with 'role' and 'content'.")
    return [_openai(turn if "role" in turn else _from_sharegpt(turn)) for turn in messages]


def read_tools(tools: Any) -> list[Any] | None:
    if not tools or tools != tools:
        return None
    if not isinstance(tools := with_numbers(_decoded(tools, "tools")), list):
        raise LoraGAError(f"'tools' must be a list, not {tools!r:.40}.")
    return tools or None


def _decoded(value: Any, column: str) -> Any:
    """A CSV cell holds its list as JSON."""
    try:
        return json.loads(as_text(value, column)) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise LoraGAError(f"{column!r} is not valid JSON: {error}.") from error


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker, weight = as_text(turn["from"], "from").lower(), turn.get("weight")
    if speaker == "function_call":
        calls = _decoded(turn.get("value"), "value")
        calls = [
            {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
        ]
        return {"role": "assistant", "tool_calls": calls, "weight": weight}
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value"), "weight": weight}


def _openai(turn: dict[str, Any]) -> dict[str, Any]:
    # Parquet and the Hub give every turn all keys, with None in those that it lacks.
    rest = with_numbers({key: value for key, value in turn.items() if value is not None and key != "content"})
    if rest.get("weight", 1) not in (0, 1):
        raise LoraGAError(f"a turn's weight must be 0 or 1, not {rest['weight']!r:.40}.")
    content = turn.get("content")
    if isinstance(content, list):
        content = "".join(map(_text_part, content))
    elif content is None and rest.get("tool_calls"):
        content = ""
    # A template may have roles of its own, so this is no refusal.
    if (role := as_text(turn["role"], "role").lower()) not in _ROLES:
        warn(f"The role {role!r:.40} is not a usual one. Only the turns of 'assistant' are learned.")
    return rest | {"role": role, "content": as_text(content, "content")}


def _text_part(part: Any) -> str:
    if not isinstance(part, dict) or part.get("type", "text") != "text":
        kind = part.get("type") if isinstance(part, dict) else part
        raise LoraGAError(f"a turn has a part of type {kind!r:.40}, and the command line reads only text.")
    return as_text(part.get("text"), "text")
