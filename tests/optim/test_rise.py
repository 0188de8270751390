"""A chosen rate that proves too low is raised during the run."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import loraga
from loraga.optim import rise
from tests import oracle, tiny
from tests.integrations.test_whitened_callback import make_trainer
from tests.recipes.test_whitened import WHITENED
from tests.trainers import ROWS

CEILING = 0.25 / math.sqrt(64) * math.sqrt(16 / 64)  # for that width, and that alpha


def started(weights_times=1, **lora):
    """The chosen rate is higher for larger weights."""
    base = tiny.llama()
    for name, weight in base.named_parameters():
        weight.data *= weights_times if "v_proj" in name or "o_proj" in name else 1
    return tiny.initialised(base, config=tiny.lora(**{"lora_alpha": 64} | lora), **WHITENED)


def rises(gradients, steps=40, weights_times=1, **options):
    """Each step's rate over that of a fixed peak, for the factors and for a whole weight."""
    model = started(weights_times)
    model.get_decoder().norm.requires_grad_()
    optimizer, schedule = loraga.create_optimizer(model, steps, **options)
    fixed = loraga.create_optimizer(model, steps, lr=1)
    found = []
    for step in range(steps):
        found.append([g["lr"] / g["initial_lr"] / fixed[1].get_last_lr()[0] for g in optimizer.param_groups])
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            parameter.grad = gradients(parameter, step)
        optimizer.step()
        optimizer.zero_grad()
        for stepper in (schedule, *fixed):
            stepper.step()
    return torch.tensor(found).T, optimizer.defaults["lr"]


def steady(parameter, _):
    return torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))


def noise(parameter, _):
    return torch.randn_like(parameter)


@pytest.mark.parametrize("signal", [0, 0.3, 1])
def test_the_agreement_is_about_the_share_of_a_gradient_that_repeats(signal):
    torch.manual_seed(0)
    weight, repeated = torch.zeros(20_000, requires_grad=True), torch.randn(20_000).sign()
    adam = torch.optim.Adam([weight], betas=(0.6, 0.95))
    for _ in range(30):
        before = copy.deepcopy(adam.state[weight])
        weight.grad = 7 * (signal**0.5 * repeated + (1 - signal) ** 0.5 * torch.randn(20_000))
        adam.step()
    found = rise.agreements(weight.grad, before["exp_avg"], before["exp_avg_sq"], adam.param_groups[0], 30)
    assert found.mean() == pytest.approx(signal, abs=0.05)


def test_steady_gradients_raise_the_factors_rate_to_its_limit():
    (factors, head), peak = rises(steady)
    assert factors[:2].tolist() == [1, 1] and head.tolist() == pytest.approx([1] * 40)
    assert 16 * peak < CEILING
    assert factors[4:].tolist() == pytest.approx([16] * 36)


def test_it_never_rises_so_far_that_a_step_would_replace_a():
    (factors, _), peak = rises(steady, weights_times=30, batches_per_step=64)
    assert peak < peak * float(factors.max()) == pytest.approx(CEILING)


@pytest.mark.parametrize(
    ("gradients", "options"),
    [
        (noise, {}),
        (steady, {"lr": 1e-4}),
        (lambda parameter, step: (steady if step > 10 else noise)(parameter, step), {}),
        (lambda parameter, step: (steady if step < 4 else noise)(parameter, step), {"steps": 400}),
    ],
    ids=["noise", "the user's rate", "late in the run", "early in the warm-up"],
)
def test_the_rate_stays(gradients, options):
    found, _ = rises(gradients, **options)
    assert torch.allclose(found, torch.ones_like(found))


@pytest.mark.parametrize("schedules", [[], [torch.optim.lr_scheduler.CosineAnnealingLR]])
def test_under_another_schedule_a_chosen_rate_trains_as_the_same_given_one(schedules):
    def trained(lr):
        optimizer, _ = loraga.create_optimizer(model := started(), 40, lr=lr)
        peak = optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["initial_lr"]
        others = [schedule(optimizer, 40) for schedule in schedules]
        return tiny.train_with(model, tiny.batches(1) * 6, optimizer, *others), peak

    chosen, peak = trained(None)
    oracle.assert_same_tensors(chosen, trained(peak)[0])


