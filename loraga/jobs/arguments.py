"""From a job to Trainer's arguments. What Trainer would trip over only later is refused here."""

import math
from pathlib import Path

import torch
from transformers import TrainingArguments, get_scheduler

from loraga.errors import LoraGAError
from loraga.jobs import loading
from loraga.jobs.config import TrainJob

# Ours differ from Trainer's only in these. A share counts toward the whole run.
_ARGUMENTS = {
    "num_train_epochs": 1,
    "save_steps": 0.1,
    "save_total_limit": 2,
    "report_to": "none",
    "logging_steps": 0.02,
    "remove_unused_columns": False,
}
_EVALUATION = {
    "eval_strategy": "steps",
    "eval_steps": 0.2,
    "eval_on_start": True,
    "prediction_loss_only": True,
}
_NOT_THE_USER_S = {
    "output_dir": "is set from output",
    "resume_from_checkpoint": "is not needed: the same command carries on from its output's last checkpoint",
}


def training_arguments(
    job: TrainJob, folder: Path, device: torch.device, training_rows: int, held_out_rows: int
) -> TrainingArguments:
    for name, reason in _NOT_THE_USER_S.items():
        if name in job.train:
            raise LoraGAError(f"{job.source}: train.{name} {reason}. Leave it out.")
    if job.data.shuffle is False:
        raise LoraGAError(f"{job.source}: train always shuffles. Leave data.shuffle out.")
    defaults = _ARGUMENTS | (_EVALUATION if held_out_rows else {})
    defaults |= dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], job.batch_size)
    defaults |= {"use_cpu": device.type == "cpu", "dataloader_pin_memory": device.type != "cpu"}
    try:
        given = loading.typed_like(TrainingArguments, job.train, "train.")
        # LayerDrop and experts leave layers without a gradient. Trainer's own checkpointing may be
        # reentrant, and that does not bear the search.
        defaults["ddp_find_unused_parameters"] = not given.get("gradient_checkpointing")
        if given.get("load_best_model_at_end"):  # it can choose only among steps that have both
            every = given.get("eval_steps") or given.get("save_steps") or _EVALUATION["eval_steps"]
            defaults |= {"save_steps": every, "eval_steps": every}
        arguments = TrainingArguments(str(folder), **defaults | given)
        _check(arguments, training_rows, held_out_rows)
    except (ValueError, TypeError, ImportError, LoraGAError) as error:
        raise LoraGAError(f"{job.source}: {error}") from error
    return arguments


def _check(arguments: TrainingArguments, training_rows: int, held_out_rows: int) -> None:
    counts = ["gradient_accumulation_steps", "per_device_train_batch_size", "per_device_eval_batch_size"]
    for name in counts + ["num_train_epochs"] * (arguments.max_steps <= 0):
        if not 0 < getattr(arguments, name) < math.inf:
            raise LoraGAError(f"train.{name} must be above 0, and finite.")
    if arguments.dataloader_num_workers < 0:
        raise LoraGAError("train.dataloader_num_workers must be 0 or more.")
    if arguments.eval_strategy != "no" and not held_out_rows:
        raise LoraGAError("train.eval_strategy needs rows to evaluate on. Raise held_out.")
    if arguments.metric_for_best_model not in (None, "loss", "eval_loss"):
        raise LoraGAError("train.metric_for_best_model must be loss, the only metric that is computed.")
    if arguments.dataloader_drop_last and training_rows < arguments.train_batch_size * arguments.world_size:
        raise LoraGAError(f"train.dataloader_drop_last leaves no batch of the {training_rows} rows.")
    # Some schedules need options of their own.
    optimizer, options = torch.optim.AdamW([torch.zeros(1)], 1.0), arguments.lr_scheduler_kwargs
    get_scheduler(arguments.lr_scheduler_type, optimizer, 1, 2, scheduler_specific_kwargs=options)
