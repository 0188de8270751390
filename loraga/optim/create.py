"""`create_optimizer`: the optimizer, the rate and the schedule that suit a model's init."""

import math
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from loraga.adapter.whitening import Whitening
from loraga.errors import LoraGAError, warn
from loraga.maths.halves import SIDES, Side
from loraga.maths.whitening import Whitener
from loraga.model.subject import Subject, initialised_config, open_subject
from loraga.model.targets import Target
from loraga.optim import rate, rise, timing
from loraga.optim.adam import Coordinates, WhitenedAdam
from loraga.optim.batch import batches_in_a_pass
from loraga.optim.groups import Groups, trained_parameters, whitened_head
from loraga.optim.schedule_checks import ScheduleChecks


def create_optimizer(
    model: nn.Module,
    steps: int,
    *,
    lr: float | None = None,
    batches_per_step: float | None = None,
    betas: tuple[float, float] | None = None,
    weight_decay: float = 0,
    adapter_name: str | None = None,
) -> tuple[torch.optim.Optimizer, LambdaLR]:
    """An optimizer for everything that trains, and its schedule: a short warm-up, then a decay to zero.

    Step the schedule once after each step of the optimizer. Their state dicts hold all that a resumed run
    needs.

    Args:
        steps: how many optimizer steps the whole run takes.
        lr: the peak rate. By default it is chosen from the init's statistics, the batch and `steps`,
            and under the whitened recipe the schedule raises it early in the run if it proves too low.
        batches_per_step: how many batches of the init's size make one step, over all ranks. By default
            each rank has one; with gradient accumulation, multiply by that.
    """
    steps = _plain_number("steps", steps, int, 1)
    weight_decay = _plain_number("weight_decay", weight_decay, float, 0)
    if lr is not None:
        lr = _plain_number("lr", lr, float, 0)
    if batches_per_step is not None:
        batches_per_step = _plain_number("batches_per_step", batches_per_step, float, 1e-6)
    if betas is not None and not (len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
        raise LoraGAError(f"betas must be two numbers from 0 to below 1, not {betas!r}.")
    if initialised_config(model, adapter_name) is None:
        raise LoraGAError("loraga has not initialised this model. Call loraga.init or loraga.resume first.")
    subject = open_subject(model, None, adapter_name)
    trained = trained_parameters(subject)
    if not trained.factors:
        raise LoraGAError(
            f"Adapter {subject.adapter!r} is frozen. Make it the active one, with set_adapter. To hold it "
            "still at first, freeze it after create_optimizer."
        )
    batches_per_step = batches_per_step or batches_in_a_pass(subject)
    peak = rate.chosen_rate(subject, steps, batches_per_step) if lr is None else lr
    by_kind = [{"params": members} for members in trained if members]
    options: Any = {
        "lr": peak,
        "betas": timing.chosen_betas(steps) if betas is None else tuple(map(float, betas)),
        "weight_decay": weight_decay,
    }
    optimizer: torch.optim.Optimizer
    if subject.config.record.split:
        if weight_decay:
            warn("Weight decay shrinks LoRA-GA's A and B but not their offset, so it spoils the base model.")
        optimizer = torch.optim.AdamW(by_kind, **options)
    else:
        check_has_whitening(subject)
        optimizer = WhitenedAdam(by_kind, coordinates=partial(coordinates, subject), steps=steps, **options)
    groups = Groups(optimizer, subject, steps, batches_per_step)
    if lr is None:
        for group, its_own in zip(optimizer.param_groups, groups.peaks(peak), strict=True):
            group["lr"] = its_own
        groups.allow_rise(peak)
    groups.set_pace(peak)
    schedule = rise.follow(LambdaLR(optimizer, groups.schedules()), optimizer)
    optimizer.register_step_post_hook(ScheduleChecks(schedule, steps))
    return optimizer, schedule


def check_has_whitening(subject: Subject) -> None:
    if not subject.config.whitening:
        raise LoraGAError(
            "The checkpoint had no loraga.tensors, which holds the whitening. Restore that file, or train on "
            "with a stock optimizer."
        )


def coordinates(subject: Subject) -> dict[Tensor, Coordinates]:
    whitening = subject.config.whitening
    found: dict[Tensor, Coordinates] = {}
    for target in subject.targets:
        found |= {target.parameter(side): _coordinates(whitening, target, side) for side in SIDES}
        found[target.parameter("A")]["is_paced"] = target.zero_side == "B"
    for layer in whitened_head(subject):
        found[layer.weight] = _coordinates(whitening, layer, "A") | {"gain": whitening.gain(layer)}
    return found


def _coordinates(whitening: Whitening, target: Target, side: Side) -> Coordinates:
    # Before a checkpoint loads there is none, but a sharded loader wants tensors to fill.
    whitener = whitening.of(target, side) or _blank(target, target.d_in if side == "A" else target.d_out)
    tensors = {name: part.to(target.device, copy=True) for name, part in whitener._asdict().items()}
    return tensors | {
        "side": SIDES.index(side),
        "experts": target.layout.experts,
        "groups": target.layout.groups,
    }


def _blank(target: Target, length: int) -> Whitener:
    basis, shrink = Whitener.identities(target.layout.blocks, length)
    return Whitener(basis.half(), shrink)


def _plain_number(name: str, value: Any, kind: type, least: float) -> Any:
    """One of numpy's would end up in the optimizer's state, and `torch.load` would refuse that."""
    like, what = (Integral, "a whole number") if kind is int else (Real, "a number")
    if isinstance(value, bool) or not isinstance(value, like) or not least <= kind(value) < math.inf:
        raise LoraGAError(f"{name} must be {what}, {least:g} or more, not {value!r}.")
    return kind(value)
