"""Rows of Parquet files and of data sets, as near as can be to how they were before Arrow held them."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from loraga.errors import warn

_NARROW_FLOATS = {"float": np.float32, "halffloat": np.float16}


def as_written(rows: Iterable[dict[str, Any]], schema: Any, *, decode: bool) -> Iterator[dict[str, Any]]:
    """`decode` is for values of Arrow's JSON type in a list or an object, which pyarrow gives as text."""
    columns = [(field.name, field.type) for field in schema if not _is_json(field.type)]
    for row in rows:
        yield row | {name: _restored(row[name], kind, decode) for name, kind in columns}


def _restored(value: Any, kind: Any, decode: bool) -> Any:
    if _is_json(kind):
        return _decoded(value) if decode else value
    if isinstance(value, float) and str(kind) in _NARROW_FLOATS:  # or 3.8 is learnt as 3.799999952316284
        return float(str(_NARROW_FLOATS[str(kind)](value)))
    if isinstance(value, list) and _holds_objects(kind):  # and not an embedding's many numbers
        return [_restored(each, kind.value_type, decode) for each in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return _own_fields(value, kind, decode)
    return value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_objects(kind: Any) -> bool:
    members = getattr(kind, "value_type", None)
    return _is_json(members) or hasattr(members, "fields")


def _decoded(value: Any) -> Any:
    """A number or a flag stays text."""
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(decoded := json.loads(value), dict | list | str):
            return decoded
    return value


def _own_fields(value: dict[str, Any], struct: Any, decode: bool) -> dict[str, Any]:
    """Arrow gives an object the keys of all the others in its column, with nulls."""
    found = {field.name: value.get(field.name) for field in struct}
    if isinstance(arguments := found.get("arguments"), dict) and None in arguments.values():
        warn(
            "Parquet gives all tool calls the same arguments, with one type for each. Those that are null "
            "are left out, and a whole number may read as 1.0. JSON Lines keeps them as they were."
        )
    return {f.name: _restored(found[f.name], f.type, decode) for f in struct if found[f.name] is not None}
