"""The forward and backward passes that feed the gradient sums."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from tqdm.auto import tqdm

from loraga.distributed.sharding import compute_device, local, whole
from loraga.distributed.team import Team
from loraga.errors import LoraGAError
from loraga.model.snapshot import full_precision
from loraga.model.subject import Subject
from loraga.model.targets import Target
from loraga.model.topology import Topology
from loraga.statistics.batches import (
    DEFAULT_LOSS,
    LossFn,
    TokenMean,
    checked_loss,
    first_batches,
    has_no_supervised_token,
    moved,
    supervised_tokens,
)
from loraga.statistics.counting import Counts
from loraga.statistics.leaves import gradients_kept
from loraga.statistics.loss_scale import LossScale
from loraga.statistics.sliced_loss import sliced_loss
from loraga.statistics.sums import Sums
from loraga.statistics.taps import Taps

_END = object()


def progress_bar(label: str, total: int, shown: bool) -> tqdm:
    return tqdm(desc=f"loraga: {label}", total=total, disable=not shown, delay=2, leave=False)


@dataclass
class Tally:
    used: int = 0
    skipped: int = 0
    weight: float = 0  # of the batches that were used: their supervised tokens, or else one each
    rows: float = 0  # tokens or patches, at the layer that saw the most, without padding
    labels: float = 0  # supervised tokens; failing that, those that a head implies, or else `rows`
    loss: float = 0  # summed by those weights
    negative: int = 0  # batches whose loss is below zero


class Passes:
    def __init__(self, subject: Subject, loss_fn: LossFn, sums: Sums, topology: Topology, team: Team) -> None:
        self._model, self._loss_fn, self._sums = subject.runner, loss_fn, sums
        self._device = compute_device(next(subject.runner.parameters()))
        self._devices = {target.device for target in subject.targets}
        self._taps = Taps(subject, self._receive, sums.head)
        # Unsharded ranks run freely, and meet only at the end.
        self._in_step = team if topology.lockstep else Team()
        self._same_data = topology.same_data if topology.lockstep else [0]
        self._scale = LossScale()
        self._weight = 1.0  # of the batch in hand, in units
        self.unit = 0  # the first batch's weight, so that batches of one size are not rescaled at all
        self._counts = Counts(subject)
        self._peaks: list[Tensor] | None = None  # a list while a pass is only looked at, not added
        self.tally = Tally()

    def run(self, dataloader: Iterable[Any], iters: int, batch_done: Callable[[], Any]) -> None:
        with (
            self._taps.attached(),
            self._counts.watching(),
            sliced_loss(self._model),
            first_batches(dataloader, iters) as batches,
        ):
            batch = _END
            while True:
                fetched = next(batches, _END)
                if not any(self._in_step.share(fetched is not _END)):
                    return
                if fetched is not _END:
                    batch = fetched
                elif batch is _END:
                    raise LoraGAError("This rank's dataloader is empty. A sharded model needs data on all.")
                # A rank that has run out repeats its last batch, uncounted, to serve the collectives.
                self._step(batch, counts=fetched is not _END)
                batch_done()

    def _step(self, batch: Any, counts: bool) -> None:
        supervised = supervised_tokens(self._model, batch)
        weight = (isinstance(self._loss_fn, TokenMean) and supervised) or 1
        self._weight = weight / (self.unit or weight)
        loss = self._forward(batch)
        value = float(whole(loss.detach()))
        self._check_same_data(value)
        unlabelled = has_no_supervised_token(batch)
        if self._taps.saw_fp16:
            losses = self._in_step.share(math.nan if unlabelled else value * self._weight)
            loss = loss if self._scale.suits(losses) else self._rescaled(loss, batch)
        if counts and math.isfinite(value) and not (unlabelled and value == 0):
            self._backward(loss)
            with full_precision(self._devices):
                self._sums.settle()
            self.unit = self.unit or weight
            self.tally.used += 1
            self.tally.weight += weight
            self.tally.loss += weight * value
            self.tally.negative += value < 0
            rows, labels = self._counts.tokens_and_labels(batch, supervised)
            self.tally.rows += rows
            self.tally.labels += labels
            return
        peak = self._look(loss)
        # A mean over no token is NaN. Its gradient is zero, which tells it from a real blow-up.
        if counts and not (unlabelled or peak == 0):
            raise LoraGAError(
                f"The loss of batch {self.tally.used + self.tally.skipped + 1} is {value}, so its "
                "gradient is not finite. Check that batch; if the model is in fp16, try bf16 or fp32."
            )
        self.tally.skipped += counts

    def _forward(self, batch: Any) -> Tensor:
        self._taps.freeze()
        self._counts.clear()
        # Each pass gets a mapping of its own, since a loss_fn may pop its labels.
        return checked_loss(self._loss_fn(self._model, moved(batch, self._device)))

    def _backward(self, loss: Tensor) -> None:
        self._taps.freeze()
        if loss.requires_grad:  # not so if this batch took a path without any target
            scaled = loss.float() * (self._scale.value * self._weight)
            with nullcontext() if self._loss_fn is DEFAULT_LOSS else gradients_kept(scaled):
                scaled.backward()

    def _look(self, loss: Tensor) -> float:
        """The largest entry of any layer's output gradient, or inf if one is not finite."""
        self._peaks = []
        self._backward(loss)
        peaks, self._peaks = [float(peak) for peak in self._peaks], None
        return max(peaks, default=0.0) if all(map(math.isfinite, peaks)) else math.inf

    def _receive(self, target: Target, x: Tensor, dy: Tensor) -> None:
        if self._peaks is None:
            self._counts.note_gradient(target, x, dy)
            self._sums.add(target, x, dy, self._scale.value)
        elif dy.numel():
            self._peaks.append(local(dy).abs().max())

    def _rescaled(self, loss: Tensor, batch: Any) -> Tensor:
        """The loss anew, after trial passes that find its scale."""

        def peaks(is_first: bool) -> list[float]:
            return self._in_step.share(self._look(loss if is_first else self._forward(batch)))

        self._scale.find(peaks)
        return self._forward(batch)

    def _check_same_data(self, loss: float) -> None:
        losses = self._in_step.share(loss)
        if math.isfinite(loss) and not all(
            math.isclose(losses[i], loss, rel_tol=1e-3) for i in self._same_data
        ):
            raise LoraGAError(
                "The ranks of one tensor-parallel group have different losses, so they were given different "
                "batches. Shard the data over the data-parallel axis only."
            )
