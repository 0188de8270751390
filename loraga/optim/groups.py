"""The kinds of parameter that train, and the rate and the schedule that each group of an optimizer gets."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from loraga.maths.halves import SIDES
from loraga.model.heads import HeadLayer, find_head
from loraga.model.subject import Subject
from loraga.optim import rate, rise, timing
from loraga.optim.adam import WhitenedAdam
from loraga.recipes import RECIPES

Share = Callable[[int], float]  # of the peak rate, at a step


class Trained(NamedTuple):
    """Each kind has a rate of its own."""

    factors: list[Tensor]
    head: list[Tensor]
    others: list[Tensor]


def trained_parameters(subject: Subject) -> Trained:
    factors = {target.parameter(side) for target in subject.targets for side in SIDES}
    head = {parameter for layer in whitened_head(subject) for parameter in layer.base.parameters()}
    trained = Trained([], [], [])
    for p in subject.runner.parameters():
        if p.requires_grad:
            (trained.factors if p in factors else trained.head if p in head else trained.others).append(p)
    return trained


def whitened_head(subject: Subject) -> list[HeadLayer]:
    # A model from Trainer's `model_init` gets the whitened optimizer before it has a record.
    record = getattr(subject.config, "record", None)
    whitens = record is None or RECIPES[record.recipe].whitens_head
    return find_head(subject.base_model, subject.adapter) if whitens else []


class Groups:
    """An optimizer's groups, over one run. Each list that comes back has an entry for each group."""

    def __init__(self, optimizer: Any, subject: Subject, steps: int, batches_per_step: float | None) -> None:
        self._optimizer, self._subject = optimizer, subject
        self._steps, self._batches_per_step = steps, batches_per_step
        self._is_whitened = isinstance(optimizer, WhitenedAdam)
        self._kinds = _kinds(optimizer, subject)
        self._terrain = subject.config.record.terrain
        has_head = bool(self._terrain and self._terrain.feature_steepness)
        self._behind_a_head = [has_head and kind == "factors" for kind in self._kinds]

    def peaks(self, peak: float) -> list[float]:
        """Where the factors' chosen one is `peak`."""
        by_kind = {"factors": peak}
        if self._is_whitened:
            by_kind["head"] = rate.for_head(self._subject, peak, self._steps, self._batches_per_step)
        return [by_kind.get(kind, rate.for_other_parameters(peak)) for kind in self._kinds]

    def allow_rise(self, peak: float) -> None:
        for group, kind in zip(self._optimizer.param_groups, self._kinds, strict=True):
            if self._is_whitened and kind == "factors":
                rise.allow(group, rate.most_rise(self._subject, peak))

    def set_pace(self, peak: float) -> None:
        for group, kind in zip(self._optimizer.param_groups, self._kinds, strict=True):
            if self._is_whitened and kind == "factors":
                group["pace"] = rate.pace_of_a(self._subject, peak, self._steps, self._batches_per_step)

    def schedules(self) -> list[Share]:
        falls_late = self._is_whitened and not rate.has_few_labels(self._terrain, self._batches_per_step)
        share = partial(timing.whitened_schedule if falls_late else timing.schedule, steps=self._steps)
        return [partial(share, behind_a_head=behind) for behind in self._behind_a_head]

    def held_back_for_a_head(self, shares: list[Share]) -> list[Share]:
        """The user's schedules, with the warm-up that a chosen rate needs."""
        return [
            partial(timing.held_back_for_a_head, share, steps=self._steps) if behind else share
            for share, behind in zip(shares, self._behind_a_head, strict=True)
        ]


def _kinds(optimizer: Any, subject: Subject) -> list[str]:
    """By the fields of `Trained`. A stock optimizer's groups mix them, and count as others."""
    factors, head, others = map(set, trained_parameters(subject))
    # DeepSpeed's groups hold flat copies.
    are_hidden = all(factors.isdisjoint(group["params"]) for group in optimizer.param_groups)

    def kind(members: list[Tensor]) -> str:
        if factors.issuperset(members) or (are_hidden and not (head or others)):
            return "factors"
        return "head" if head.issuperset(members) else "others"

    return [kind(group["params"]) for group in optimizer.param_groups]
