"""Opening text files as editors and spreadsheets save them."""

import codecs
import re
from pathlib import Path
from typing import TextIO

from loraga.errors import LoraGAError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


def _mark_undecodable(error: UnicodeError) -> tuple[str, int]:
    return "\udc80", getattr(error, "end", 0)


codecs.register_error("loraga.mark", _mark_undecodable)


def open_text(path: Path) -> TextIO:
    """Every line ending reads as "\\n". Bad bytes are left for `check_text`, which knows their line."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")
        return path.open(encoding=encoding, errors="loraga.mark")
    except OSError as error:
        raise LoraGAError(f"{path}: cannot be read: {error.strerror}.") from error


def check_text(text: str, path: Path, first_line: int) -> None:
    if bad := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, bad.start())
        raise LoraGAError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
