"""From a model and batches to a plan: every layer's factors. The model is left as it was."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from loraga.adapter.install import Plan
from loraga.adapter.start import Start
from loraga.adapter.whitening import Whitening
from loraga.checkpoint.record import Terrain
from loraga.distributed.team import Team, processes
from loraga.errors import LoraGAError, listed, warn
from loraga.maths.whitening import Whitener
from loraga.model.heads import HeadLayer, count_below_the_head, find_head
from loraga.model.new_modules import unsaved_new_layers
from loraga.model.snapshot import full_precision
from loraga.model.subject import Subject
from loraga.model.targets import Target
from loraga.model.topology import Topology
from loraga.planning import memory, preflight
from loraga.planning.factors import FactorsByBlock, all_factors, descent, feature_steepness, steepness
from loraga.planning.head import whiten_head
from loraga.planning.scaling import fit_to_scaling
from loraga.recipes import RECIPES
from loraga.recipes.recipe import Factors, gradient_rank
from loraga.reporting import NO_GRADIENT, LayerReport, Report
from loraga.settings import Settings
from loraga.statistics.batches import DEFAULT_LOSS, LossFn, batch_size_of
from loraga.statistics.estimate import estimate

MOST_REPORTED_VALUES = 64


def make_plan(
    subject: Subject, dataloader: Iterable[Any], loss_fn: LossFn | None, settings: Settings, team: Team
) -> Plan:
    started = time.perf_counter()
    if loss_fn is not None and not callable(loss_fn):
        raise LoraGAError(f"loss_fn must be a function of (model, batch), not {type(loss_fn).__name__}.")
    preflight.check_fresh(subject)
    preflight.check_can_run(subject)
    preflight.check_offset(subject, settings)
    preflight.check_the_processes_have_met(settings)
    topology = preflight.read_topology(subject, settings, team)
    settings = replace(settings, seed=team.share(settings.seed)[0])
    unestimated = {t: reason for t in subject.targets if (reason := _why_not_estimated(t, settings))}
    if settings.strict:
        _announce_fallbacks([(target.name, reason) for target, reason in unestimated.items()], strict=True)
    shapes = {target: topology.local_shape(target) for target in subject.targets if target not in unestimated}
    memory.check_exact_fits(shapes, settings)
    team.share()  # the next steps may have collectives of the model's own

    with memory.explaining_out_of_memory(settings), memory.PeakMeter(subject.runner) as meter:
        record = preflight.new_record(subject, settings, team)
        layers_to_read = [*shapes, *_head_to_whiten(subject, settings, topology)]
        sums = estimate(
            subject, layers_to_read, dataloader, loss_fn or DEFAULT_LOSS, settings, topology, team
        )
        with full_precision(target.device for target in subject.targets):
            factors = all_factors(subject.targets, record.fingerprint, sums, settings, team)
            start_size = fit_to_scaling(factors, subject, RECIPES[settings.recipe])
            whitening = Whitening()
            head = whiten_head(sums.head, whitening, team)

    layers = [_describe(target, index, found, settings) for (target, index), found in factors.items()]
    if shapes and all(layer.init == "plain" for layer in layers):
        raise LoraGAError(
            "No targeted layer got a gradient. Check that the loss depends on target_modules and is not "
            "detached, and that a new head's weights are not zero. A new ControlNet's last layers are: give "
            "them small random weights. Reentrant gradient checkpointing also needs inputs that require a "
            "gradient. In GRPO some group's rewards must differ: raise iters."
        )
    _announce_fallbacks([(layer.name, layer.reason) for layer in layers if layer.reason], settings.strict)
    preflight.warn_of_unsaved_parameters(subject, sums.training_norms)
    record.unsaved = unsaved_new_layers(subject.base_model)
    tally, seconds = sums.tally, time.perf_counter() - started
    record.report = Report(layers, tally.used, tally.skipped, seconds, meter.report(sums.state_bytes))
    record.terrain = Terrain(
        steepness=steepness(factors, record.fingerprint, RECIPES[settings.recipe]),
        tokens=tally.rows / tally.used,
        ranks=team.size // len(topology.same_data),
        labels=tally.labels / tally.used,
        head_steepness=head.steepness,
        head_alignment=head.alignment,
        feature_steepness=feature_steepness(factors, head.sensitivity),
        start_size=start_size,
        descent=descent(factors, tally),
        batch_size=batch_size_of(dataloader),
        processes=processes(),
        training_norms=count_below_the_head(sums.training_norms, subject.base_model, subject.adapter),
    )
    starts = {target.name: _take_start(target, factors, whitening) for target in subject.targets}
    return Plan(starts, record, whitening)


def _head_to_whiten(subject: Subject, settings: Settings, topology: Topology) -> list[HeadLayer]:
    layers = find_head(subject.base_model, subject.adapter) if RECIPES[settings.recipe].whitens_head else []
    return [] if any(topology.is_tensor_parallel(layer.weight) for layer in layers) else layers


def _needed(settings: Settings) -> str:
    return "2r" if RECIPES[settings.recipe].has_offset else "r"


def _why_not_estimated(target: Target, settings: Settings) -> str | None:
    """The reason for a plain init that is known before any batch has run."""
    directions = RECIPES[settings.recipe].directions(target.rank)
    if not target.why_unsupported and directions > min(target.d_out, target.d_in):
        return (
            f"too narrow: {_needed(settings)} = {directions} exceeds a side of {target.d_out}x{target.d_in}"
        )
    return target.why_unsupported


def _describe(target: Target, index: int, factors: Factors, settings: Settings) -> LayerReport:
    rank = gradient_rank(factors.singular_values)
    init, reason = settings.recipe, None
    if rank == 0:
        init, reason = "plain", _why_not_estimated(target, settings) or NO_GRADIENT
    elif rank < RECIPES[settings.recipe].directions(target.rank):
        init, reason = "padded", f"the gradient's rank is below {_needed(settings)}"
    values = factors.singular_values[: min(rank, MOST_REPORTED_VALUES)].tolist()
    return LayerReport(
        target.block_name(index), target.rank, init, reason, [float(f"{v:.7g}") for v in values]
    )


def _announce_fallbacks(fallbacks: list[tuple[str, str]], strict: bool) -> None:
    by_reason = defaultdict(list)
    for name, reason in fallbacks:
        by_reason[reason].append(name)
    if not by_reason:
        return
    which = "; ".join(f"{listed(names)} ({reason})" for reason, names in by_reason.items())
    if strict:
        raise LoraGAError(
            f"strict=True, and these layers would get a fallback init: {which}. Use more data, a lower rank "
            "or other target_modules, or allow it with strict=False."
        )
    warn(f"These layers get a trainable fallback init: {which}. loraga.report(model) lists them all.")


def _take_start(target: Target, factors: FactorsByBlock, whitening: Whitening) -> Start:
    blocks = [factors.pop((target, index)) for index in range(target.layout.blocks)]
    for side in blocks[0].whiteners:
        parts = zip(*(block.whiteners[side] for block in blocks), strict=True)
        whitening.put(target, side, Whitener(*map(torch.stack, parts)))
    return Start(
        {"A": torch.stack([block.a for block in blocks]), "B": torch.stack([block.b for block in blocks])},
        torch.stack([block.singular_values[0] > 0 for block in blocks]),
    )
