"""Ranks that differ, ranks that fail, layouts that are refused, and what travels."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import loraga
from benchmarks.traffic import counting_bytes
from loraga.distributed.team import Team, device_type
from tests import oracle, tiny
from tests.distributed.checks import DATA, check_start
from tests.distributed.engines import ENGINES, fresh, inner, shard
from tests.ranks import run_ranks


def uneven(name, cuts):
    rank = dist.get_rank()
    model = loraga.init(ENGINES[name].build(None), DATA[cuts[rank] : cuts[rank + 1]], 8, estimator="exact")
    return oracle.saved_tensors(inner(model)), loraga.report(model)


@pytest.mark.parametrize(("name", "cuts"), [("ddp", [0, 5, 5, 8]), ("fsdp2", [0, 1, 6, 8])])
def test_three_ranks_with_different_numbers_of_batches(name, cuts):
    for tensors, report in run_ranks(3, uneven, name, cuts):
        check_start(tensors, report, "exact")


class Branches(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.ways = nn.ModuleList(nn.Linear(20, 20) for _ in range(2))

    def forward(self, way):
        x = torch.randn(30, 20, generator=torch.Generator().manual_seed(way))
        return self.ways[way](x).sin().sum()


def call(model, way):
    return model(way)


def one_branch_each():
    config = tiny.lora(target_modules=r"ways\.\d")
    return oracle.saved_tensors(
        tiny.initialised(tiny.built(Branches, None), [dist.get_rank()], config, loss_fn=call)
    )


def test_a_layer_that_gets_a_gradient_on_one_rank_only():
    for tensors in run_ranks(2, one_branch_each):
        assert oracle.worst_capture(tensors, tiny.built(Branches, None), [0, 1], call) > 0.9999


def one_fails(name, where):
    failing, data = dist.get_rank() == 1, ENGINES[name].share_of(DATA)

    def loader():
        for number, batch in enumerate(data):
            if failing and where == "loader" and number == 2:
                raise OSError("the disk has gone")
            yield batch

    model, options = ENGINES[name].build(None), {"gamma": -1} if failing and where == "options" else {}
    if failing and where == "forward":
        inner(model).get_base_model().model.layers[0].mlp.register_forward_hook(lambda *_: 1 / 0)
    loraga.init(model, loader(), 4, **options)


@pytest.mark.parametrize(
    ("name", "where", "message"),
    [
        ("ddp", "options", "gamma must be"),
        ("ddp", "loader", "the disk has gone"),
        ("ddp", "forward", "ZeroDivisionError"),
        ("fsdp2", "loader", "the disk has gone"),
        ("fsdp2", "forward", "ZeroDivisionError"),
    ],
)
def test_one_rank_fails_and_every_rank_ends_with_an_error(name, where, message):
    endings = [
        text.splitlines()[-1] for text in run_ranks(2, one_fails, name, where, may_fail=True, timeout=120)
    ]
    assert message in endings[1]
    if (name, where) == ("fsdp2", "forward"):  # rank 0 is inside FSDP's own collective, which breaks
        assert endings[0].startswith("RuntimeError") and "gloo" in endings[0]
    else:
        assert "Rank 1 failed, so every rank stops" in endings[0] and message in endings[0]


def sharded_first(axis):
    """PEFT makes adapters of the shard's size if the mesh axis is called "tp", else of the full size."""
    model, mesh = tiny.llama(), init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    for block in model.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(block.mlp, mesh, plan)
    return model


