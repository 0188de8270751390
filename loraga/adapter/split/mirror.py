"""A joined factor is computed from its halves, so a write to it would be lost. A `Mirror` passes it on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from loraga.compat.torch_private import as_plain_tensors, writes_so_far


@dataclass
class _Link:
    joined: Tensor
    write_back: Callable[[Tensor], None]
    before_use: Callable[[Tensor], None] | None


class Mirror(Tensor):
    """Views of it are mirrors too. Every other result, copy or pickle of it is a plain tensor."""

    _link: _Link

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with as_plain_tensors():
            if func.__name__ == "__get__" and not isinstance(attribute := func(*args), Tensor):
                return attribute
            mirrors = [each for each in _flat((*args, *kwargs.values())) if isinstance(each, Mirror)]
            for link in (each._link for each in mirrors):
                if link.before_use is not None:
                    link.before_use(link.joined)
            if func == Tensor.data.__set__ and isinstance(args[0], Mirror):  # type: ignore[attr-defined]
                args[0]._link.write_back(args[1])
            before = list(map(writes_so_far, mirrors))
            result = func(*args, **kwargs)
            for each, writes in zip(mirrors, before, strict=True):
                if writes_so_far(each) != writes:
                    each._link.write_back(each._link.joined.detach())
                if type(result) is Tensor and result.untyped_storage() is each.untyped_storage():
                    result = _linked(result, each._link)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def mirror(
    joined: Tensor, write_back: Callable[[Tensor], None], before_use: Callable[[Tensor], None] | None = None
) -> Tensor:
    if type(joined) is not Tensor:  # a DTensor, which has no storage to watch
        return joined
    return _linked(joined, _Link(joined, write_back, before_use))


def _linked(tensor: Tensor, link: _Link) -> Mirror:
    linked: Any = tensor.as_subclass(Mirror)
    linked._link = link
    return linked


def _flat(arguments: tuple[Any, ...]) -> list[Any]:
    return [each for value in arguments for each in (value if isinstance(value, list | tuple) else [value])]
