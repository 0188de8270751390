"""The forward and backward passes that feed the gradient sums."""

import math
from collections.abc import Iterable, Sized
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from loraga.distributed.sharding import local, whole
from loraga.distributed.team import Team
from loraga.errors import LoraGAError
from loraga.model.subject import Subject
from loraga.model.targets import Target
from loraga.model.topology import Topology
from loraga.statistics.batches import LossFn, checked_loss, first_batches, has_no_supervised_token, moved
from loraga.statistics.sums import GradientSums
from loraga.statistics.taps import Taps

# In fp16 the loss is scaled to this much below the first overflow, to leave room for later batches.
FP16_HEADROOM = 32
_END = object()


def progress_bar(label: str, total: int, shown: bool) -> tqdm:
    return tqdm(desc=f"LoRA-GA {label}", total=total, disable=not shown, delay=2, leave=False)


class Passes:
    def __init__(
        self, subject: Subject, loss_fn: LossFn, sums: GradientSums, topology: Topology, team: Team
    ) -> None:
        self._model, self._loss_fn, self._sums = subject.runner, loss_fn, sums
        self._device = input_device(subject.runner)
        self._taps = Taps(subject, self._receive)
        # Unsharded ranks run freely, and meet only at the end.
        self._in_step = team if topology.lockstep else Team()
        self._same_data = topology.same_data if topology.lockstep else [0]
        self._loss_scale = 1.0
        self._calibrated = False
        self._peaks: list[Tensor] | None = None  # a list while a pass is only looked at, not added
        self.used = self.skipped = 0

    def run(self, dataloader: Iterable[Any], iters: int, show_progress: bool) -> None:
        total = min(iters, _length(dataloader))
        with (
            self._taps.attached(),
            first_batches(dataloader, iters) as batches,
            progress_bar("gradient", total, show_progress) as bar,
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
                bar.update()

    def _step(self, batch: Any, counts: bool) -> None:
        loss = self._forward(batch)
        value = float(whole(loss.detach()))
        self._check_same_data(value)
        if self._taps.saw_fp16 and not self._calibrated:
            self._calibrate(loss, value, batch)
            loss = self._forward(batch)
        unlabelled = has_no_supervised_token(batch)
        if counts and math.isfinite(value) and not (unlabelled and value == 0):
            self._backward(loss)
            self.used += 1
            return
        peak = self._look(loss)
        # A mean over no token is NaN. Its gradient is zero, which tells it from a real blow-up.
        if counts and not (unlabelled or peak == 0):
            raise LoraGAError(
                f"The loss of batch {self.used + self.skipped + 1} is {value}, so its gradient is not "
                "finite. Check that batch; if the model is in fp16, try bf16 or fp32."
            )
        self.skipped += counts

    def _forward(self, batch: Any) -> Tensor:
        self._taps.freeze()
        # Each pass gets a mapping of its own, since a loss_fn may pop its labels.
        return checked_loss(self._loss_fn(self._model, moved(batch, self._device)))

    def _backward(self, loss: Tensor) -> None:
        self._taps.freeze()
        if loss.requires_grad:  # not so if this batch took a path without any target
            (loss.float() * self._loss_scale).backward()

    def _look(self, loss: Tensor) -> float:
        """The largest entry of any layer's output gradient, or inf if one is not finite."""
        self._peaks = []
        self._backward(loss)
        peaks, self._peaks = [float(peak) for peak in self._peaks], None
        return max(peaks, default=0.0) if all(map(math.isfinite, peaks)) else math.inf

    def _receive(self, target: Target, x: Tensor, dy: Tensor) -> None:
        if self._peaks is None:
            self._sums.add(target, x, dy, self._loss_scale)
        elif dy.numel():
            self._peaks.append(local(dy).abs().max())

    def _calibrate(self, loss: Tensor, value: float, batch: Any) -> None:
        """Find a loss scale at which fp16 gradients neither vanish nor overflow."""
        exponent = math.frexp(value)[1]  # so the result does not depend on the loss's own scale
        self._loss_scale = 2.0 ** (16 - max(self._in_step.share(exponent)))
        for _ in range(8):
            peaks = self._in_step.share(self._look(loss))
            if max(peaks) < math.inf:
                break
            self._loss_scale /= 16
            loss = self._forward(batch)
        self._loss_scale /= FP16_HEADROOM
        self._calibrated = all(0 < peak < math.inf for peak in peaks)

    def _check_same_data(self, loss: float) -> None:
        losses = self._in_step.share(loss)
        if math.isfinite(loss) and not all(
            math.isclose(losses[i], loss, rel_tol=1e-3) for i in self._same_data
        ):
            raise LoraGAError(
                "The ranks of one tensor-parallel group have different losses, so they were given different "
                "batches. Shard the data over the data-parallel axis only."
            )


def input_device(model: torch.nn.Module) -> torch.device:
    parameter = next(model.parameters())
    mesh = getattr(parameter, "device_mesh", None)  # FSDP may keep the shards themselves on the host
    return parameter.device if mesh is None else torch.device(mesh.device_type)


def _length(dataloader: Any) -> Any:
    try:
        return len(dataloader) if isinstance(dataloader, Sized) else math.inf
    except TypeError:  # a DataLoader over an iterable data set
        return math.inf