def refusals():
    rank, messages = dist.get_rank(), {}
    stage = get_peft_model(tiny.llama(), tiny.lora(target_modules=["q_proj"], layers_to_transform=[rank]))
    cases = {
        "Pipeline parallelism": (stage, {}),
        "different base weights": (tiny.llama(seed=rank), {}),
        "different options": (fresh(), {"gamma": 1 + rank}),
        "before the adapter was added": (sharded_first("tp"), {}),
        "add the adapter first": (sharded_first("other"), {"dataloader": DATA}),
        "given different batches": (ENGINES["parallelize_module"].build(None), {}),
        "already distributed": (nn.parallel.DistributedDataParallel(tiny.llama()), {}),
        "group must hold them all": (shard(fresh()), {"group": dist.new_subgroups(1)[0]}),
    }
    for expected, (model, options) in cases.items():
        modules = [(type(module), sorted(vars(module))) for module in model.modules()]
        with pytest.raises(loraga.LoraGAError) as caught:
            loraga.init(model, **{"dataloader": DATA[rank::2], "iters": 4} | options)
        assert [(type(module), sorted(vars(module))) for module in model.modules()] == modules
        messages[expected] = str(caught.value)
    return messages, oracle.saved_tensors(loraga.init(fresh(), DATA[rank::2], 4))


def test_layouts_that_are_refused_on_every_rank_and_a_retry_that_works():
    for messages, tensors in run_ranks(2, refusals):
        assert [message for expected, message in messages.items() if expected not in message] == []
        assert oracle.worst_capture(tensors, tiny.llama(), DATA) >= 0.99


def pipeline_stage():
    from torch.distributed.pipelining import PipelineStage

    loraga.init(PipelineStage(fresh(), dist.get_rank(), 2, torch.device("cpu")), DATA, 4)


def test_a_pipeline_stage_is_refused_by_name():
    assert all("pipeline parallelism is not" in text for text in run_ranks(2, pipeline_stage, may_fail=True))


def in_pairs():
    group, _ = dist.new_subgroups(2)
    return oracle.saved_tensors(loraga.init(fresh(), DATA[dist.get_rank() :: 4], 2, group=group))


def test_an_explicit_group_averages_over_its_own_ranks():
    ranks = run_ranks(4, in_pairs)
    for first in (0, 2):
        oracle.assert_same_tensors(ranks[first], ranks[first + 1])
        assert oracle.worst_capture(ranks[first], tiny.llama(), DATA[first::4] + DATA[first + 1 :: 4]) >= 0.99


def bytes_sent(iters):
    model = get_peft_model(
        nn.Sequential(tiny.built(lambda _: nn.Linear(4096, 4096), None)), tiny.lora(r=8, target_modules=["0"])
    )
    with counting_bytes() as sent:
        loraga.init(model, list(torch.randn(iters, 32, 4096)), iters, loss_fn=lambda m, x: m(x).sin().sum())
    return sent.total


def test_only_thin_factors_travel_and_only_once():
    few, many = (sum(run_ranks(2, bytes_sent, iters)) for iters in (1, 6))
    all_reduce = 2 * 4096 * 4096 * 4
    assert 4 * 2 * 4096 * 40 <= few < 0.05 * all_reduce
    assert many == pytest.approx(few, rel=0.02)


@pytest.mark.parametrize(
    ("backends", "device"),
    [
        ("cpu:gloo,cuda:gloo", "cpu"),
        ("cuda:nccl", "cuda"),
        ("cpu:gloo,cuda:nccl", "cuda"),
        ("xpu:xccl", "xpu"),
    ],
)
def test_collectives_use_the_backend_s_device(backends, device):
    assert device_type(backends) == device


def unequal_batches():
    rows = [tiny.batches(1, seed, rows=1, length=length)[0] for seed, length in enumerate([40, 5, 3, 30])]
    data = rows[2 * dist.get_rank() :][:2] if dist.is_initialized() else rows
    return oracle.saved_tensors(tiny.initialised(data=data, estimator="exact"))


def test_tokens_count_alike_across_ranks():
    first, _ = run_ranks(2, unequal_batches)
    oracle.assert_same_subspaces(first, unequal_batches(), 0.9999)


def our_timeout():
    group = dist.new_group(timeout=timedelta(seconds=77))
    return Team.join(group, None).group._get_backend(torch.device("cpu")).options._timeout


def test_our_own_group_keeps_the_user_s_timeout():
    assert run_ranks(2, our_timeout) == [timedelta(seconds=77)] * 2
