"""The share of the loss that a step promises to take away, and how it bounds the rate."""

import json

import pytest
import torch

import loraga
from tests import tiny
from tests.optim.test_rise import started, steady
from tests.recipes.test_whitened import WHITENED

BATCH = tiny.batches(1, rows=8)[0]


def terrain(model):
    return model.peft_config["default"].record.terrain


def with_a_loss_of(share, times=1):
    """The gradient stays as it is, and a constant leaves only that share of the loss."""
    with torch.no_grad():
        rest = (1 - share) * tiny.llama()(**BATCH).loss

    def loss(model, batch):
        return times * (model(**batch).loss - rest)

    return tiny.initialised(data=[BATCH], loss_fn=loss, **WHITENED)


def factors_group(model, steps=32, **options):
    return loraga.create_optimizer(model, steps, **options)[0].param_groups[0]


@pytest.mark.parametrize("alpha", [8, 200])
def test_it_is_the_fall_along_the_best_step_of_b_with_even_singular_values(alpha):
    data = [*tiny.batches(2, length=8), *tiny.batches(2, seed=1, length=24)]
    config = tiny.lora(lora_alpha=alpha, alpha_pattern={"v_proj": 32})
    model = tiny.initialised(data=data, config=config, estimator="exact", **WHITENED)
    tokens = torch.tensor([batch["labels"][:, 1:].numel() for batch in data])
    loss = torch.stack([model(**batch).loss for batch in data]) @ (tokens / tokens.sum())
    loss.backward()
    optimizer, _ = loraga.create_optimizer(model, 4, lr=0)
    optimizer.step()
    fall = 0
    for b in (p for name, p in model.named_parameters() if "lora_B" in name):
        basis, shrink = (optimizer.state[b][name][0].float() for name in ("basis", "shrink"))
        whitener = torch.eye(len(b)) + basis * shrink @ basis.T
        u, _, v = torch.linalg.svd(whitener @ b.grad, full_matrices=False)
        step = u @ v / (u @ v).square().mean().sqrt()
        fall += (b.grad * (whitener @ step)).sum()
    assert terrain(model).descent == pytest.approx((fall / loss).item(), rel=0.02)


@pytest.mark.parametrize(("steps", "for_length"), [(32, 1), (312, 0.5)])
def test_a_step_promises_at_most_a_little_more_than_the_whole_loss(steps, for_length):
    free = with_a_loss_of(1)
    usual = factors_group(free, steps)
    promised = usual["initial_lr"] * terrain(free).descent
    assert promised < 1.3 * for_length
    # Four times too much, at any scale of the loss. A slows down with B.
    for times in (1, 1e-3):
        cut = factors_group(with_a_loss_of(promised / (4 * 1.3 * for_length), times), steps)
        assert cut["initial_lr"] == pytest.approx(usual["initial_lr"] / 4, rel=1e-2)
        assert cut["pace"] == pytest.approx(usual["pace"], rel=1e-2)


@pytest.mark.parametrize(("share", "of_the_rate"), [(1e-5, 1 / 8), (0, 1), (-1e-3, 1)])
def test_a_loss_whose_terms_cancel_does_not_stop_the_run(share, of_the_rate, recwarn):
    usual, found = (factors_group(with_a_loss_of(each))["initial_lr"] for each in (1, share))
    assert found == pytest.approx(of_the_rate * usual, rel=1e-3)
    assert sum("an eighth" in str(each.message) for each in recwarn) == (of_the_rate < 1)


@pytest.mark.filterwarnings("error::loraga.LoraGAWarning")
def test_a_given_rate_is_not_cut_or_warned_of():
    assert factors_group(with_a_loss_of(1e-5), lr=0.01)["initial_lr"] == 0.01


def test_one_negative_batch_shows_that_the_loss_does_not_end_at_zero():
    data = [batch | {"sign": sign} for batch, sign in zip(tiny.batches(3), (1, -1, 1), strict=True)]
    model = tiny.initialised(data=data, loss_fn=lambda m, b: b.pop("sign") * m(**b).loss, **WHITENED)
    assert terrain(model).descent == 0


def test_a_checkpoint_without_a_descent_keeps_its_rate(tmp_path):
    with_a_loss_of(1e-5).save_pretrained(tmp_path)
    usual = factors_group(with_a_loss_of(1))["initial_lr"]
    with pytest.warns(loraga.LoraGAWarning, match="an eighth"):
        cut = factors_group(loraga.resume(tiny.llama(), tmp_path))["initial_lr"]
    assert cut == pytest.approx(usual / 8)
    record = json.loads((tmp_path / "loraga.json").read_text())
    del record["terrain"]["descent"]
    (tmp_path / "loraga.json").write_text(json.dumps(record))
    assert factors_group(loraga.resume(tiny.llama(), tmp_path))["initial_lr"] == pytest.approx(usual)


def risen(model, signal):
    """After gradients of which that share repeats."""
    optimizer, schedule = loraga.create_optimizer(model, 32)
    (group,) = optimizer.param_groups
    torch.manual_seed(0)
    for step in range(32):
        for p in group["params"]:
            p.grad = signal**0.5 * steady(p, step) + (1 - signal) ** 0.5 * torch.randn_like(p)
        optimizer.step()
        schedule.step()
    return group


@pytest.mark.parametrize(("signal", "promised", "rise"), [(0.08, 0.2, 2), (0.08, 0.5, 1), (0, 0.2, 1)])
def test_a_faint_agreement_raises_the_rate_only_while_a_step_promises_little(signal, promised, rise):
    free = with_a_loss_of(1)
    model = with_a_loss_of(factors_group(free)["initial_lr"] * terrain(free).descent / promised)
    assert risen(model, signal)["rise"] == pytest.approx(rise, rel=1e-2)


def test_a_faint_agreement_never_takes_b_s_rate_beyond_a_s():
    group = risen(started(weights_times=30), 0.08)
    assert 1 < group["rise"] == group["pace"] < group["most_rise"]


@pytest.mark.parametrize(
    ("also", "ranks", "may_rise"),
    [("k_proj", {}, True), ("embed_tokens", {}, False), ("k_proj", {"k_proj": 48}, False)],
)
def test_no_rise_is_easier_where_the_descent_leaves_a_layer_out(also, ranks, may_rise):
    model = started(target_modules=["v_proj", "o_proj", also], rank_pattern=ranks)
    group = factors_group(model)
    assert group["most_rise"] > 1 and (group["easy_rise"] > 1) == may_rise
