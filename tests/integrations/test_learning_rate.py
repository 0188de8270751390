"""The rule for a learning rate, and the callback's warning."""

import warnings

import pytest
import torch
from peft import get_peft_model

import loraga
from loraga.optim.rate import lora_ga_rule
from tests import tiny
from tests.trainers import trainer_for


def rate_warnings(model, folder, options=None, optimizer=None, **arguments):
    callbacks = [loraga.LoraGACallback(2, **options or {})]
    trainer = trainer_for(model, folder, callbacks, max_steps=1, warmup_steps=1, **arguments)
    trainer.optimizer = optimizer
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    return [str(warning.message) for warning in caught if "The learning rate is" in str(warning.message)]


@pytest.mark.parametrize(
    ("lora", "options", "arguments", "said"),
    [
        ({}, {}, {"learning_rate": 1e-3}, "may oscillate"),
        ({}, {}, {"learning_rate": 5e-6}, "may fall slowly"),
        ({}, {}, {"learning_rate": 2e-4}, None),
        ({}, {"gamma": 1024}, {"learning_rate": 1e-3}, None),
        ({"lora_alpha": 128}, {}, {"learning_rate": 2e-4}, "may oscillate"),
        ({"use_rslora": False}, {}, {"learning_rate": 2e-3}, "may oscillate"),
        ({}, {"scale": "unit"}, {"learning_rate": 1e-2}, None),
        ({}, {}, {"learning_rate": 1e-2, "optim": "sgd"}, None),
    ],
)
def test_the_callback_warns_only_of_a_far_rate(lora, options, arguments, said, tmp_path):
    found = rate_warnings(get_peft_model(tiny.llama(), tiny.lora(**lora)), tmp_path, options, **arguments)
    assert [said in message for message in found] == ([True] if said else [])


@pytest.mark.parametrize("gamma", [16, 64])
def test_the_warning_reads_the_user_s_optimizer_and_advises_the_rate_that_auto_takes(gamma, tmp_path):
    callbacks = [loraga.LoraGACallback(2, lr="auto")]
    auto = trainer_for(tiny.initialised(gamma=gamma), tmp_path / "auto", callbacks, max_steps=1)
    auto.train()
    chosen = auto.optimizer.param_groups[0]["initial_lr"]

    model = tiny.initialised(gamma=gamma)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    (message,) = rate_warnings(model, tmp_path / "far", optimizer=optimizer, learning_rate=2e-4)
    assert f"is 0.003, and about {chosen:.2g} suits" in message
    assert not rate_warnings(tiny.initialised(gamma=gamma), tmp_path / "advised", learning_rate=chosen)


def test_where_no_rate_can_be_chosen_the_warning_advises_the_rule(tmp_path):
    base = tiny.llama()
    for block in base.model.layers:
        torch.nn.init.zeros_(block.mlp.down_proj.weight)  # a chosen rate is relative to the weights' size
    model = get_peft_model(base, tiny.lora(target_modules=["down_proj"]))
    with pytest.raises(loraga.LoraGAError, match="weights are all zero"):
        loraga.create_optimizer(loraga.init(model, tiny.batches(), 2), steps=1)
    (message,) = rate_warnings(model, tmp_path, learning_rate=1e-3)
    assert "is 0.001, and about 0.0001 suits" in message


@pytest.mark.parametrize(
    ("lora", "gamma"), [({"r": 8}, 16), ({"lora_alpha": 32}, 16), ({"use_rslora": False}, 16), ({}, 256)]
)
def test_at_the_rule_s_rate_an_adam_step_moves_a_weight_equally_far(lora, gamma):
    def distance(config, gamma):
        model = tiny.initialised(config=config, gamma=gamma)
        layer = model.get_base_model().model.layers[0].mlp.down_proj
        rate = lora_ga_rule(scaling=layer.scaling["default"], rank=config.r, gamma=gamma)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate)
        model(**tiny.batches()[0]).loss.backward()
        optimizer.step()
        return float(layer.get_delta_weight("default").detach().norm())

    assert distance(tiny.lora(**lora), gamma) == pytest.approx(distance(tiny.lora(), 16), rel=0.15)
