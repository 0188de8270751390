"""Tokenised rows, kept in a temporary file so that a large data set takes little memory."""

import tempfile
from array import array
from collections.abc import Iterable
from hashlib import sha256

import numpy as np

from loraga.data.encoding import Tokens


class TokenStore:
    """A data set for a loader. Its workers get it by forking."""

    def __init__(self, rows: Iterable[Tokens]) -> None:
        self._ends, self.longest, hasher = array("q", [0]), 0, sha256()
        with tempfile.TemporaryFile() as file:
            for row in rows:
                for part in (row["input_ids"], row["labels"]):
                    file.write(packed := np.array(part, np.int32).tobytes())
                    hasher.update(packed + b"\n")
                    self._ends.append(self._ends[-1] + len(part))
                    self.longest = max(self.longest, len(part))
            file.flush()
            self._tokens = np.memmap(file, np.int32, "r")
        self.digest = hasher.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) // 2

    def __getitem__(self, number: int) -> Tokens:
        start, middle, end = self._ends[2 * number : 2 * number + 3]
        return {"input_ids": self._tokens[start:middle].tolist(), "labels": self._tokens[middle:end].tolist()}
