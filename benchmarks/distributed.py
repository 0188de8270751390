"""Two single-threaded processes against one, on the same batches in total; and the bytes that they send."""

import argparse
import os
import tempfile
from statistics import median

import torch
import torch.distributed as dist
import torch.multiprocessing

from benchmarks.contenders import loraga_init
from benchmarks.meters import MIB, seconds
from benchmarks.traffic import counting_bytes
from benchmarks.workloads import PROJECTIONS, Workload


def time_ranks(workload: Workload, rounds: int) -> None:
    rank, batches, ratios = dist.get_rank(), workload.batches(), []
    alone, _ = dist.new_subgroups(1)
    loraga_init(workload.load(), batches[:1], workload)()  # warm-up
    for _ in range(rounds):
        work = loraga_init(workload.load(), batches[rank::2], workload)
        dist.barrier()
        two = seconds(work, workload.device)
        if rank == 0:
            one = seconds(loraga_init(workload.load(), batches, workload, group=alone), workload.device)
            ratios.append(two / one)
            print(f"one process {one:.1f} s, two {two:.1f} s", flush=True)
        dist.barrier()
    if rank == 0:
        print(f"Two take {median(ratios):.3f}x the time of one")


def count_traffic(workload: Workload) -> None:
    model = workload.load()
    gradient = sum(
        4 * p.numel() for name, p in model.named_parameters() if name.split(".")[-2] in PROJECTIONS
    )
    with counting_bytes() as sent:
        loraga_init(model, workload.batches()[dist.get_rank() :: 2], workload)()
    # In an all-reduce between two ranks, each sends the gradient's size.
    share = sent.total / gradient
    print(f"rank {dist.get_rank()} sends {sent.total / MIB:.1f} MiB, {share:.2%} of an all-reduce")


def run_rank(rank: int, store: str, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    if arguments.device != "cpu":
        torch.accelerator.set_device_index(rank)
    backend = dist.get_default_backend_for_device(arguments.device)
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=2)
    if arguments.traffic:
        count_traffic(Workload.of(arguments))
    else:
        time_ranks(Workload.of(arguments), arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = Workload.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--traffic", action="store_true", help="count bytes instead of time")
    arguments = parser.parse_args()
    print(Workload.of(arguments), flush=True)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (f"{folder}/store", arguments), nprocs=2)
