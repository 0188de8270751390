"""The one error type, the one warning type, and wording that their messages share."""

import difflib
import sys
import traceback
import warnings
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType


class LoraGAError(Exception):
    """A refusal. The message names the cause and the way out; nothing has been changed."""


class LoraGAWarning(UserWarning):
    """The call went ahead, but not quite as asked."""


def warn(message: str) -> None:
    # Point at the user's line, however deep in the package the warning starts.
    package = str(Path(__file__).parent)
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    depth = next((i for i, filename in enumerate(frames) if not filename.startswith(package)), 0)
    warnings.warn(message, LoraGAWarning, stacklevel=depth + 1)


def listed(names: Iterable[str], most: int = 6) -> str:
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def suggest(wrong: object, valid: Iterable[str]) -> str:
    """The end of a message about a misspelt name: the nearest valid one, then all of them."""
    valid = list(valid)
    by_lower_case = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(str(wrong).lower(), by_lower_case, n=1)
    hint = f"did you mean {by_lower_case[nearest[0]]!r}? " if nearest else ""
    return f"{hint}Valid: {', '.join(valid)}."


def readable_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if abs(size) < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise LoraGAError(
            f"This needs {package}, from loraga's optional '{extra}' extra: pip install {package}"
        ) from error
