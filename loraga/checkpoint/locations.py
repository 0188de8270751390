"""Where inputs come from, and how an output folder appears whole or not at all."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from loraga.errors import LoraGAError

_IGNORED = r"\.partial-[0-9a-f]{8}|lost\+found"
_OPENED_FIRST = ("config.json", "adapter_config.json", "model_index.json", "train.yaml")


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
    if out.exists() and (not out.is_dir() or _contents(out)):
        raise LoraGAError(f"{out} already holds something, and nothing is overwritten. Choose a new folder.")
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise LoraGAError(f"Cannot create {out}: {nearest} is not a writable folder.")


def _contents(folder: Path) -> list[Path]:
    """Without what a killed run has left, or what a freshly mounted volume comes with."""
    return [path for path in folder.iterdir() if not re.fullmatch(_IGNORED, path.name)]


@contextmanager
def writing(out: Path, outcome: str = "") -> Iterator[None]:
    """Turns a full disk, in whichever library's words, into a refusal."""
    try:
        yield
    except (OSError, SafetensorError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "enforce fail at inline_container|file write failed|failed writing", str(error)
        ):
            raise  # not from torch.save
        cause = "the disk is full, or a limit on it was reached" if isinstance(error, RuntimeError) else error
        raise LoraGAError(f"Could not write {out}: {cause}. {outcome}".strip(" .") + ".") from error


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A hidden folder to fill. Its files appear in `out` only once all of them are on the disk.

    An `out` that exists is kept: it may be a mount point, the working folder, or have its own permissions.
    """
    check_vacant(out)
    out = out.resolve()
    exists, tag = out.exists(), f"partial-{uuid.uuid4().hex[:8]}"
    partial = out / f".{tag}" if exists else out.with_name(f".{out.name}.{tag}")
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in filter(Path.is_file, partial.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if exists:
            check_vacant(out)
            move_up(partial)
        else:
            partial.replace(out)  # fails, rather than overwrites, if `out` has been filled meanwhile
    except (OSError, SafetensorError) as error:
        raise LoraGAError(f"Could not write {out}, and left nothing there: {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def move_up(partial: Path) -> None:
    """The file by which loaders recognise a folder goes last, so a kill leaves nothing that loads."""
    paths = sorted(partial.iterdir(), key=lambda path: path.name in _OPENED_FIRST)
    try:
        for path in paths:
            path.replace(partial.parent / path.name)
    except BaseException:
        for path in paths:
            if not path.exists():
                (partial.parent / path.name).replace(path)
        raise
