"""Two ranks joined by NCCL. On a machine with one GPU they share it."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.nn.parallel import DistributedDataParallel

import loraga
from tests import oracle, tiny
from tests.distributed.checks import CASES, DATA, check_run, check_start, saved
from tests.distributed.engines import Engine, fresh, save, shard
from tests.distributed.test_engines import check_whitened, rate_and_rise
from tests.gpu.test_runs import on_gpu
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu
ENGINES = {
    "ddp": lambda: DistributedDataParallel(fresh().cuda()),
    "fsdp2": lambda: shard(fresh()),
    "fsdp2 on the host": lambda: shard(fresh(), offload_policy=CPUOffloadPolicy()),
}


def live(name, folder):
    build, data, reports = ENGINES[name], on_gpu(Engine(None).share_of(DATA)), []
    for number, options in enumerate(CASES):
        out, model = folder / str(number), loraga.init(build(), data, len(data), **options)
        reports.append(loraga.report(model))
        save(model, out / "start")
        save(tiny.train(model, data), out / "trained")
        save(tiny.train(loraga.resume(build(), out / "trained"), data), out / "continued")
    model = loraga.init(build(), data, len(data), recipe="whitened")
    save(model, folder / "whitened start")
    save(
        tiny.train_with(model, data, *loraga.create_optimizer(model, len(data), lr=5e-3)), folder / "whitened"
    )
    return reports, *rate_and_rise(loraga.resume(build(), folder / "whitened start"), data)


@pytest.mark.parametrize("name", ENGINES)
def test_init_train_save_and_resume(name, tmp_path):
    backend = "cpu:gloo,cuda:nccl" if "host" in name else "nccl"
    reports, rate, rise = run_ranks(2, live, name, tmp_path, backend=backend)[0]
    steps = Engine(None).steps_of(DATA)
    for number, (options, report) in enumerate(zip(CASES, reports, strict=True)):
        check_start(saved(tmp_path / str(number) / "start"), report, options["estimator"])
        check_run(tmp_path / str(number), steps)
    check_whitened(tmp_path, steps, rate, rise)


def one_rank_fails():
    model = fresh().cuda()
    with oracle.unchanged(model), pytest.raises(loraga.LoraGAError) as caught:
        loraga.init(model, DATA if dist.get_rank() else [torch.ones(2)], 4)
    return str(caught.value)


def test_a_failure_reaches_the_other_rank():
    failed, other = run_ranks(2, one_rank_fails, backend="nccl")
    assert "not a mapping" in failed and other.startswith("Rank 0 failed")
