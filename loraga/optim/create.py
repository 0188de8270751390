"""`create_optimizer`: the optimizer, the rate and the schedule that suit a model's init."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from loraga.adapter.whitening import Whitening
from loraga.errors import LoraGAError
from loraga.maths.halves import SIDES, Side
from loraga.maths.whitening import Whitener
from loraga.model.heads import HeadLayer, find_head
from loraga.model.subject import Subject, initialised_config, open_subject
from loraga.model.targets import Target
from loraga.optim import rate, rise
from loraga.optim.adam import Coordinates, WhitenedAdam
from loraga.recipes import RECIPES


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

    Step both after each backward pass. Their state dicts hold all that a resumed run needs.

    Args:
        steps: how many optimizer steps the whole run takes.
        lr: the peak rate. By default it is chosen from the init's statistics, the batch and `steps`,
            and under the whitened recipe the schedule raises it early in the run if it proves too low.
        batches_per_step: how many batches of the init's size make one step, over all ranks. By default
            each rank has one; with gradient accumulation, multiply by that.
    """
    _check_number("steps", steps, Integral, 1)
    _check_number("weight_decay", weight_decay, Real, 0)
    if lr is not None:
        _check_number("lr", lr, Real, 0)
    if batches_per_step is not None:
        _check_number("batches_per_step", batches_per_step, Real, 1e-6)
    if betas is not None and not (len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
        raise LoraGAError(f"betas must be two numbers from 0 to below 1, not {betas!r}.")
    if initialised_config(model, adapter_name) is None:
        raise LoraGAError("loraga has not initialised this model. Call loraga.init or loraga.resume first.")
    subject = open_subject(model, None, adapter_name)
    trained = trained_parameters(subject)
    if not trained.factors:
        raise LoraGAError(f"Adapter {subject.adapter!r} is frozen. Make it the active one, with set_adapter.")
    peak = rate.chosen_rate(subject, steps, batches_per_step) if lr is None else lr
    groups = [{"params": members} for members in trained if members]
    options: Any = {
        "lr": peak,
        "betas": tuple(betas or rate.chosen_betas(steps)),
        "weight_decay": weight_decay,
    }
    optimizer: torch.optim.Optimizer
    if subject.config.record.split:
        optimizer = torch.optim.AdamW(groups, **options)
    else:
        check_has_whitening(subject)
        optimizer = WhitenedAdam(
            groups, coordinates=partial(coordinates, subject), steps=int(steps), **options
        )
    if lr is None:
        peaks = chosen_peaks(optimizer, subject, peak, steps, batches_per_step)
        for group, its_own in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = its_own
        allow_rise(optimizer, subject, peak)
    shares = schedules_for(optimizer, subject, steps, batches_per_step)
    return optimizer, rise.follow(LambdaLR(optimizer, shares))


def chosen_peaks(
    optimizer: Any, subject: Subject, peak: float, steps: int, batches_per_step: float | None
) -> list[float]:
    """For each group, where the factors' is `peak`."""
    by_kind = {"factors": peak}
    if isinstance(optimizer, WhitenedAdam):
        by_kind["head"] = rate.for_head(subject, peak, steps, batches_per_step)
    return [by_kind.get(kind, rate.for_other_parameters(peak)) for kind in _kinds(optimizer, subject)]


def allow_rise(optimizer: Any, subject: Subject, peak: float) -> None:
    if isinstance(optimizer, WhitenedAdam):
        for group, kind in zip(optimizer.param_groups, _kinds(optimizer, subject), strict=True):
            if kind == "factors":
                rise.allow(group, rate.most_rise(subject, peak))


def schedules_for(
    optimizer: Any, subject: Subject, steps: int, batches_per_step: float | None
) -> list[Callable[[int], float]]:
    """For each group."""
    noisy = rate.has_few_labels(subject.config.record.terrain, batches_per_step)
    falls_late = isinstance(optimizer, WhitenedAdam) and not noisy
    share = partial(rate.whitened_schedule if falls_late else rate.schedule, steps=steps)
    return [partial(share, behind_a_head=behind) for behind in groups_behind_a_head(optimizer, subject)]


def groups_behind_a_head(optimizer: Any, subject: Subject) -> list[bool]:
    terrain = subject.config.record.terrain
    has_head = bool(terrain and terrain.feature_steepness)
    return [has_head and kind == "factors" for kind in _kinds(optimizer, subject)]


def _kinds(optimizer: Any, subject: Subject) -> list[str]:
    """Of each group, by the fields of `Trained`. A stock optimizer's groups mix them, and count as others."""
    factors, head, others = map(set, trained_parameters(subject))

    def kind(members: list[Tensor]) -> str:
        if not (head or others) or factors.issuperset(members):  # DeepSpeed's groups hold flat copies
            return "factors"
        return "head" if head.issuperset(members) else "others"

    return [kind(group["params"]) for group in optimizer.param_groups]


class Trained(NamedTuple):
    """Each kind has a rate of its own."""

    factors: list[Tensor]
    head: list[Tensor]
    others: list[Tensor]


def trained_parameters(subject: Subject) -> Trained:
    factors = {target.parameter(side) for target in subject.targets for side in SIDES}
    head = {parameter for layer in _whitened_head(subject) for parameter in layer.base.parameters()}
    trained = Trained([], [], [])
    for p in subject.runner.parameters():
        if p.requires_grad:
            (trained.factors if p in factors else trained.head if p in head else trained.others).append(p)
    return trained


def _whitened_head(subject: Subject) -> list[HeadLayer]:
    # A model from Trainer's `model_init` gets the whitened optimizer before it has a record.
    record = getattr(subject.config, "record", None)
    whitens = record is None or RECIPES[record.recipe].whitens_head
    return find_head(subject.base_model, subject.adapter) if whitens else []


def check_has_whitening(subject: Subject) -> None:
    if not subject.config.whitening:
        raise LoraGAError(
            "The checkpoint had no loraga.tensors, which holds the whitening. Restore that file, or train on "
            "with a stock optimizer."
        )


def coordinates(subject: Subject) -> dict[Tensor, Coordinates]:
    whitening = subject.config.whitening
    found: dict[Tensor, Coordinates] = {
        target.parameter(side): _coordinates(whitening, target, side)
        for target in subject.targets
        for side in SIDES
    }
    for layer in _whitened_head(subject):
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
    basis, shrink = (torch.stack([part] * target.layout.blocks) for part in Whitener.identity(length))
    return Whitener(basis.half(), shrink)


def _check_number(name: str, value: Any, kind: type, least: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value < math.inf:  # type: ignore[operator]
        what = "a whole number" if kind is Integral else "a number"
        raise LoraGAError(f"{name} must be {what}, {least:g} or more, not {value!r}.")
