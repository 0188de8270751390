"""`create_optimizer`, and the whitened step."""

import copy
import io
import json

import numpy as np
import pytest
import torch
from peft import get_peft_model
from torch import nn
from torch.nn.utils import parametrize

import loraga
from tests import oracle, tiny
from tests.recipes.test_whitened import WHITENED, saved_whitener


class InCoordinates(nn.Module):
    """A factor as its start plus a whitened change."""

    def __init__(self, start, whitener, side):
        super().__init__()
        self.start, self.whitener, self.side = start.detach().clone(), whitener.float(), side

    def forward(self, change):
        return self.start + self.whitened(change, 1)

    def whitened(self, change, exponent):
        values, vectors = torch.linalg.eigh(self.whitener.double())
        matrix = (vectors * values**exponent @ vectors.T).float()
        return change @ matrix if self.side == "A" else matrix @ change


def evened(update):
    u, s, vh = torch.linalg.svd(update, full_matrices=False)
    lifted = s / s.norm()
    for _ in range(4):
        lifted = 1.5 * lifted - 0.5 * lifted**3
    return u * (lifted * s.norm() / lifted.norm()) @ vh


@pytest.mark.parametrize("loss_scale", [1, 100], ids=["unclipped", "clipped"])
def test_it_is_torch_s_nadam_evened_on_the_reparametrised_factors(loss_scale, batches, tmp_path):
    model = tiny.initialised(**WHITENED)
    model.save_pretrained(tmp_path)
    twin, views = copy.deepcopy(model), {}
    for name in oracle.factors(model):
        for side in "AB":
            factor = twin.get_base_model().get_submodule(f"{name}.lora_{side}.default")
            view = InCoordinates(factor.weight, saved_whitener(tmp_path, name, side), side)
            factor.weight.data.zero_()
            parametrize.register_parametrization(factor, "weight", view)
            views[factor] = view
    changes = [factor.parametrizations.weight.original for factor in views]
    groups = [{"params": changes[::2], "lr": 6e-3}, {"params": changes[1::2], "lr": 3e-3}]
    stock = torch.optim.NAdam(groups, betas=(0.6, 0.95), momentum_decay=1e6)  # a constant momentum
    ours, _ = loraga.create_optimizer(model, 3, lr=3e-3, betas=(0.6, 0.95))
    ours.param_groups[0] |= {"lr": 3e-3, "pace": 2}
    for batch, exponent in zip(batches, [1, 3.25, 5.5, 5.5], strict=True):  # one step more than planned
        for each in (model, twin):
            (loss_scale * each(**batch).loss).backward()
        assert (nn.utils.clip_grad_norm_(changes, 1) > 1) == (loss_scale > 1)
        before = [change.detach().clone() for change in changes]
        for optimizer in (ours, stock):
            optimizer.step()
            optimizer.zero_grad()
        for change, start, view in zip(changes, before, views.values(), strict=True):
            if (update := change.data - start).any():  # A's first gradient is zero
                change.data = start + view.whitened(evened(update), exponent - 1)
    assert (tiny.logits(model) - tiny.logits(tiny.llama())).abs().max() > 0.01
    oracle.assert_close(tiny.logits(model), tiny.logits(twin))


