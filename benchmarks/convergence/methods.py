"""Each method turns a pretrained model into one that is ready to train."""

from functools import partial
from typing import Any

from peft import LoraConfig, get_peft_model

import loraga
from benchmarks.contenders import with_peft_lora_ga
from benchmarks.convergence.study import Run
from benchmarks.convergence.trials import Batches, auto_iters, from_spectra, lora_one, mirrored
from loraga.gradient.batches import LossFn


def full(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    return model


def lora(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    return get_peft_model(model, LoraConfig(**run.lora))


def pissa(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    return get_peft_model(model, LoraConfig(**run.lora, init_lora_weights="pissa"))


def peft_lora_ga(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    losses = (loss_fn(model, next(batches)) for _ in range(run.init["iters"]))
    return with_peft_lora_ga(model, partial(LoraConfig, **run.lora), losses)


def ours(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    config = LoraConfig(**run.lora)
    return loraga.init(
        model, batches, lora_config=config, loss_fn=loss_fn, seed=run.seed, progress=False, **run.init
    )


METHODS = {
    "full": full,
    "lora": lora,
    "pissa": pissa,
    "peft-lora-ga": peft_lora_ga,
    "loraga": ours,
    "lora-one": from_spectra(lora_one),
    "mirrored": from_spectra(mirrored),
    "auto-iters": auto_iters,
}
