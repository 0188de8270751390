"""Batches in, and every matrix's sums out, added up over all ranks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

import torch

from loraga.distributed.reduce import reduce_to
from loraga.distributed.sharding import start_fsdp, stop_fsdp
from loraga.distributed.team import Team
from loraga.errors import LoraGAError, listed, warn
from loraga.maths.sketches import random_basis
from loraga.model.norms import in_training_mode
from loraga.model.snapshot import own_random_state, restored
from loraga.model.subject import Subject
from loraga.model.targets import Target
from loraga.model.topology import WHOLE, Topology
from loraga.settings import Settings
from loraga.statistics.batches import LossFn, length_of
from loraga.statistics.passes import Passes, Tally, progress_bar
from loraga.statistics.sums import MatrixSums, Sums


@dataclass
class Estimate:
    matrices: list[MatrixSums]  # each is held by one rank only, its `owner`
    head: list[MatrixSums]
    tally: Tally  # of all ranks' batches, each counted once; its weight is in the sums' unit
    state_bytes: Counter[torch.device]
    training_norms: set[torch.nn.Module]  # after the last pass, since a loss may set their mode itself


def estimate(
    subject: Subject,
    targets: Iterable[Target],
    dataloader: Iterable[Any],
    loss_fn: LossFn,
    settings: Settings,
    topology: Topology,
    team: Team,
) -> Estimate:
    """Leaves the model as it was."""
    model = subject.runner
    # Ranks that share batches must share dropout masks. The others must not shuffle alike.
    seed = settings.seed + min(topology.same_data)
    start_fsdp(model)
    with restored(model), own_random_state(model, seed), torch.enable_grad():
        sure_batches = min(settings.iters, length_of(dataloader))  # a packing sampler shuffles to tell
        sums = Sums(targets, settings, topology, sure_batches)
        passes = Passes(subject, loss_fn, sums, topology, team)
        shown = settings.progress and team.rank == 0
        try:
            with progress_bar("gradient", sure_batches or settings.iters, shown) as bar:
                passes.run(dataloader, settings.iters, bar.update)
            training_norms = in_training_mode(model)
        finally:
            stop_fsdp(model)
            random_basis.cache_clear()

    if broken := sums.not_finite():
        raise LoraGAError(
            f"The gradient is not finite in {listed(broken, 3)}. Check the data and the loss; if the model "
            "is in fp16, try bf16 or fp32."
        )
    copies = len(topology.same_data)
    total = Tally(*map(sum, zip(*team.share(astuple(passes.tally)), strict=True)))
    if not total.used:
        raise LoraGAError(
            f"None of the {total.skipped} batches has a supervised token: every label is -100. Check the "
            "masking and the maximum length."
            if total.skipped
            else "The dataloader is empty. Pass one that yields at least one batch."
        )
    if (read := passes.tally.used + passes.tally.skipped) < settings.iters:
        warn(f"The dataloader ended after {read} batches, short of iters={settings.iters}; using those.")

    state_bytes = sums.bytes_by_device()
    unit = max(team.share(passes.unit))
    if team.size > 1:
        _add_up_ranks(sums.matrices, passes.unit / unit, copies, team)
    tally = Tally(
        used=total.used // copies,
        skipped=total.skipped // copies,
        weight=total.weight / unit / copies,
        rows=total.rows / copies,
        labels=total.labels / copies,
        loss=total.loss / unit / copies,
        negative=total.negative // copies,
    )
    head = [matrix for matrix in sums.matrices if matrix.target in sums.head]
    others = [matrix for matrix in sums.matrices if matrix not in head]
    return Estimate(others, head, tally, state_bytes, training_norms)


def _add_up_ranks(matrices: list[MatrixSums], to_common_unit: float, copies: int, team: Team) -> None:
    for number, matrix in enumerate(matrices):
        # The `copies` ranks of a tensor-parallel group share each batch. If each saw the whole gradient it
        # would be in the sum as often; if each saw a block, it is there once.
        share = 1 / copies if matrix.block == (WHOLE, WHOLE) else 1
        matrix.owner = number % team.size  # so that the SVDs are shared out
        for sketch in matrix.sketches.values():
            factor = share * to_common_unit**sketch.degree
            sketch.state = sketch.as_block_of(matrix.target.d_out, matrix.target.d_in, matrix.block, factor)
            reduce_to(matrix.owner, sketch, team)
