"""A checkpoint's tensors, in torch.

`loraga.tensors` has what only a resumed run needs. Its name keeps it from loaders that read *.safetensors.
"""

import os
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from loraga.checkpoint.folder import Checkpoint
from loraga.checkpoint.record import EXTRAS_FILE
from loraga.errors import LoraGAError


def write_extras(folder: Path, tensors: dict[str, Tensor]) -> None:
    if not tensors:
        (folder / EXTRAS_FILE).unlink(missing_ok=True)  # an earlier save's
        return
    partial = folder / f".{EXTRAS_FILE}.{os.getpid()}"
    save_file(tensors, partial)
    partial.replace(folder / EXTRAS_FILE)


def read_extras(folder: Path) -> dict[str, Tensor]:
    path = folder / EXTRAS_FILE
    try:
        return load_file(path) if path.exists() else {}
    except (OSError, SafetensorError) as error:
        raise LoraGAError(f"{path} is truncated or damaged ({error}). Use another copy.") from error


def read_adapter(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Under PEFT's keys, whichever library wrote the file."""
    tensors = load_file(checkpoint.weights)
    return {key: tensors[entry.key] for key, entry in checkpoint.entries.items()}
