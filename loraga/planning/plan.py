"""From a model and batches to a plan: every layer's factors. The model is left as it was."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from loraga.adapter.install import Plan
from loraga.adapter.split.layers import Start
from loraga.distributed.reduce import broadcast_factors
from loraga.distributed.team import Team
from loraga.errors import LoraGAError, listed, warn
from loraga.maths.factors import Factors, gain, gradient_rank, lora_ga_factors, plain_factors, weight_gain
from loraga.model import weights
from loraga.model.subject import Subject
from loraga.model.targets import Kind, Target
from loraga.planning import memory, preflight
from loraga.reporting import LayerReport, Report
from loraga.settings import Settings
from loraga.statistics.batches import LossFn, default_loss
from loraga.statistics.estimate import Estimate, estimate
from loraga.statistics.passes import progress_bar
from loraga.statistics.sums import MatrixSum, why_not_estimated

MOST_REPORTED_VALUES = 64
FactorsByBlock = dict[tuple[Target, int], Factors]


def make_plan(
    subject: Subject, dataloader: Iterable[Any], loss_fn: LossFn | None, settings: Settings, team: Team
) -> Plan:
    started = time.perf_counter()
    if loss_fn is not None and not callable(loss_fn):
        raise LoraGAError(f"loss_fn must be a function of (model, batch), not {type(loss_fn).__name__}.")
    preflight.check_fresh(subject)
    preflight.check_can_run(subject)
    preflight.check_offset(subject, settings)
    topology = preflight.read_topology(subject, settings, team)
    settings = replace(settings, seed=team.share(settings.seed)[0])
    unestimated = {target: reason for target in subject.targets if (reason := why_not_estimated(target))}
    if settings.strict:
        _announce_fallbacks([(target.name, reason) for target, reason in unestimated.items()], strict=True)
    shapes = {target: topology.local_shape(target) for target in subject.targets if target not in unestimated}
    memory.check_exact_fits(shapes, settings)
    team.share()  # the next steps may have collectives of the model's own

    with memory.explaining_out_of_memory(settings), memory.PeakMeter(subject.runner) as meter:
        record = preflight.new_record(subject, settings, team)
        gradients = estimate(subject, dataloader, loss_fn or default_loss, settings, topology, team)
        with torch.autocast(next(iter(subject.targets)).parameter("A").device.type, enabled=False):
            factors = _all_factors(subject.targets, gradients, settings, team)

    layers = [_describe(target, index, found) for (target, index), found in factors.items()]
    if shapes and all(layer.init == "plain" for layer in layers):
        raise LoraGAError(
            "No targeted layer got a gradient. Check that the loss depends on target_modules and is not "
            "detached; reentrant gradient checkpointing also needs inputs that require a gradient."
        )
    _announce_fallbacks([(layer.name, layer.reason) for layer in layers if layer.reason], settings.strict)
    preflight.warn_of_unsaved_parameters(subject)
    record.report = Report(
        layers,
        gradients.batches_used,
        gradients.batches_skipped,
        time.perf_counter() - started,
        meter.report(gradients.state_bytes),
    )
    return Plan({target.name: _take_start(target, factors) for target in subject.targets}, record)


def _all_factors(
    targets: list[Target], gradients: Estimate, settings: Settings, team: Team
) -> FactorsByBlock:
    blocks = [(target, index) for target in targets for index in range(target.layout.blocks)]
    numbers = {block: number for number, block in enumerate(blocks)}

    def generator(target: Target, index: int) -> torch.Generator:
        return torch.Generator().manual_seed((settings.seed * len(blocks) + numbers[target, index]) % 2**63)

    def plain(target: Target, index: int) -> Factors:
        lookup = target.kind is Kind.EMBEDDING
        return plain_factors(target.d_out, target.d_in, target.rank, generator(target, index), lookup=lookup)

    norms = _norms(gradients.matrices, settings, team)
    found: FactorsByBlock = {}
    ours = [matrix for matrix in gradients.matrices if matrix.owner == team.rank]
    with progress_bar("SVD", len(ours), settings.progress and team.rank == 0) as bar:
        for matrix in ours:
            target, block = matrix.target, (matrix.target, matrix.index)
            if any(tensor.any() for tensor in matrix.estimator.state[-1:]):
                factors = lora_ga_factors(
                    matrix.estimator.spectrum(target.parameter("A").device),
                    rank=target.rank,
                    direction=settings.direction,
                    norm=norms[block],
                    generator=generator(*block),
                )
                mean_values = factors.singular_values * gradients.to_mean
                found[block] = Factors(factors.a.cpu(), factors.b.cpu(), mean_values.cpu())
            else:
                found[block] = plain(*block)
            matrix.estimator.state = []
            bar.update()

    if team.size > 1:
        team.share()
        for matrix in gradients.matrices:
            target, block = matrix.target, (matrix.target, matrix.index)
            shape = target.d_out, target.d_in, target.rank
            found[block] = broadcast_factors(found.get(block), shape, matrix.owner, team)
    return {block: found.get(block) or plain(*block) for block in blocks}


def _norms(matrices: list[MatrixSum], settings: Settings, team: Team) -> dict[tuple[Target, int], float]:
    norms = {}
    for matrix in matrices:
        target = matrix.target
        if settings.scale != "weightS":
            norm = gain(settings.scale, d_out=target.d_out, gamma=settings.gamma, scaling=target.scaling)
        else:
            if matrix.index == 0:  # on every rank: reading a sharded weight is a collective
                dense = weights.dense_blocks(target)
            if matrix.owner != team.rank:
                continue
            norm = weight_gain(dense[matrix.index], rank=target.rank, scaling=target.scaling)
            if norm == 0:
                raise LoraGAError(f'{matrix.name} is zero, so scale="weightS" is too. Use scale="stable".')
        norms[target, matrix.index] = norm
    return norms


def _describe(target: Target, index: int, factors: Factors) -> LayerReport:
    rank = gradient_rank(factors.singular_values)
    init, reason = "lora-ga", None
    if rank == 0:
        init, reason = "plain", why_not_estimated(target) or "no gradient"
    elif rank < 2 * target.rank:
        init, reason = "padded", "the gradient's rank is below 2r"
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


def _take_start(target: Target, factors: FactorsByBlock) -> Start:
    blocks = [factors.pop((target, index)) for index in range(target.layout.blocks)]
    return Start(
        {"A": torch.stack([block.a for block in blocks]), "B": torch.stack([block.b for block in blocks])},
        torch.stack([block.singular_values[0] > 0 for block in blocks]),
    )
