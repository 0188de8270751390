"""A schedule that is out of step with its optimizer."""

import warnings

import pytest
import transformers as hf
from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import CosineAnnealingLR

import loraga
from tests import tiny

pytestmark = pytest.mark.parametrize(("recipe", "steps"), [("whitened", 1000), ("lora-ga", 6)])


def complaints(recipe, steps, schedules, taken=None):
    optimizer, ours = loraga.create_optimizer(tiny.initialised(recipe=recipe), steps)
    others = schedules(optimizer, ours)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(taken or steps):
            for stepper in (optimizer, *others):
                stepper.step()
    return [str(each.message) for each in caught]


def test_it_warns_once_without_the_schedule_or_under_one_that_starts_from_there(recipe, steps):
    for schedules in (lambda *_: [], lambda optimizer, _: [CosineAnnealingLR(optimizer, steps)]):
        (message,) = complaints(recipe, steps, schedules)
        assert "initial_lr" in message


def test_it_warns_once_if_the_schedule_takes_several_steps_for_each(recipe, steps):
    """As under accelerate with several processes, or if it is stepped for each accumulated batch."""
    (message,) = complaints(recipe, 3 * steps, lambda _, ours: [ours] * 3, taken=steps)
    assert "takes 3 steps" in message and "step_scheduler_with_optimizer=False" in message


def test_it_warns_once_if_the_run_goes_on_at_a_rate_of_zero(recipe, steps):
    (message,) = complaints(recipe, steps, lambda _, ours: [ours], taken=steps + 3)
    assert f"ended after its {steps} steps" in message


def test_it_is_quiet_where_the_rate_is_as_meant(recipe, steps):
    def as_advised(optimizer, _):
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"]
        return [CosineAnnealingLR(optimizer, steps)]

    def slowest_warm_up(optimizer, _):
        return [hf.get_linear_schedule_with_warmup(optimizer, steps, steps)]

    def lower_by_hand(optimizer, _):
        optimizer.param_groups[0]["lr"] /= 2
        return []

    def prepared_as_advised(optimizer, ours):
        return [AcceleratedScheduler(ours, optimizer, step_with_optimizer=False)]

    for schedules in (lambda _, s: [s], as_advised, slowest_warm_up, lower_by_hand, prepared_as_advised):
        assert not complaints(recipe, steps, schedules)


def test_steps_that_a_gradient_scaler_skips_are_no_fault(recipe, steps, recwarn):
    optimizer, schedule = loraga.create_optimizer(tiny.initialised(recipe=recipe), steps)
    for step in range(steps):
        if step not in (0, 1, 2, 4, 6, 8, 500):
            optimizer.step()
        schedule.step()
    assert not [each for each in recwarn if each.category is loraga.LoraGAWarning]
