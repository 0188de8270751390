"""Opening a text file."""

import gzip
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO
from zlib import error as ZlibError

from loraga.errors import LoraGAError

NOT_TEXT = "this is not UTF-8 text. Save the file as UTF-8."


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bad bytes come through as lone surrogates, so that only those in a value that is used matter."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
    except (OSError, EOFError, UnicodeError, ZlibError) as error:
        raise LoraGAError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}.") from error
