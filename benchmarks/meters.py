"""Measuring time and peak memory, on the CPU (Linux) or on an accelerator."""

import gc
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

MIB = 2**20


def clock(device: str) -> float:
    """Once the device has done its work."""
    _wait_for(device)
    return time.perf_counter()


def seconds(work: Callable[[], Any], device: str = "cpu") -> float:
    started = clock(device)
    work()
    return clock(device) - started


def peak_above_now(work: Callable[[], Any], device: str = "cpu") -> float:
    """In MiB: resident memory on the CPU, allocated memory on an accelerator."""
    gc.collect()
    if device != "cpu":
        import torch

        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        work()
        return (torch.accelerator.max_memory_allocated(device) - before) / MIB
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    # glibc then hands each large tensor back as it is freed, so resident memory follows live memory
    # and not the heap's history. It is slower, so time is never measured this way.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", "65536")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _wait_for(device: str) -> None:
    if device != "cpu":
        import torch

        torch.accelerator.synchronize(device)
