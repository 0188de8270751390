"""Running a function in real processes, joined on loopback."""

import faulthandler
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks are forked from a server that has done the slow imports once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def run_ranks(size, function, *args, may_fail=False, timeout=180, fresh=False, backend="gloo"):
    """Each rank's result. With `may_fail`, a rank that raised gives its traceback instead.

    With `fresh` the ranks are new interpreters, in which autograd has not run yet.
    """
    # CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn") if fresh or torch.cuda.is_available() else _CONTEXT
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name) / str(rank) for rank in range(size)]
        processes = [
            context.Process(target=_rank, args=(rank, size, port, file, function, args, timeout, backend))
            for rank, file in enumerate(files)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in processes if process.is_alive()]
        for process in hung:
            process.kill()
        outcomes = [torch.load(f, weights_only=False) if f.exists() else (False, "no result") for f in files]
    failures = "\n".join(f"rank {rank}: {result}" for rank, (ok, result) in enumerate(outcomes) if not ok)
    assert not hung, f"{len(hung)} ranks hung.\n{failures}"
    assert may_fail or not failures, failures
    return [result for _, result in outcomes]


def _rank(rank, size, port, file, function, args, timeout, backend):
    faulthandler.dump_traceback_later(0.8 * timeout)  # shows where a rank hangs
    torch.set_num_threads(1)
    torch.manual_seed(1000 + rank)
    try:
        if size > 1:
            places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            os.environ.update(
                {key: str(value) for key, value in (places | loopback).items()}, OMP_NUM_THREADS="1"
            )
            if "nccl" in backend:
                _take_a_gpu(rank)
            dist.init_process_group(backend, f"file://{file.parent}/store", rank=rank, world_size=size)
        torch.save((True, function(*args)), file)
        if size > 1:
            dist.barrier()
    except BaseException:
        if not file.exists():
            torch.save((False, traceback.format_exc()), file)


def _take_a_gpu(rank):
    """NCCL lets two ranks share a GPU only if they seem to be on two hosts."""
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    os.environ["LOCAL_RANK"] = str(rank % torch.cuda.device_count())
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
