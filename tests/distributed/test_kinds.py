"""Each layer kind, on two ranks, beside one process that reads both ranks' batches."""

import pytest
import torch.distributed as dist

import loraga
from tests import oracle, tiny
from tests.ranks import run_ranks
from tests.recipes.test_whitened import CASES


def started(name, recipe):
    make, data, changes, options = CASES[name]
    data = list(data or tiny.batches())
    if dist.is_initialized():
        data = data[dist.get_rank() :: 2]
    loss_fn = options.get("loss_fn")
    model = tiny.initialised(make(), data, tiny.lora(**changes), recipe=recipe, loss_fn=loss_fn)
    return loraga.report(model).layers, oracle.saved_tensors(model)


def all_started(recipe):
    return {name: started(name, recipe) for name in CASES}


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_two_ranks_give_every_kind_the_init_that_one_does(recipe):
    for name, (layers, tensors) in run_ranks(2, all_started, recipe)[1].items():
        alone, expected = started(name, recipe)
        assert [(layer.name, layer.init) for layer in layers] == [(layer.name, layer.init) for layer in alone]
        for ours, theirs in zip(layers, alone, strict=True):
            assert ours.singular_values[0] == pytest.approx(theirs.singular_values[0], rel=0.02), ours.name
        for key, tensor in tensors.items():
            assert float(tensor.norm()) == pytest.approx(float(expected[key].norm()), rel=0.2), key
