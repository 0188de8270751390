"""One tensor of a merged model: where it comes from, and its bytes, a few rows at a time."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from loraga.checkpoint.tensorfile import CHUNK_BYTES, Entry, encode, item_size
from loraga.errors import LoraGAError


@dataclass
class Update:
    """Adds `left · right` to each block of a stored tensor."""

    factors: Callable[[], tuple[np.ndarray, np.ndarray]]  # [block, rows, r] and [block, r, width]
    magnitude: Entry | None = None  # DoRA's norm for each output
    outputs_are_columns: bool = False


@dataclass
class NewRows:
    """Rows that take the place of a stored tensor's own."""

    positions: tuple[int, ...]
    rows: Entry

    def written_into(self, chunk: np.ndarray, first: int) -> np.ndarray:
        for number, position in enumerate(self.positions):
            if first <= position < first + len(chunk):
                chunk[position - first] = self.rows.read_flat(number * self.rows.width, self.rows.width)
        return chunk


@dataclass
class Output:
    key: str
    shard: str
    source: Entry
    like: Entry  # gives the dtype: the base's tensor, where `source` is the adapter's copy of it
    update: Update | None = None
    new_rows: NewRows | None = None
    new_width: int | None = None  # of a single row, which is cut or filled up with zeros

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, self.new_width) if self.new_width else self.source.shape

    @property
    def is_copy(self) -> bool:
        return not (self.update or self.new_rows or self.new_width) and self.source.dtype == self.like.dtype

    @property
    def size(self) -> int:
        return self.source.size if self.is_copy else math.prod(self.shape) * item_size(self.like)

    def chunks(self) -> Iterator[bytes]:
        if self.is_copy:
            yield from self.source.raw_chunks()
            return
        for rows in self._rescaled_rows():
            if not np.abs(rows).max(initial=0) <= (65504 if self.like.dtype == "F16" else 3e38):
                raise LoraGAError(
                    f"{self.key} would not be finite in {self.like.dtype}. Check the checkpoint."
                )
            yield encode(rows, self.like.dtype)

    def digest(self) -> bytes:
        hasher = hashlib.sha256()
        for chunk in self.chunks():
            hasher.update(chunk)
        return hasher.digest()

    def _rescaled_rows(self) -> Iterator[np.ndarray]:
        if self.update is None or self.update.magnitude is None:
            yield from self._summed_rows()
            return
        magnitude = self.update.magnitude.read().ravel()
        if self.update.outputs_are_columns:
            norms = np.sqrt(sum(np.square(rows).sum(0) for rows in self._summed_rows()))
            yield from (rows * (magnitude / norms) for rows in self._summed_rows())
            return
        done = 0
        for rows in self._summed_rows():
            yield rows * (magnitude[done : done + len(rows)] / np.linalg.norm(rows, axis=1))[:, None]
            done += len(rows)

    def _summed_rows(self) -> Iterator[np.ndarray]:
        if self.new_width:
            yield np.pad(self.source.read(), [(0, 0), (0, self.new_width)])[:, : self.new_width]
            return
        if self.update is None:
            height, width = self.source.shape[0] if self.source.shape else 1, self.source.width
            step = max(1, CHUNK_BYTES // (4 * max(1, width)))
            yield from (
                self._read(row * width, min(step, height - row), width) for row in range(0, height, step)
            )
            return
        done = 0
        for left, right in zip(*self.update.factors(), strict=True):
            step = max(1, CHUNK_BYTES // (4 * right.shape[1]))
            for first in range(0, len(left), step):
                product = left[first : first + step] @ right
                yield self._read(done, *product.shape) + product
                done += product.size

    def _read(self, first: int, height: int, width: int) -> np.ndarray:
        rows = self.source.read_flat(first, height * width).reshape(height, width)
        return self.new_rows.written_into(rows, first // width) if self.new_rows else rows
