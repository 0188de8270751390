"""Each method turns a pretrained model into one that is ready to train, with its optimizer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from peft import EvaConfig, LoraConfig, get_peft_model, initialize_lora_eva_weights
from peft.optimizers import create_loraplus_optimizer
from torch.optim.lr_scheduler import LambdaLR

import loraga
from benchmarks.convergence.study import Run
from benchmarks.workloads import Batch
from loraga.model.subject import open_subject
from loraga.optim import timing
from loraga.recipes.whitened import Whitened
from loraga.statistics.batches import LossFn

Batches = Iterator[Batch]
TRAINER_BETAS = (0.9, 0.999)
STUDY_OPTIONS = ("rate_times", "one_rate", "outliers_count")  # each changes a part of the recipe


@dataclass
class Training:
    model: Any
    optimizer: Any
    schedule: Any
    clips: bool = True  # at norm 1, as Trainer does


def _scheduled(model: Any, optimizer: Any, run: Run) -> Training:
    """Trainer's linear schedule, with the same warm-up as ours. With `late_decay`, the whitened recipe's."""
    share = timing.whitened_schedule if run.options.get("late_decay") else timing.schedule
    return Training(model, optimizer, LambdaLR(optimizer, partial(share, steps=run.setting.steps)))


def _trainable(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _with_adamw(model: Any, run: Run, groups: list[Any] | None = None) -> Training:
    betas = tuple(run.betas or TRAINER_BETAS)
    optimizer = torch.optim.AdamW(groups or _trainable(model), run.lr, betas, weight_decay=0, fused=True)
    return _scheduled(model, optimizer, run)


def lora(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Training:
    return _with_adamw(get_peft_model(model, LoraConfig(**run.lora)), run)


def lora_fast_head(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Training:
    """`lr` is the factors', and a head's is `ratio` times it. With `head_first`, the factors warm up as
    long as they do under the whitened recipe."""
    model = get_peft_model(model, LoraConfig(**run.lora))
    head = {p for name, p in model.named_parameters() if "modules_to_save" in name}
    groups = [
        {"params": [p for p in _trainable(model) if (p in head) == is_head]} for is_head in (False, True)
    ]
    groups[1]["lr"] = run.options["ratio"] * run.lr
    training = _with_adamw(model, run, groups)
    if run.options.get("head_first"):
        shares = [partial(timing.schedule, steps=run.setting.steps, behind_a_head=b) for b in (True, False)]
        training.schedule = LambdaLR(training.optimizer, shares)
    return training


def lora_nadam(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Training:
    """With the momentum that the whitened step has: Nesterov's, and constant."""
    model = get_peft_model(model, LoraConfig(**run.lora))
    betas = tuple(run.betas or TRAINER_BETAS)
    return _scheduled(model, torch.optim.NAdam(_trainable(model), run.lr, betas, momentum_decay=1e6), run)


def lora_plus(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Training:
    """`lr` is A's."""
    model = get_peft_model(model, LoraConfig(**run.lora))
    options = {"lr": run.lr, "loraplus_lr_ratio": run.options["ratio"], "betas": run.betas or TRAINER_BETAS}
    return _scheduled(model, create_loraplus_optimizer(model, torch.optim.AdamW, **options), run)


def eva(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Training:
    """It reads batches until its directions have settled, with every layer at the same rank."""
    model = get_peft_model(
        model, LoraConfig(**run.lora, init_lora_weights="eva", eva_config=EvaConfig(rho=1))
    )
    initialize_lora_eva_weights(
        model,
        list(batches),
        forward_fn=loss_fn,
        prepare_model_inputs_fn=_real_tokens,
        show_progress_bar=False,
    )
    return _with_adamw(model, run)


def _real_tokens(batch: Batch, _: Any) -> torch.Tensor:
    return batch["attention_mask"][:, :-1].nonzero()


def muon(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Training:
    """The first beta is its momentum."""
    model = get_peft_model(model, LoraConfig(**run.lora))
    options = {"weight_decay": 0, "momentum": (run.betas or [0.95])[0], "adjust_lr_fn": "match_rms_adamw"}
    return _scheduled(model, torch.optim.Muon(_trainable(model), run.lr, **options), run)


def _initialised(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Any:
    options = {name: value for name, value in run.options.items() if name not in STUDY_OPTIONS}
    init = partial(loraga.init, lora_config=LoraConfig(**run.lora), loss_fn=loss_fn, seed=run.seed)
    multiple = math.inf if run.options.get("outliers_count") else Whitened.outlier_multiple
    with patch.object(Whitened, "outlier_multiple", multiple):
        return init(model, batches, progress=False, **options)


def _with_our_optimizer(model: Any, run: Run) -> Training:
    setting = run.setting
    create = partial(loraga.create_optimizer, model, setting.steps, betas=run.betas)
    create = partial(create, batches_per_step=setting.batch_size / setting.micro_batch)
    optimizer, schedule = create(lr=run.lr)
    if times := run.options.get("rate_times"):  # to see how good the chosen rate is, a head's too
        peaks = [times * peak for peak in schedule.base_lrs]
        optimizer, schedule = create(lr=peaks[0])
        for group, peak in zip(optimizer.param_groups[1:], peaks[1:], strict=True):
            group["lr"] *= peak / peaks[0]
        schedule.base_lrs = peaks
    if run.options.get("one_rate"):  # A steps at B's rate
        optimizer.param_groups[0]["pace"] = 1.0
    return Training(model, optimizer, schedule, clips=isinstance(optimizer, torch.optim.AdamW))


def ours(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Training:
    """The public API, and nothing else."""
    return _with_our_optimizer(_initialised(model, run, batches, loss_fn), run)


def init_alone(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Training:
    return _with_adamw(_initialised(model, run, batches, loss_fn), run)


def step_alone(model: Any, run: Run, batches: Batches, loss_fn: LossFn) -> Training:
    """PEFT's random A, in the step's coordinates."""
    subject = open_subject(_initialised(model, run, batches, loss_fn), None, None)
    for target in subject.targets:
        a, whitener = target.parameter("A"), subject.config.whitening.of(target, "A")
        a.data = whitener(torch.empty_like(a).uniform_(-1, 1)[None] / math.sqrt(target.d_in))[0]
    return _with_our_optimizer(subject.given, run)


METHODS = {
    "lora": lora,
    "lora-fast-head": lora_fast_head,
    "lora-nadam": lora_nadam,
    "lora-plus": lora_plus,
    "eva": eva,
    "muon": muon,
    "loraga": ours,
    "init-alone": init_alone,
    "step-alone": step_alone,
}
