"""Starts that loraga does not ship, built from its estimate of the gradient."""

import math
from collections.abc import Callable, Iterator
from statistics import mean
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor

from benchmarks.convergence.study import Run
from benchmarks.workloads import Batch
from loraga.distributed.team import Team
from loraga.gradient.batches import LossFn
from loraga.gradient.estimate import estimate
from loraga.gradient.sums import MatrixSum
from loraga.maths.factors import gain, lora_ga_factors
from loraga.maths.lowrank import Spectrum
from loraga.model.subject import Subject, open_subject
from loraga.preflight import read_topology
from loraga.settings import Settings

Batches = Iterator[Batch]
FIRST_BATCHES = 4


def lora_one(spectrum: Spectrum, rank: int, gamma: float) -> tuple[Tensor, Tensor]:
    """arXiv 2502.01235: the adapter starts as one step down the gradient."""
    u, s, v = spectrum.leading(rank)
    sizes = (s / s[0]).sqrt() / math.sqrt(gamma)
    return (v * sizes).T, -u * sizes


def mirrored(spectrum: Spectrum, rank: int, gamma: float) -> tuple[Tensor, Tensor]:
    """LoRA-GA at half the rank, with the offset's half trained too."""
    a, b = _lora_ga(spectrum, rank // 2, gamma)
    return torch.cat([a, a]), torch.cat([b, -b], 1)


def from_spectra(factors: Callable[[Spectrum, int, float], tuple[Tensor, Tensor]]) -> Callable[..., Any]:
    """A stock rank-r adapter, filled from the gradient's spectra."""

    def method(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
        subject = open_subject(model, LoraConfig(**run.lora), None)
        settings = Settings(seed=run.seed, progress=False, **run.init)
        for matrix in _sums(subject, batches, loss_fn, settings):
            _fill(matrix, *factors(_spectrum(matrix), matrix.target.rank, settings.gamma))
        return subject.peft_model

    return method


def auto_iters(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    """LoRA-GA on a number of batches that doubles, up to `iters`, until the directions have settled.

    They have once those from before a doubling take the share `settled` of the capture after it.
    """
    subject = open_subject(model, LoraConfig(**run.lora), None)

    def more(count: int) -> list[MatrixSum]:
        return _sums(subject, batches, loss_fn, Settings(iters=count, seed=run.seed, progress=False))

    matrices, count = more(FIRST_BATCHES), FIRST_BATCHES
    while 2 * count <= run.init["iters"]:
        shares = []
        for matrix, new in zip(matrices, more(count), strict=True):
            before = _spectrum(matrix)
            matrix.estimator.absorb(new.estimator.state)
            shares.append(kept_capture(before, _spectrum(matrix), matrix.target.rank))
        count *= 2
        print(f"At {count} batches, the first half's directions keep {mean(shares):.4f}", flush=True)
        if mean(shares) >= run.init["settled"]:
            break
    for matrix in matrices:
        a, b = _lora_ga(_spectrum(matrix), matrix.target.rank, Settings.gamma)
        _fill(matrix, a, b)
        matrix.target.weight.data -= matrix.target.scaling * b @ a
    return subject.peft_model


def kept_capture(before: Spectrum, after: Spectrum, rank: int) -> float:
    """What `before`'s A0 and B0 take of the gradient `after`, over what its own would take."""
    on_a, on_b = after.v.T @ before.v[:, :rank], before.u[:, rank : 2 * rank].T @ after.u * after.s
    taken = (after.s[:, None] * on_a).square().sum() + on_b.square().sum() - 2 * (on_b @ on_a).square().sum()
    return float(taken / after.s[: 2 * rank].square().sum())


def _sums(subject: Subject, batches: Batches, loss_fn: LossFn, settings: Settings) -> list[MatrixSum]:
    team = Team()
    return estimate(
        subject, batches, loss_fn, settings, read_topology(subject, settings, team), team
    ).matrices


def _spectrum(matrix: MatrixSum) -> Spectrum:
    return matrix.estimator.spectrum(matrix.target.weight.device)


def _lora_ga(spectrum: Spectrum, rank: int, gamma: float) -> tuple[Tensor, Tensor]:
    norm = gain("stable", d_out=len(spectrum.u), gamma=gamma, scaling=1)
    factors = lora_ga_factors(spectrum, rank=rank, direction="ArB2r", norm=norm, generator=torch.Generator())
    return factors.a, factors.b


def _fill(matrix: MatrixSum, a: Tensor, b: Tensor) -> None:
    matrix.target.parameter("A").data, matrix.target.parameter("B").data = a.contiguous(), b.contiguous()
