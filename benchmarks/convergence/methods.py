"""Each method turns a pretrained model into one that is ready to train."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft import LoraConfig, LoraGAConfig, get_peft_model
from peft.tuners.lora.loraga import preprocess_loraga
from torch import Tensor

import loraga
from benchmarks.convergence.study import Run
from benchmarks.workloads import Batch
from loraga.distributed.team import Team
from loraga.gradient.batches import LossFn
from loraga.gradient.estimate import estimate
from loraga.maths.factors import gain, lora_ga_factors
from loraga.maths.lowrank import Spectrum
from loraga.model.subject import open_subject
from loraga.preflight import read_topology
from loraga.settings import Settings

Batches = Iterator[Batch]


def full(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    return model


def lora(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    return get_peft_model(model, LoraConfig(**run.lora))


def pissa(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    return get_peft_model(model, LoraConfig(**run.lora, init_lora_weights="pissa"))


def peft_lora_ga(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    def passes() -> None:
        for _ in range(run.init["iters"]):
            loss_fn(model, next(batches)).backward()

    config = LoraConfig(**run.lora, init_lora_weights="lora_ga", lora_ga_config=LoraGAConfig())
    preprocess_loraga(model, config, passes)
    return get_peft_model(model, config)


def ours(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    config = LoraConfig(**run.lora)
    return loraga.init(
        model, batches, lora_config=config, loss_fn=loss_fn, seed=run.seed, progress=False, **run.init
    )


def lora_one(spectrum: Spectrum, rank: int, gamma: float) -> tuple[Tensor, Tensor]:
    """arXiv 2502.01235: the adapter starts as one step down the gradient."""
    u, s, v = spectrum.leading(rank)
    sizes = (s / s[0]).sqrt() / math.sqrt(gamma)
    return (v * sizes).T, -u * sizes


def mirrored(spectrum: Spectrum, rank: int, gamma: float) -> tuple[Tensor, Tensor]:
    """LoRA-GA at half the rank, with the offset's half trained too."""
    norm = gain("stable", d_out=len(spectrum.u), gamma=gamma, scaling=1)
    half = lora_ga_factors(
        spectrum, rank=rank // 2, direction="ArB2r", norm=norm, generator=torch.Generator()
    )
    return torch.cat([half.a, half.a]), torch.cat([half.b, -half.b], 1)


def from_spectra(factors: Callable[[Spectrum, int, float], tuple[Tensor, Tensor]]) -> Callable[..., Any]:
    """A stock rank-r adapter, filled from loraga's estimate of the gradient."""

    def method(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
        subject = open_subject(model, LoraConfig(**run.lora), None)
        settings, team = Settings(seed=run.seed, progress=False, **run.init), Team()
        topology = read_topology(subject, settings, team)
        for matrix in estimate(subject, batches, loss_fn, settings, topology, team).matrices:
            a, b = matrix.target.parameter("A"), matrix.target.parameter("B")
            values = factors(matrix.estimator.spectrum(a.device), matrix.target.rank, settings.gamma)
            a.data, b.data = (value.contiguous() for value in values)
        return subject.peft_model

    return method


METHODS = {
    "full": full,
    "lora": lora,
    "pissa": pissa,
    "peft-lora-ga": peft_lora_ga,
    "loraga": ours,
    "lora-one": from_spectra(lora_one),
    "mirrored": from_spectra(mirrored),
}
