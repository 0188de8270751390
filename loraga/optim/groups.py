"""The kinds of parameter that train, and the rate and the schedule that each group of an optimizer gets."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from loraga.maths.halves import SIDES
from loraga.model.heads import HeadLayer, find_head
from loraga.model.subject import Subject
from loraga.optim import rate, rise, shares, timing
from loraga.optim.adam import WhitenedAdam
from loraga.optim.whitened_rates import WhitenedRates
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

    def __init__(self, optimizer: Any, subject: Subject, steps: int, batches_per_step: float) -> None:
        record = subject.config.record
        self._steps, self._batches_per_step, self._terrain = steps, batches_per_step, record.terrain
        self._is_whitened = isinstance(optimizer, WhitenedAdam)
        self._kinds = _kinds(optimizer, subject)
        pairs = zip(optimizer.param_groups, self._kinds, strict=True)
        self._of_factors = [group for group, kind in pairs if kind == "factors"]
        can_choose = self._is_whitened and record.report and record.terrain and record.terrain.steepness
        self._rates = WhitenedRates(subject, steps, batches_per_step) if can_choose else None
        has_head = bool(self._terrain and self._terrain.feature_steepness)
        has_a_new_head = has_head and not (self._rates and self._rates.has_a_trained_head)
        self._behind_a_head = [has_a_new_head and kind == "factors" for kind in self._kinds]

    def peaks(self, peak: float) -> list[float]:
        """Where the factors' chosen one is `peak`."""
        by_kind = {"factors": peak, "head": self._rates and self._rates.of_head}
        return [by_kind.get(kind) or rate.for_other_parameters(peak) for kind in self._kinds]

    def allow_rise(self, peak: float) -> None:
        if self._rates:
            for group in self._of_factors:
                rise.allow(group, self._rates.rise_limits(peak))

    def set_pace(self, peak: float) -> None:
        if self._rates:
            for group in self._of_factors:
                group["pace"] = self._rates.pace(peak)

    def schedules(self) -> list[Share]:
        falls_late = self._is_whitened and not shares.has_few_labels(self._terrain, self._batches_per_step)
        share = partial(timing.whitened_schedule if falls_late else timing.schedule, steps=self._steps)
        return [partial(share, behind_a_head=behind) for behind in self._behind_a_head]

    def held_back_for_a_head(self, schedules: list[Share]) -> list[Share]:
        """The user's schedules, with the warm-up that a chosen rate needs."""
        return [
            partial(timing.held_back_for_a_head, share, steps=self._steps) if behind else share
            for share, behind in zip(schedules, self._behind_a_head, strict=True)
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
