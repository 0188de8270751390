"""A new head's statistics and its whitened step, over several ranks."""

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import loraga
from tests import oracle, tiny
from tests.distributed.engines import Engine, save
from tests.optim.test_head import classifier, config, head_of, labelled, peaks, terrain_in
from tests.ranks import run_ranks
from tests.recipes.test_whitened import WHITENED, saved_whitener

DATA = labelled(8)
DEFAULT_DTYPES = torch.float32, torch.bfloat16, torch.float64


def trained(wrap, folder):
    data = Engine(None).share_of(DATA)
    model = loraga.init(wrap(get_peft_model(classifier(), config())), data, len(data), **WHITENED)
    save(model, folder / "start")
    optimizer, schedule = loraga.create_optimizer(model, len(data))
    save(tiny.train_with(model, data, optimizer, schedule), folder / "trained")
    return peaks(optimizer)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
def test_two_ranks_do_what_one_does_with_all_the_rows(wrap, tmp_path):
    first, second = run_ranks(2, trained, wrap, tmp_path)
    steps = Engine(None).steps_of(DATA)
    (own := tiny.initialised(classifier(), steps, config(), **WHITENED)).save_pretrained(tmp_path / "own")
    expected = peaks(loraga.create_optimizer(own, 4)[0])
    assert first == second and first[1] == pytest.approx(expected[1], rel=1e-3)
    assert terrain_in(tmp_path / "start")["feature_steepness"] == pytest.approx(
        terrain_in(tmp_path / "own")["feature_steepness"], rel=0.02
    )
    oracle.assert_close(*(saved_whitener(tmp_path / f, "classifier", "A") for f in ("start", "own")), 2e-3)

    alone = loraga.resume(classifier(), tmp_path / "start")
    tiny.train_with(alone, steps, *loraga.create_optimizer(alone, 4, batches_per_step=2))
    theirs = oracle.stock_load(classifier(), tmp_path / "trained")
    assert (tiny.logits(alone, DATA[0]) - tiny.logits(classifier(), DATA[0])).abs().max() > 0.01
    oracle.assert_close(tiny.logits(theirs, DATA[0]), tiny.logits(alone, DATA[0]), 1e-3)


def started_under(default_dtype, recipe):
    model = get_peft_model(classifier(), config())
    torch.set_default_dtype(default_dtype)
    loraga.init(model, Engine(None).share_of(DATA), 4, recipe=recipe)
    return oracle.saved_tensors(model), peaks(loraga.create_optimizer(model, 4)[0])


@pytest.mark.parametrize("recipe", ["whitened", "lora-ga"])
def test_torch_s_default_dtype_makes_no_difference(recipe):
    usual, *others = (run_ranks(2, started_under, dtype, recipe)[1] for dtype in DEFAULT_DTYPES)
    for tensors, rates in others:
        oracle.assert_same_tensors(tensors, usual[0])
        assert rates == usual[1]


def with_a_split_head():
    torch.manual_seed(0)
    model = get_peft_model(classifier(), config(lora_alpha=1))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    parallelize_module(head_of(model), mesh, RowwiseParallel(input_layouts=Replicate()))
    loraga.init(model, DATA, len(DATA), **WHITENED)
    before, (optimizer, schedule) = head_of(model).weight.full_tensor(), loraga.create_optimizer(model, 4)
    tiny.train_with(model, DATA[:4], optimizer, schedule)
    return peaks(optimizer)[1], bool((head_of(model).weight.full_tensor() != before).all())


def test_a_tensor_parallel_head_trains_plainly():
    assert run_ranks(2, with_a_split_head) == [(3e-4, True)] * 2