@pytest.mark.parametrize("recipe", ["lora-ga", "whitened"])
def test_a_resumed_run_is_exact(recipe, batches, tmp_path):
    model = tiny.initialised(config=tiny.lora(modules_to_save=["lm_head"]), recipe=recipe)
    optimizer, schedule = loraga.create_optimizer(model, 4)
    tiny.train_with(model, batches[:2], optimizer, schedule).save_pretrained(tmp_path)
    torch.save([optimizer.state_dict(), schedule.state_dict()], file := io.BytesIO())
    tiny.train_with(model, batches[2:], optimizer, schedule)

    resumed = loraga.resume(tiny.llama(), tmp_path)
    again = loraga.create_optimizer(resumed, 4)
    assert again[0].defaults == optimizer.defaults
    # The state alone must do, so the model's copy of the whitening is spoilt.
    for tensor in resumed.peft_config["default"].whitening.values():
        tensor.zero_()
    for each, state in zip(again, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        each.load_state_dict(state)
    oracle.assert_same_tensors(tiny.train_with(resumed, batches[2:], *again), model)


def test_a_state_without_the_run_s_length_goes_on_with_a_fixed_whitening(batches):
    models = [tiny.initialised(**WHITENED) for _ in range(2)]
    older, endless = (
        loraga.create_optimizer(m, n, lr=1e-2)[0] for m, n in zip(models, (4, 10**9), strict=True)
    )
    state = endless.state_dict()
    del state["param_groups"][0]["steps"]
    older.load_state_dict(state)
    for optimizer in (older, endless):
        optimizer.param_groups[0]["lr"] = 1e-2
    oracle.assert_same_tensors(
        tiny.train_with(models[0], batches, older), tiny.train_with(models[1], batches, endless), 1e-4
    )


def rate(steps=32, lora=None, base=None, batches_per_step=None, **options):
    model = tiny.initialised(
        base, tiny.batches(16), tiny.lora(**{"lora_alpha": 64} | (lora or {})), **options
    )
    return loraga.create_optimizer(model, steps, batches_per_step=batches_per_step)[0].defaults["lr"]


@pytest.mark.parametrize(
    ("recipe", "shares"), [("lora-ga", {8: 1, 256: 1, 2104: 0.5}), ("whitened", {312: 0.5})]
)
def test_the_rate_follows_the_scaling_the_batch_and_the_steps(recipe, shares):
    usual = rate(recipe=recipe)
    in_the_start = 2 if recipe == "whitened" else 1  # its A is shorter by this much
    assert rate(lora={"lora_alpha": 256}, recipe=recipe) == pytest.approx(usual / 4 * in_the_start)
    for steps, share in shares.items():
        assert rate(steps=steps, recipe=recipe) == pytest.approx(usual * share)
    assert usual < rate(batches_per_step=4, recipe=recipe) < 2 * usual


def classifier(key, recipe):
    """16 batches of 32 tokens and 2 labels. Under another key than "labels", loraga cannot count those."""
    data = [{"input_ids": batch["input_ids"], key: torch.tensor([0, 1])} for batch in tiny.batches(16)]
    config = tiny.lora(lora_alpha=1024, target_modules=["query", "value"])

    def loss(model, batch):
        return model(input_ids=batch["input_ids"], labels=batch[key]).loss

    return tiny.initialised(tiny.bert(), data, config, recipe=recipe, loss_fn=loss)


def rate_of(model, steps=120):
    return loraga.create_optimizer(model, steps)[0].defaults["lr"]


@pytest.mark.parametrize(
    ("recipe", "seen", "by_steps"),
    [("whitened", 8, {500: 8, 120: 8, 60: 16, 10: 32}), ("lora-ga", 32, {120: 32})],
)
def test_for_the_whitened_rate_a_label_is_worth_four_tokens_or_more_in_a_short_run(recipe, seen, by_steps):
    def documented(tokens, seen):
        return (tokens / (tokens + 500)) ** 0.5 * 16 * seen / (16 * seen + 128)

    counted, uncounted = (classifier(key, recipe) for key in ("labels", "answers"))
    for steps, tokens in by_steps.items():
        share = rate_of(counted, steps) / rate_of(uncounted, steps)
        assert share == pytest.approx(documented(tokens, seen) / documented(32, 32))


def test_a_checkpoint_without_a_count_of_labels_keeps_its_rate(tmp_path):
    classifier("labels", "whitened").save_pretrained(tmp_path)
    assert rate_of(loraga.resume(tiny.bert(), tmp_path)) == rate_of(classifier("labels", "whitened"))
    record = json.loads((tmp_path / "loraga.json").read_text())
    del record["terrain"]["labels"]
    (tmp_path / "loraga.json").write_text(json.dumps(record))
    assert rate_of(loraga.resume(tiny.bert(), tmp_path)) == rate_of(classifier("answers", "whitened"))


def test_a_causal_model_s_batch_may_have_one_label_for_a_loss_of_the_user_s():
    data = [batch | {"labels": torch.tensor(5)} for batch in tiny.batches(rows=1)]

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch["input_ids"]).logits[0, -1], batch["labels"])

    assert rate_of(tiny.initialised(data=data, loss_fn=loss, **WHITENED)) > 0


def test_the_user_s_rate_wins_and_other_parameters_get_a_safe_one():
    model = tiny.initialised(config=tiny.lora(lora_alpha=1, modules_to_save=["lm_head"]), **WHITENED)
    factors, head = (group["initial_lr"] for group in loraga.create_optimizer(model, 10)[0].param_groups)
    assert head == 3e-4 < factors
    assert [group["initial_lr"] for group in loraga.create_optimizer(model, 10, lr=0.5)[0].param_groups] == [
        0.5
    ] * 2


def assert_warms_up_and_falls(model, power, **options):
    optimizer, schedule = loraga.create_optimizer(model, 40, lr=1, **options)
    rates = []
    with pytest.warns(loraga.LoraGAWarning, match="ended after its 40 steps"):
        for _ in range(42):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step()
    assert rates == pytest.approx([1 / 3, 2 / 3, *((n / 38) ** power for n in range(38, 0, -1)), 0, 0])


@pytest.mark.parametrize(("recipe", "power"), [("lora-ga", 1), ("whitened", 0.5)])
def test_the_schedule_warms_up_and_then_falls_to_zero(recipe, power):
    assert_warms_up_and_falls(tiny.initialised(recipe=recipe), power)


