"""What a chat template has left out of a chat. Most drop whatever they do not know, without a word."""

import re
from collections.abc import Iterator
from typing import Any

from loraga.data.replies import Messages, thoughts_of

# Templates read these as switches, and do not write them as they came.
_SWITCHES = re.compile(r"<[^<>]*>|/\w+")


def omissions(text: str, messages: Messages, tools: list[Any] | None) -> list[str]:
    """The kinds of part that are missing from the rendered `text`."""
    missing = (kind for kind, part in _parts(messages, tools or []) if not _is_written(part, text))
    return list(dict.fromkeys(missing))


def _is_written(part: str, text: str) -> bool:
    """By its longest word, since a template may trim it, or escape it as JSON."""
    return max(re.findall(r"\w+", _SWITCHES.sub(" ", part)), key=len, default="") in text


def _parts(messages: Messages, tools: list[Any]) -> Iterator[tuple[str, str]]:
    """Not the reasoning of earlier replies, which templates drop on purpose."""
    for turn in messages:
        calls = turn.get("tool_calls")
        content = turn["content"].rpartition("</think>")[2]
        yield "the text beside a tool call" if calls else f"a turn of the role {turn['role']!r}", content
        for call in _functions(calls):
            yield from (("a tool call", part) for part in _texts([call.get("name"), call.get("arguments")]))
    if (last := messages[-1])["role"] == "assistant":
        yield "the last reply's reasoning", thoughts_of(last) or last["content"].rpartition("</think>")[0]
    for tool in _functions(tools):
        yield from (("the tools' descriptions", part) for part in _texts(tool.get("description")))


def _functions(entries: Any) -> list[dict[str, Any]]:
    entries = entries if isinstance(entries, list) else []
    inner = (entry.get("function", entry) for entry in entries if isinstance(entry, dict))
    return [function for function in inner if isinstance(function, dict)]


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return [text for member in members for text in _texts(member)]
    return [value] if isinstance(value, str) else []
