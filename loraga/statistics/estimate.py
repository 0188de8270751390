"""Batches in, and every matrix's gradient out, summed over all ranks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from loraga.distributed.reduce import reduce_to
from loraga.distributed.sharding import start_fsdp, stop_fsdp
from loraga.distributed.team import Team
from loraga.errors import LoraGAError, listed, warn
from loraga.model.snapshot import own_random_state, restored
from loraga.model.subject import Subject
from loraga.model.topology import WHOLE, Topology
from loraga.settings import Settings
from loraga.statistics.batches import LossFn
from loraga.statistics.passes import Passes
from loraga.statistics.sums import GradientSums, MatrixSum


@dataclass
class Estimate:
    matrices: list[MatrixSum]  # each is held by one rank only, its `owner`
    to_mean: float  # times a sum gives the mean gradient
    batches_used: int
    batches_skipped: int
    state_bytes: Counter[torch.device]


def estimate(
    subject: Subject,
    dataloader: Iterable[Any],
    loss_fn: LossFn,
    settings: Settings,
    topology: Topology,
    team: Team,
) -> Estimate:
    """Leaves the model as it was."""
    model = subject.runner
    sums = GradientSums(subject.targets, settings, topology)
    passes = Passes(subject, loss_fn, sums, topology, team)
    # Ranks that share batches must share dropout masks. The others must not shuffle alike.
    seed = settings.seed + min(topology.same_data)
    start_fsdp(model)
    with restored(model), own_random_state(model, seed), torch.enable_grad():
        try:
            passes.run(dataloader, settings.iters, settings.progress and team.rank == 0)
        finally:
            stop_fsdp(model)

    if broken := sums.not_finite():
        raise LoraGAError(
            f"The gradient is not finite in {listed(broken, 3)}. Check the data and the loss; if the model "
            "is in fp16, try bf16 or fp32."
        )
    used, skipped = map(sum, zip(*team.share([passes.used, passes.skipped]), strict=True))
    if not used:
        raise LoraGAError(
            f"None of the {skipped} batches has a supervised token: every label is -100. Check the masking "
            "and the maximum length."
            if skipped
            else "The dataloader is empty. Pass one that yields at least one batch."
        )
    if (read := passes.used + passes.skipped) < settings.iters:
        warn(f"The dataloader ended after {read} batches, short of iters={settings.iters}; using those.")

    state_bytes, copies = sums.bytes_by_device(), len(topology.same_data)
    if team.size > 1:
        _add_up_ranks(sums.matrices, copies, team)
    return Estimate(sums.matrices, 1 / used, used // copies, skipped // copies, state_bytes)


def _add_up_ranks(matrices: list[MatrixSum], copies: int, team: Team) -> None:
    for number, matrix in enumerate(matrices):
        # A tensor-parallel group counts each batch `copies` times. If each rank saw the whole gradient it
        # is in the sum as often; if each saw a block, it is there once.
        estimator, target = matrix.estimator, matrix.target
        factor = 1 if matrix.block == (WHOLE, WHOLE) else copies
        estimator.state = estimator.as_block_of(target.d_out, target.d_in, matrix.block, factor)
        matrix.owner = number % team.size  # so that the SVDs are shared out
        reduce_to(matrix.owner, estimator, team)
