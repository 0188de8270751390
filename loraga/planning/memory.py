"""How much memory there is, how much the exact estimator needs, and how much was used."""

import math
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from loraga.compat.torch_versions import memory_counters
from loraga.distributed.sharding import compute_device
from loraga.errors import LoraGAError, readable_size
from loraga.model.targets import Target
from loraga.reporting import MemoryReport
from loraga.settings import Settings
from loraga.statistics.sums import sketch_kinds

HOST = torch.device("cpu")
# An SVD's copy of the matrix, its factors and its workspace, in units of the matrix.
SVD_WORKSPACE = 6
# For cgroup v2 and v1: the mount, and the names of the limit, the usage, and the reclaimable cache.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


class OutOfMemory(LoraGAError, torch.OutOfMemoryError):
    """Both, so that code which retries with a smaller batch still recognises it."""


def free_bytes(device: torch.device) -> float:
    if device.type == "cpu":
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return min(psutil.virtual_memory().available, cgroup_headroom()) / ranks_here
    if (counters := memory_counters(device)) is None:
        return math.inf
    return (
        counters.mem_get_info(device)[0]
        + counters.memory_reserved(device)
        - counters.memory_allocated(device)
    )


def cgroup_headroom(root: Path = Path("/")) -> float:
    """Bytes left under the tightest limit on this process's cgroup and its parents."""
    listing = root / "proc/self/cgroup"
    headroom = math.inf
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        mount, limit, usage, cache = _CGROUPS[controllers]
        own = Path(path.lstrip("/"))
        for folder in (root / mount / part for part in (own, *own.parents)):
            try:
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(stat.get(cache, 0))
                headroom = min(headroom, int((folder / limit).read_text()) - used)
            except (OSError, ValueError):  # not mounted here, or the limit is "max"
                continue
    return headroom


def check_exact_fits(shapes: dict[Target, tuple[int, int]], settings: Settings) -> None:
    """`shapes` has the part of each estimated matrix that this rank will hold."""
    if settings.estimator != "exact":
        return

    def shortfall(offload: bool) -> str | None:
        for device, needed in _needs(shapes, replace(settings, offload=offload)).items():
            if needed > (free := free_bytes(device)):
                place = "the host" if device == HOST else device
                return f"{readable_size(needed)} on {place}, where {readable_size(free)} is free"
        return None

    if problem := shortfall(settings.offload):
        streaming = sum(_needs(shapes, replace(settings, estimator="streaming", offload=False)).values())
        options = [f'estimator="streaming" ({readable_size(streaming)})', "fewer target_modules"]
        if not shortfall(not settings.offload):
            options.insert(0, f"offload={not settings.offload}")
        raise LoraGAError(f'estimator="exact" needs {problem}. These would fit: {", ".join(options)}.')


def _needs(shapes: dict[Target, tuple[int, int]], settings: Settings) -> Counter[torch.device]:
    state: Counter[torch.device] = Counter()
    workspace: Counter[torch.device] = Counter()
    for target, shape in shapes.items():
        device, kinds = target.device, sketch_kinds(target, settings).values()
        size = 4 * sum(math.prod(part) for kind in kinds for part in kind.state_shapes(*shape, target.rank))
        state[HOST if settings.offload else device] += size * target.layout.blocks
        workspace[device] = max(workspace[device], SVD_WORKSPACE * size)
    return state + workspace


@contextmanager
def explaining_out_of_memory(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error)
        if not exhausted:
            raise
        advice = ["smaller or shorter batches (raise iters to match)", "gradient checkpointing"]
        advice += ['estimator="streaming"'] * (settings.estimator == "exact")
        advice += ["offload=True"] * (not settings.offload)
        raise OutOfMemory(
            f"Out of memory during the LoRA-GA init; the model is as it was. Try {', '.join(advice)}. {error}"
        ) from error


class PeakMeter:
    """Peak memory over a `with` block. It resets torch's peak counters on the model's devices."""

    def __init__(self, model: nn.Module) -> None:
        self._weights: Counter[torch.device] = Counter({HOST: 0})
        for tensor in chain(model.parameters(), model.buffers()):
            self._weights[tensor.device] += _stored_bytes(tensor)
        used = {*self._weights, *map(compute_device, model.parameters())}
        self._devices = [d for d in used if d.type not in ("cpu", "meta") and memory_counters(d)]
        self._process = psutil.Process()
        self._host_peak = 0
        self._done = threading.Event()
        # The kernel's own high-water mark covers the whole life of the process, so sample instead.
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> "PeakMeter":
        for device in self._devices:
            memory_counters(device).reset_peak_memory_stats(device)
        self._sampler.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._done.set()
        self._sampler.join()

    def _sample(self) -> None:
        finished = False
        while True:
            self._host_peak = max(self._host_peak, self._process.memory_info().rss)
            if finished:
                return
            finished = self._done.wait(0.05)

    def report(self, estimator: Counter[torch.device]) -> dict[str, MemoryReport]:
        peaks = {device: memory_counters(device).max_memory_allocated(device) for device in self._devices}
        reports = {}
        for device, peak in {**peaks, HOST: self._host_peak}.items():
            weights, state = self._weights[device], estimator[device]
            usage = MemoryReport(peak, weights, state, max(0, peak - weights - state))
            reports["host" if device == HOST else str(device)] = usage
        return reports


def _stored_bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # a DTensor or a quantised subclass
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return sum(_stored_bytes(part) for part in parts if isinstance(part, torch.Tensor))
    return getattr(tensor, "ds_tensor", tensor).nbytes