@pytest.mark.parametrize(("batches_per_step", "power"), [(None, 1), (62, 1), (63, 0.5)])
def test_a_classifier_s_rate_falls_in_a_line_unless_a_step_has_125_labels(batches_per_step, power):
    assert_warms_up_and_falls(classifier("labels", "whitened"), power, batches_per_step=batches_per_step)


@pytest.mark.parametrize(
    "arguments", [{"steps": 0}, {"steps": 2.5}, {"lr": -1}, {"betas": (1, 0.9)}, {"batches_per_step": 0}]
)
def test_a_bad_argument_is_refused(arguments):
    with pytest.raises(loraga.LoraGAError, match=f"{next(iter(arguments))} must be"):
        loraga.create_optimizer(tiny.initialised(), **{"steps": 4} | arguments)


def test_a_model_without_our_init_or_its_whitening_is_refused(tmp_path):
    with pytest.raises(loraga.LoraGAError, match="has not initialised"):
        loraga.create_optimizer(get_peft_model(tiny.llama(), tiny.lora()), 4)
    tiny.initialised(**WHITENED).save_pretrained(tmp_path)
    (tmp_path / "loraga.tensors").unlink()
    with pytest.raises(loraga.LoraGAError, match="no loraga.tensors"):
        loraga.create_optimizer(loraga.resume(tiny.llama(), tmp_path), 4)


def test_a_run_that_is_extended_spreads_its_whitening_over_the_new_length(batches):
    model = tiny.initialised(recipe="whitened")
    short, schedule = loraga.create_optimizer(model, len(batches))
    tiny.train_with(model, batches, short, schedule)
    longer, _ = loraga.create_optimizer(model, 32)
    longer.load_state_dict(short.state_dict())
    assert [group["steps"] for group in longer.param_groups] == [32]
    assert {state["step"] for state in longer.state.values()} == {len(batches)}


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, pickled])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_copy_trains_as_the_original_does(copied, steps_before, batches):
    model = tiny.initialised(**WHITENED)
    steppers = loraga.create_optimizer(model, 20)
    twin, *its_steppers = copied([tiny.train_with(model, batches[:steps_before], *steppers), *steppers])
    tiny.train_with(twin, batches, *its_steppers)
    oracle.assert_same_tensors(twin, tiny.train_with(model, batches, *steppers))


@pytest.mark.parametrize(
    "numbers",
    [
        {"batches_per_step": np.float32(2)},
        {"lr": np.float64(1e-3), "betas": np.array([0.9, 0.99]), "weight_decay": np.float64(0.1)},
    ],
)
def test_numpy_s_numbers_give_states_that_torch_loads(numbers, batches, tmp_path):
    model = tiny.initialised(**WHITENED)
    steppers = loraga.create_optimizer(model, np.int64(100), **numbers)
    tiny.train_with(model, batches[:2], *steppers)
    torch.save([each.state_dict() for each in steppers], tmp_path / "states")
    assert torch.load(tmp_path / "states")[0]["param_groups"] == steppers[0].state_dict()["param_groups"]


def test_factors_that_are_held_still_at_first_get_their_whitening_later(batches, recwarn):
    model = tiny.initialised(config=tiny.lora(modules_to_save=["norm"]), **WHITENED)
    optimizer, schedule = loraga.create_optimizer(model, 8)
    factors = optimizer.param_groups[0]["params"]
    for trains in (False, True):
        for factor in factors:
            factor.requires_grad = trains
        tiny.train_with(model, batches, optimizer, schedule)
    assert all("basis" in optimizer.state[factor] for factor in factors)
    assert not [each for each in recwarn if each.category is loraga.LoraGAWarning]


def test_a_factor_may_be_frozen_between_the_first_backward_pass_and_the_step(batches):
    models = [tiny.initialised(recipe="whitened") for _ in range(2)]
    for model, stays_trainable in zip(models, (True, False), strict=True):
        optimizer, _ = loraga.create_optimizer(model, 4)
        model(**batches[0]).loss.backward()
        optimizer.param_groups[0]["params"][1].requires_grad_(stays_trainable)
        optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_weight_decay_is_warned_of_where_there_is_an_offset():
    with pytest.warns(loraga.LoraGAWarning, match="Weight decay"):
        loraga.create_optimizer(tiny.initialised(), 4, weight_decay=0.01)


def test_a_rate_that_is_set_far_above_the_peak_is_warned_of_since_a_s_is_a_multiple():
    optimizer, _ = loraga.create_optimizer(tiny.initialised(recipe="whitened"), 100, lr=1e-5)
    optimizer.param_groups[0]["lr"] = 1e-3
    with pytest.warns(loraga.LoraGAWarning, match="Give your peak to create_optimizer as lr"):
        optimizer.step()