def test_a_run_that_is_resumed_as_the_rate_rises_is_exact(tmp_path):
    model, data = started(), tiny.batches(1) * 6
    steppers = loraga.create_optimizer(model, 40)
    tiny.train_with(model, data[:2], *steppers).save_pretrained(tmp_path)
    torch.save([each.state_dict() for each in steppers], tmp_path / "states")
    so_far = steppers[0].param_groups[0]["rise"]
    tiny.train_with(model, data[2:], *steppers)
    assert 1 < so_far < steppers[0].param_groups[0]["rise"]

    resumed = loraga.resume(tiny.llama(), tmp_path)
    again = loraga.create_optimizer(resumed, 40)
    for each, state in zip(again, torch.load(tmp_path / "states"), strict=True):
        each.load_state_dict(state)
    oracle.assert_same_tensors(tiny.train_with(resumed, data[2:], *again), model)


def test_a_sharded_checkpoint_restores_the_rise_before_any_rate_is_chosen(tmp_path):
    """As under Trainer with FSDP. Such a loader fills in only the keys that the new optimizer has."""
    model, other = started(), started()
    optimizer, schedule = loraga.create_optimizer(model, 40)
    tiny.train_with(model, tiny.batches(1) * 2, optimizer, schedule)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(other, loraga.create_optimizer(other, 40, lr=1)[0])
    dcp.load(state, checkpoint_id=tmp_path)
    assert 1 < state["param_groups"][0]["rise"] == optimizer.param_groups[0]["rise"]
    assert state["param_groups"][0]["most_rise"] == 16


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_trainer_logs_the_risen_rate_and_resumes_exactly(schedule, tmp_path):
    settings = {"max_steps": 20, "save_steps": 3, "logging_steps": 1, "lr_scheduler_type": schedule}
    whole, again = (
        make_trainer(tmp_path / name, ROWS[:2], lora={"lora_alpha": 64}, **settings) for name in "ab"
    )
    whole.train()
    logged = [entry["learning_rate"] for entry in whole.state.log_history[:-1]]
    assert max(logged) > 2 * whole.optimizer.param_groups[0]["initial_lr"]
    again.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-3"))
    oracle.assert_same_tensors(again.model, whole.model)


def test_a_second_train_call_starts_the_step_s_course_again(tmp_path):
    trainer = make_trainer(tmp_path, ROWS[:2], max_steps=3)
    for _ in range(2):
        trainer.train()
    assert {state["step"] for state in trainer.optimizer.state.values()} == {3}


def test_a_second_train_call_is_the_same_after_a_resume(tmp_path):
    settings = {"lora": {"lora_alpha": 64}, "max_steps": 20, "save_steps": 10}
    whole, again = (make_trainer(tmp_path / name, ROWS[:2], **settings) for name in "ab")
    whole.train()
    again.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-10"))
    assert again.optimizer.param_groups[0]["rise"] > 1
    for trainer in (whole, again):
        torch.manual_seed(0)
        trainer.train()
    oracle.assert_same_tensors(again.model, whole.model)


def most_rise(model, batches_per_step=1):
    optimizer, _ = loraga.create_optimizer(model, 40, batches_per_step=batches_per_step)
    return optimizer.param_groups[0]["most_rise"]


def test_it_does_not_rise_if_a_whole_matrix_trains():
    by_hand = started()
    assert most_rise(by_hand) == 16
    by_hand.get_output_embeddings().requires_grad_()
    assert most_rise(by_hand) == most_rise(started(modules_to_save=["lm_head"])) == 1


def test_it_does_not_rise_with_one_label_a_row_at_any_batch_size():
    data = [batch | {"labels": batch["labels"].clone()} for batch in tiny.batches(8)]
    for batch in data:
        batch["labels"][:, :-1] = -100
    model = tiny.initialised(data=data, config=tiny.lora(lora_alpha=64), **WHITENED)
    assert most_rise(model) == most_rise(model, 256) == 1
