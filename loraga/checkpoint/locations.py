"""Where inputs come from, and how an output folder appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loraga.errors import LoraGAError


def local_folder(source: str | Path, patterns: list[str], ignored: list[str]) -> Path:
    """A folder as it is, or the matching files of a Hub repository."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise LoraGAError(f"{source} is a file. Pass the folder that holds it.")
    from huggingface_hub import snapshot_download  # slow to import

    try:
        return Path(snapshot_download(str(source), allow_patterns=patterns, ignore_patterns=ignored))
    except Exception as error:  # the Hub client has a different error for each way of failing
        cause = str(error).partition("\n")[0]
        raise LoraGAError(
            f"{source} is neither a folder nor a Hub repository within reach: {cause}"
        ) from error


def check_vacant(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise LoraGAError(f"{out} already holds something, and nothing is overwritten. Choose a new folder.")
    nearest = next(parent for parent in out.absolute().parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise LoraGAError(f"Cannot create {out}: {nearest} is not a writable folder.")


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A hidden folder to fill. It takes the name `out` only once everything in it is on the disk."""
    check_vacant(out)
    out = out.resolve()
    partial = out.with_name(f".{out.name}.partial-{uuid.uuid4().hex[:8]}")
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in filter(Path.is_file, partial.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(out)  # fails, rather than overwrites, if `out` has been filled meanwhile
    except OSError as error:
        raise LoraGAError(f"Could not write {out}, and left nothing there: {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
