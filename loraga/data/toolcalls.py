"""Tools and their calls, in the forms that chat templates take."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any


def with_arguments_as_mappings(turn: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's are JSON in a string, which a template would encode a second time."""
    return _with(turn, "arguments", _as_mapping)


def with_arguments_as_text(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def as_json(arguments: Any) -> str:
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)

    return [_with(turn, "arguments", as_json) for turn in messages]


def renamed(turn: dict[str, Any], name: str) -> dict[str, Any]:
    return _with(turn, "name", lambda _: name)


def _with(turn: dict[str, Any], key: str, convert: Callable[[Any], Any]) -> dict[str, Any]:
    def converted(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": converted(call["function"])}
        return call | {key: convert(call[key])} if key in call else call

    calls = turn.get("tool_calls")
    return turn | {"tool_calls": list(map(converted, calls))} if isinstance(calls, list) else turn


def wrapped(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def as_tool(tool: Any) -> Any:
    """ShareGPT lists the functions bare."""
    is_bare = isinstance(tool, dict) and "name" in tool and not tool.keys() & {"type", "function"}
    return wrapped(tool) if is_bare else tool


def _as_mapping(arguments: Any) -> Any:
    with suppress(TypeError, ValueError, RecursionError):  # any other text stays as it is
        if isinstance(decoded := json.loads(arguments), dict):
            return decoded
    return arguments
