"""JSON Lines and JSON arrays. `json.load` would read the whole file, and a line may be all of it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from loraga.data.rows.columns import MOST_ROW_CHARACTERS, Rows, picked, too_long
from loraga.data.textfiles import check_text, open_text
from loraga.errors import LoraGAError

_BETWEEN_JSON_ROWS = re.compile(r"[\s\ufeff]*")


def json_rows(path: Path, columns: list[str]) -> Rows:
    with open_text(path) as file:
        for line, row in _JsonValues(file, path):
            where = f"{path}, line {line}"
            if not isinstance(row, dict):
                raise LoraGAError(f"{where}: a row must be a JSON object, not {row!r:.40}.")
            yield where, picked(row, columns, where)


class _JsonValues:
    """The items of one JSON array, or JSON values one after another, each with its line."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._line = "", 1
        # Numbers stay as they were written, as they do in a CSV file.
        self._decoder = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=_without_repeats)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise LoraGAError(
                        f"{self._path}, line {self._line}: not valid JSON: expected ',' or ']'."
                    )

    def _value(self) -> tuple[int, Any]:
        self._peek()
        line, where = self._line, f"{self._path}, line {self._line}"
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text)
                break
            except json.JSONDecodeError as error:
                # Either the row goes on beyond what has been read, or it is broken.
                may_go_on = "\n" not in self._text[error.pos :]
                if may_go_on and len(self._text) > MOST_ROW_CHARACTERS:
                    raise too_long(where) from error
                if not (may_go_on and self._read_more()):
                    check_text(self._text[: error.pos + 1], self._path, line)
                    where = f"{self._path}, line {line + error.lineno - 1}"
                    raise LoraGAError(f"{where}: not valid JSON: {error.msg.removesuffix(' at')}.") from error
            except (ValueError, RecursionError) as error:
                raise LoraGAError(f"{where}: {error}.") from error
        if end > MOST_ROW_CHARACTERS:
            raise too_long(where)
        check_text(self._text[:end], self._path, line)
        self._advance(end)
        return line, value

    def _peek(self) -> str:
        while True:
            self._advance(len(_BETWEEN_JSON_ROWS.findall(self._text[:256])[0]))
            if self._text and not _BETWEEN_JSON_ROWS.fullmatch(self._text[0]):
                return self._text[0]
            if not self._text and not self._read_more():
                return ""

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._advance(found)
        return found

    def _advance(self, count: int) -> None:
        self._line += self._text.count("\n", 0, count)
        self._text = self._text[count:]

    def _read_more(self) -> bool:
        more = self._file.read(65_536)
        self._text += more
        return bool(more)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r} has two values")
    return found
