"""Giving back the rows that the init has read from a stream that cannot start again."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch.utils.data import IterableDataset


@contextmanager
def replaying(dataset: Any, workers: int) -> Iterator[None]:
    """After the block, the data set's next pass starts with the rows that were read in it, and goes on
    where that read stopped. So one that can start again gives just what it would have.

    The loaders already hold this object, and `iter` looks at its class, so it gets a subclass for a while.
    """
    if not isinstance(dataset, IterableDataset) or workers:  # workers read copies
        yield
        return
    original: Any = type(dataset)
    rows: list[Any] = []
    streams: list[Iterator[Any]] = []

    def record(self: Any) -> Iterator[Any]:
        if streams:  # one that is opened twice can start again
            yield from original.__iter__(self)
            return
        streams.append(original.__iter__(self))
        for row in streams[0]:
            rows.append(row)
            yield copy.deepcopy(row)  # a collator may take it apart

    def replay(self: Any) -> Iterator[Any]:
        self.__class__ = original
        return chain(rows, *streams)

    dataset.__class__ = type(original.__name__, (original,), {"__iter__": record})
    try:
        yield
    finally:
        dataset.__class__ = (
            type(original.__name__, (original,), {"__iter__": replay}) if streams else original
        )
