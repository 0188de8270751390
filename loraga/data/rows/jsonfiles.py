"""JSON Lines, a JSON array, or an array under the key "data".

The standard decoder does the parsing, a row at a time. ijson streams too, but rejects the NaN that Python
writes; pyarrow and `datasets` give each column one type, and so change values.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from loraga.data.rows.row import MOST_ROW_CHARACTERS, TWO_VALUES, Row, Rows, by_name, folded, too_long
from loraga.data.textfiles import NOT_TEXT, open_text
from loraga.errors import LoraGAError

_SPACE = re.compile(r"[\s\ufeff]*")
_KEY = re.compile(r'[{,]\s*"((?:[^"\\]|\\.)*)"\s*:\s*')
_ROWS = re.compile(r"\[\s*\{")


class Number(str):
    """A number as it was written. As text it stays so, as it does in a CSV file."""


def with_numbers(value: Any) -> Any:
    """As `json.loads` would have given it."""
    if value is TWO_VALUES:
        raise LoraGAError("a key has two values.")
    if isinstance(value, dict):
        return {key: with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    return json.loads(value) if isinstance(value, Number) else value


def json_rows(path: Path, layouts: list[list[str]], *, may_be_wrapped: bool) -> Rows:
    with open_text(path) as file:
        text = _Text(file, path)
        wrapped = may_be_wrapped and "data" not in map(folded, chain(*layouts))
        while text.peek():  # files may have been joined
            wrapped = wrapped and text.take_entries(before="data", layouts=layouts)  # all are, or none is
            if not text.take("["):
                yield text.row()
                continue
            while not text.take("]"):
                yield text.row()
                if not text.take(",") and text.peek() != "]":
                    raise LoraGAError(f"{text.where()}: not valid JSON: expected ',' or ']'.")
            if wrapped and not text.take_entries():
                return  # what is left belongs to the wrapper's other keys


class _Text:
    """A window that moves through the file."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._text, self._at, self._line = file, path, "", 0, 1
        self._decoder = json.JSONDecoder(parse_float=Number, parse_int=Number, object_pairs_hook=by_name)

    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while self.take(_SPACE) and self._at == len(self._text):
            if not self._read_more():
                return ""
        return self._text[self._at]

    def take(self, what: str | re.Pattern[str]) -> bool:
        if isinstance(what, str):
            return self.peek() == what and self._move_to(self._at + 1)
        return bool(match := what.match(self._text, self._at)) and self._move_to(match.end())  # type: ignore[union-attr]

    def take_entries(self, before: str | None = None, layouts: Iterable[list[str]] = ()) -> bool:
        """An object's, up to the rows under the key `before`, or else to its end. Only within the window,
        and not if they are those of a layout, which makes the object a row."""
        self.peek()
        at, keys = self._at, set()
        with suppress(ValueError, RecursionError):
            while key := _KEY.match(self._text, at):
                if key[1] == before and _ROWS.match(self._text, key.end()):
                    return self._move_to(key.end())
                keys.add(folded(key[1]))
                if any(keys.issuperset(map(folded, columns)) for columns in layouts):
                    return False
                end = self._decoder.raw_decode(self._text, key.end())[1]
                at = _SPACE.match(self._text, end).end()  # type: ignore[union-attr]
        return before is None and self._text.startswith("}", at) and self._move_to(at + 1)

    def row(self) -> Row:
        self.peek()
        where = self.where()
        while True:
            try:
                cells, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # Either the row goes on beyond what has been read, or it is broken.
                may_go_on = "\n" not in self._text[error.pos :]
                if may_go_on and len(self._text) - self._at > MOST_ROW_CHARACTERS:
                    raise too_long(where) from error
                if not (may_go_on and self._read_more()):
                    self._move_to(error.pos)
                    bad_byte = re.match("[\0\udc80-\udcff]", self._text[error.pos :])
                    problem = NOT_TEXT if bad_byte else f"not valid JSON: {error.msg.removesuffix(' at')}."
                    raise LoraGAError(f"{self.where()}: {problem}") from error
            except RecursionError as error:
                raise LoraGAError(f"{where}: {error}.") from error
        if end - self._at > MOST_ROW_CHARACTERS:
            raise too_long(where)
        if not isinstance(cells, dict):
            raise LoraGAError(f"{where}: a row must be a JSON object, not {cells!r:.40}.")
        self._move_to(end)
        return Row(where, cells)

    def _move_to(self, position: int) -> bool:
        self._line += self._text.count("\n", self._at, position)
        self._at = position
        return True

    def _read_more(self) -> bool:
        if more := self._file.read(65_536):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
