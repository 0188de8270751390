"""The processes that initialise one model together, and how they fail together."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loraga.compat.torch_private import timeout_of
from loraga.distributed.sharding import compute_device
from loraga.errors import LoraGAError

MESSAGE_BYTES = 1024
# How long a failing rank waits to be heard. The others may be stuck in one of the model's own
# collectives, and then only this process's exit frees them.
FAILURE_WAIT_SECONDS = 10

_side_groups: "WeakKeyDictionary[dist.ProcessGroup, Any]" = WeakKeyDictionary()


class _PeerFailed(LoraGAError):
    pass


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def processes() -> int:
    return dist.get_world_size() if has_process_group() else 1


class Team:
    """With no group it is a team of one, and every method is free."""

    def __init__(self, group: Any = None, model: Any = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.device = torch.device("cpu" if group is None else device_type(dist.get_backend_config(group)))
        # A script need not have made its own GPU the current one, and two ranks on one GPU would hang.
        devices = map(compute_device, model.parameters() if isinstance(model, nn.Module) else [])
        self.device = next((device for device in devices if device.type == self.device.type), self.device)

    @classmethod
    def join(cls, group: Any, model: Any) -> "Team":
        """The team of `group`, or of all processes. A collective."""
        if not has_process_group():
            return cls()
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise LoraGAError(f"group must be a ProcessGroup that this rank is in, not {group!r}.")
        if group.size() == 1:
            return cls()
        # A twin of the group, so that news of a failure is never mistaken for a model's collective.
        if group not in _side_groups:
            _side_groups[group] = dist.new_group(
                dist.get_process_group_ranks(group),
                timeout=timeout_of(group),
                backend=dist.get_backend_config(group),
                use_local_synchronization=group.size() < dist.get_world_size(),
            )
        return cls(_side_groups[group], model)

    @property
    def global_ranks(self) -> list[int]:
        return [] if self.group is None else dist.get_process_group_ranks(self.group)

    def share(self, value: Any = None) -> list[Any]:
        """Every rank's small JSON value. Raises if another rank has failed since the last call."""
        if self.group is None:
            return [value]
        work, buffers = self._post({"value": value})
        work.wait()
        messages = [json.loads(bytes(buffer.tolist())) for buffer in buffers]
        for rank, message in zip(self.global_ranks, messages, strict=True):
            if "error" in message:
                raise _PeerFailed(f"Rank {rank} failed, so every rank stops. {message['error']}")
        return [message["value"] for message in messages]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Pass an error in the block on to the other ranks' next `share`."""
        try:
            yield
            self.share()
        except BaseException as error:
            if self.group is not None and not isinstance(error, _PeerFailed):
                with suppress(RuntimeError):  # the group itself may be what broke
                    self._announce(error)
            raise

    def send(self, tensor: Tensor, to: int) -> None:
        dist.send(tensor.to(self.device).contiguous(), group=self.group, group_dst=to)

    def receive(self, like: Tensor, source: int) -> Tensor:
        tensor = torch.empty(like.shape, dtype=like.dtype, device=self.device)
        dist.recv(tensor, group=self.group, group_src=source)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """`source`'s tensor, on the host."""
        if self.group is not None:
            tensor = tensor.to(self.device).contiguous()
            dist.broadcast(tensor, group=self.group, group_src=source)
        return tensor.cpu()

    def _post(self, message: dict[str, Any]) -> tuple[Any, list[Tensor]]:
        encoded = json.dumps(message).encode().ljust(MESSAGE_BYTES)
        ours = torch.tensor(list(encoded), dtype=torch.uint8, device=self.device)
        buffers = [torch.empty_like(ours) for _ in range(self.size)]
        return dist.all_gather(buffers, ours, group=self.group, async_op=True), buffers

    def _announce(self, error: BaseException) -> None:
        text = f"{type(error).__name__}: {error}"[:MESSAGE_BYTES]
        while len(json.dumps({"error": text})) > MESSAGE_BYTES:
            text = text[:-16]
        work, _ = self._post({"error": text})
        deadline = time.monotonic() + FAILURE_WAIT_SECONDS
        while not work.is_completed() and time.monotonic() < deadline:
            time.sleep(0.01)


def device_type(backend_config: str) -> str:
    """Where tensors must be for a group such as "cpu:gloo,cuda:nccl". gloo sends only from the host."""
    pairs = (entry.split(":") for entry in backend_config.split(","))
    return next((device for device, backend in pairs if backend != "gloo"), "cpu")
