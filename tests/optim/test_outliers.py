"""The rate, where a few layers see huge values at a row's first token."""

import math

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import loraga
from loraga.recipes.whitened import Whitened
from tests import tiny
from tests.optim.test_descent import terrain
from tests.recipes.test_whitened import WHITENED

WIDTH = 96
SENTENCES = [
    "The ferry leaves at seven and calls at two islands before it reaches the mainland.",
    "Bread keeps longer in a cool cupboard than it does in a refrigerator.",
    "Most owls hunt at night, and find their prey by sound rather than by sight.",
    "She repaired the clock with a spring that she had taken from an old radio.",
]


class Ways(nn.Module):
    def __init__(self, kind):
        super().__init__()
        options = {} if kind is nn.Linear else {"kernel_size": 1}
        self.ways = nn.ModuleList(kind(WIDTH, WIDTH, **options) for _ in range(24))


def steepness(outlier=0.0, idle=0, kind=nn.Linear):
    """The first layer's first row has a feature of that size. The last layers hardly count in the loss."""

    def loss_fn(model, seed):
        total, generator = 0, torch.Generator().manual_seed(seed)
        for number, layer in enumerate(model.ways):
            x, dy = torch.randn(2, 200, WIDTH, generator=generator)
            x[0, 0] += outlier * (number == 0)
            y = layer(x) if kind is nn.Linear else layer(x[..., None, None]).flatten(1)
            total += (y * dy).sum() * (1e-3 if number >= len(model.ways) - idle else 1)
        return total

    config = tiny.lora(target_modules=r"ways\.\d+")
    return terrain(
        tiny.initialised(tiny.built(Ways, kind), [0, 1], config, loss_fn=loss_fn, **WHITENED)
    ).steepness


@pytest.mark.parametrize("outlier", [3e3, 2e4])
def test_one_layer_s_outlier_does_not_make_the_loss_look_gentle(outlier):
    assert 0.8 < steepness(outlier) / steepness() < 2


@pytest.mark.parametrize("case", [{"idle": 18}, {"outlier": 3e3, "kind": nn.Conv2d}])
def test_every_layer_counts_beside_idle_ones_and_among_convolutions(case, monkeypatch):
    found = steepness(**case)
    monkeypatch.setattr(Whitened, "outlier_multiple", math.inf)
    assert found == steepness(**case) > 0


@pytest.mark.slow
def test_a_loss_on_the_first_tokens_too_leaves_the_rate_about_the_same():
    name = "HuggingFaceTB/SmolLM2-135M"
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = [tokenizer(text, return_tensors="pt")["input_ids"] for text in SENTENCES]

    def steepness_from(first):
        data = [{"input_ids": ids, "labels": ids.index_fill(1, torch.arange(first), -100)} for ids in rows]
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return terrain(loraga.init(model, data, len(data), **WHITENED)).steepness

    assert steepness_from(1) == pytest.approx(steepness_from(4), rel=0.35)
