"""Reading and writing safetensors files a few rows at a time, in NumPy.

The safetensors library checks the files. It cannot stream: it writes from a dict of whole tensors, and
reads through a memory map, which stays resident.
"""

import json
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from loraga.errors import LoraGAError

CHUNK_BYTES = 2**22
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Entry:
    """Where one tensor lies in a file."""

    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def read(self) -> np.ndarray:
        return self.read_flat(0, math.prod(self.shape)).reshape(self.shape)

    def read_flat(self, first: int, count: int) -> np.ndarray:
        """`count` entries from the flattened tensor, in fp32 or better."""
        stored = np.dtype(_stored_type(self))
        values = np.fromfile(self.file, stored, count, offset=self.start + first * stored.itemsize)
        if self.dtype == "BF16":  # NumPy has no bf16; it is the upper half of an fp32
            return (values.astype("<u4") << 16).view("<f4")
        return values.astype(np.promote_types(stored, np.float32), copy=False)

    def raw_chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, CHUNK_BYTES):
                yield file.read(min(CHUNK_BYTES, self.size - done))


def _stored_type(entry: Entry) -> str:
    if entry.dtype not in _FLOATS:
        raise LoraGAError(f"{entry.key} in {entry.file} is {entry.dtype}. Use a full-precision model.")
    return _FLOATS[entry.dtype]


def item_size(entry: Entry) -> int:
    return np.dtype(_stored_type(entry)).itemsize


def encode(values: np.ndarray, dtype: str) -> bytes:
    if dtype != "BF16":
        return values.astype(_FLOATS[dtype], copy=False).tobytes()
    bits = np.ascontiguousarray(values, "<f4").view("<u4")
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2").tobytes()  # to nearest, ties to even


def read_entries(path: Path) -> dict[str, Entry]:
    """In the order of their bytes."""
    try:
        with safe_open(path, "np"), path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise LoraGAError(f"{path} is missing, truncated or damaged ({error}). Use another copy.") from error
    header.pop("__metadata__", None)
    entries = []
    for key, info in header.items():
        begin, end = info["data_offsets"]
        entries.append(Entry(path, key, info["dtype"], tuple(info["shape"]), 8 + length + begin, end - begin))
    return {entry.key: entry for entry in sorted(entries, key=lambda entry: entry.start)}


def write_header(file: BinaryIO, tensors: Iterable[tuple[str, str, tuple[int, ...], int]]) -> None:
    """From each tensor's key, dtype, shape and size in bytes. Their bytes must follow in that order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for key, dtype, shape, size in tensors:
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [position, position + size]}
        position += size
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(struct.pack("<Q", len(encoded)) + encoded)
