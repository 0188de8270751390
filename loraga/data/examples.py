"""The examples of a data set: all of them, its first ones, or a seeded sample."""

import heapq
import random
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from tqdm import tqdm

from loraga.data.layouts import Example, layouts_for, read_example
from loraga.data.rows.row import Rows
from loraga.data.rows.sources import read_rows
from loraga.data.spec import Data
from loraga.errors import LoraGAError


def all_examples(data: Data) -> Iterator[Example]:
    return (read_example(data, row) for row in _rows(data))


def some_examples(data: Data, count: int, seed: int) -> list[Example]:
    """Only `count` rows are held at a time."""
    with closing(_rows(data)) as rows:
        draw = random.Random(seed).random
        chosen = heapq.nsmallest(count, rows, key=lambda _: draw()) if data.shuffle else islice(rows, count)
        return [read_example(data, row) for row in chosen]


def _rows(data: Data) -> Rows:
    with closing(read_rows(data, layouts_for(data))) as rows:
        if (first := next(rows, None)) is None:
            raise LoraGAError(f"{', '.join(data.path)}: there are no rows.")
        read_example(data, first)  # a wrong column is refused before a long read
        yield first
        yield from tqdm(rows, "Reading", unit=" rows", initial=1, delay=2, leave=False)
