"""A's rate, beside B's."""

import pytest
import torch

import loraga
from tests import oracle, tiny
from tests.recipes.test_whitened import WHITENED


def first_step_lengths(model, lr=None, rise=1, steps=32):
    """How far a step at the peak moves the entries of each A and each B, if the whitening is the identity."""
    for name, tensor in model.peft_config["default"].whitening.items():
        tensor *= not name.endswith("shrink")
    optimizer, _ = loraga.create_optimizer(model, steps, lr=lr, betas=(0, 0))
    (group,) = optimizer.param_groups
    group |= {"lr": rise * group["initial_lr"], "rise": rise}
    before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    for parameter in group["params"]:
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    moved = {name: (model.get_parameter(name) - old).square().mean().sqrt() for name, old in before.items()}
    return {name.split(".default")[0].rpartition(".")[2]: size.item() for name, size in moved.items()}, group


def steep():
    """Large inputs to the adapted layers make the loss feel B's steps more, and leave A's length as it is."""
    base = tiny.llama()
    for block in base.model.layers:
        block.self_attn.q_proj.weight.data /= 64
        block.input_layernorm.weight.data *= 8
    config = tiny.lora(lora_alpha=16, target_modules=["q_proj", "embed_tokens"])
    return tiny.initialised(base, tiny.batches(16), config, **WHITENED)


def test_a_s_rate_follows_its_own_length_where_b_s_is_lower():
    moved, group = first_step_lengths(steep())
    tokens = 32
    of_a = 0.25 / 64**0.5 * (tokens / (tokens + 500)) ** 0.5 * 16 * tokens / (16 * tokens + 128)
    assert moved["lora_A"] == pytest.approx(of_a, rel=1e-3) and of_a > 10 * group["lr"]
    for side in ("lora_B", "lora_embedding_A", "lora_embedding_B"):
        assert moved[side] == pytest.approx(group["lr"], rel=1e-2)


@pytest.mark.parametrize(("times", "share"), [(0, 0), (0.5, 0.5), (4, 1)])
def test_a_rate_of_the_user_s_never_takes_a_beyond_that_unless_it_is_higher_itself(times, share):
    usual, group = first_step_lengths(steep())
    moved, _ = first_step_lengths(steep(), lr=times * group["lr"])
    assert moved["lora_A"] == pytest.approx(share * usual["lora_A"], rel=1e-3)
    assert first_step_lengths(steep(), lr=0.5)[0]["lora_A"] == pytest.approx(0.5, rel=1e-3)


def test_a_s_noise_does_not_grow_with_a_long_run():
    shorter, longer = (first_step_lengths(steep(), steps=steps)[0]["lora_A"] for steps in (10**7, 4 * 10**7))
    assert longer == pytest.approx(shorter / 2, rel=1e-2)


def test_a_rise_is_for_b_until_it_catches_up():
    usual, risen = (first_step_lengths(steep(), rise=rise)[0] for rise in (1, 4))
    assert [risen[side] / usual[side] for side in ("lora_A", "lora_B")] == pytest.approx([1, 4], rel=1e-2)


def test_a_state_without_a_pace_goes_on_with_one_rate(batches):
    models = [tiny.initialised(**WHITENED) for _ in range(2)]
    older, ours = (loraga.create_optimizer(model, 4)[0] for model in models)
    ours.param_groups[0]["pace"] = 1
    state = ours.state_dict()
    del state["param_groups"][0]["pace"]
    older.load_state_dict(state)
    oracle.assert_same_tensors(*map(tiny.train_with, models, [batches] * 2, (older, ours)))
