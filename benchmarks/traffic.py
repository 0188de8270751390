"""Counting what this process hands to collectives, at the dispatcher, which every one of them passes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Sent(TorchDispatchMode):
    """An upper bound: a collective's output buffers count too, on every rank. Only receives do not."""

    total = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operation.namespace and "recv" not in str(operation):
            self.total += sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
        return operation(*args, **kwargs or {})


@contextmanager
def counting_bytes() -> Iterator[Sent]:
    with Sent() as sent:
        yield sent
