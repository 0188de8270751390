"""Checking that a value is text."""

import re
from typing import Any

from loraga.data.textfiles import NOT_TEXT
from loraga.errors import LoraGAError

_HINTS: dict[type, str] = {
    list: " For chats, use data.messages.",
    dict: ' From pandas, save with orient="records".',
}


def is_missing(value: Any) -> bool:
    """pandas writes NaN for it."""
    return value is None or value != value


def as_text(value: Any, column: str) -> str:
    if not isinstance(value, str | int | float) or isinstance(value, bool) or is_missing(value):
        hint = _HINTS.get(type(value), "")
        raise LoraGAError(f"{column!r} must be text, not {value!r:.40}.{hint}")
    if re.search("[\udc80-\udcff]", text := str(value)):
        raise LoraGAError(NOT_TEXT)
    if re.search("[\ud800-\udfff]", text):
        raise LoraGAError(f"{column!r} holds half of a character: a lone surrogate escape.")
    return text
