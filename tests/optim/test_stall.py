"""A run that stays at the warm-up's first rate."""

import warnings

import pytest
import transformers as hf
from torch.optim.lr_scheduler import CosineAnnealingLR

import loraga
from tests import tiny

pytestmark = pytest.mark.parametrize(("recipe", "steps"), [("whitened", 1000), ("lora-ga", 6)])


def complaints(recipe, steps, schedules):
    optimizer, ours = loraga.create_optimizer(tiny.initialised(recipe=recipe), steps)
    others = schedules(optimizer, ours)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            for stepper in (optimizer, *others):
                stepper.step()
    return [str(each.message) for each in caught]


def test_it_warns_once_without_the_schedule_or_under_one_that_starts_from_there(recipe, steps):
    for schedules in (lambda *_: [], lambda optimizer, _: [CosineAnnealingLR(optimizer, steps)]):
        (message,) = complaints(recipe, steps, schedules)
        assert "initial_lr" in message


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

    for schedules in (lambda _, ours: [ours], as_advised, slowest_warm_up, lower_by_hand):
        assert not complaints(recipe, steps, schedules)
