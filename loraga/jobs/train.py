"""`loraga train`: transformers' Trainer with our callback, from a config to a folder that can be served."""

import copy
import math
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch.utils.data import Subset
from transformers import PrinterCallback, ProgressCallback, Trainer, set_seed

from loraga.checkpoint.locations import writing
from loraga.data.examples import all_examples
from loraga.data.store import TokenStore
from loraga.errors import LoraGAError
from loraga.integrations.callback import LoraGACallback
from loraga.jobs import loading
from loraga.jobs.arguments import training_arguments
from loraga.jobs.config import TrainJob
from loraga.jobs.encoding import encoded, learned, preview
from loraga.jobs.progress import Curves, Lines
from loraga.jobs.runfolder import RunFolder

MOST_HELD_OUT_ROWS = 500


class Run:
    """Everything that is cheap to check is checked in the constructor, before the weights load."""

    def __init__(self, job: TrainJob) -> None:
        self.job, self.folder = job, RunFolder(Path(job.output).expanduser())
        self.folder.check_usable()
        self.lora_config, self.device = loading.lora_config(job), loading.choose_device(job)
        self.encoder = loading.load_encoder(job)
        with writing(Path(tempfile.gettempdir()), "The tokens are kept there: set TMPDIR to a larger disk"):
            self.rows = TokenStore(filter(learned, encoded(job, self.encoder, all_examples(job.data))))
        # Trainer shuffles the training rows; only the held-out ones need drawing.
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(job.settings.seed))
        held = min(math.ceil(job.held_out * len(order)), MOST_HELD_OUT_ROWS, len(order) - 1)
        self.held_out, self.training = (
            order[:held].sort().values.tolist(),
            order[held:].sort().values.tolist(),
        )
        self.arguments = training_arguments(
            job, self.folder.checkpoints, self.device, len(self.training), len(self.held_out)
        )

    def model(self) -> Any:
        job = self.job
        set_seed(self.arguments.seed)
        sharded = self.arguments.fsdp or self.arguments.deepspeed
        base = loading.load_model(job, self.encoder, None if sharded else self.device, self.rows.longest)
        try:
            return get_peft_model(base, copy.deepcopy(loading.for_model(self.lora_config, base)))
        except (ValueError, TypeError) as error:
            raise LoraGAError(f"{job.source}: PEFT cannot add this adapter: {error}") from error

    def trainer(self, model: Any, callbacks: list[Any]) -> Trainer:
        rows: Any = self.rows
        try:
            trainer = Trainer(
                model,
                copy.copy(self.arguments),
                data_collator=self.encoder.collate,
                train_dataset=Subset(rows, self.training),
                eval_dataset=Subset(rows, self.held_out) if self.held_out else None,
                processing_class=self.encoder.tokenizer,
                callbacks=callbacks,
            )
        except (ValueError, RuntimeError, ImportError) as error:  # such as a logger that is not installed
            raise LoraGAError(f"{self.job.source}: Trainer cannot start: {error}") from error
        for chatty in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(chatty)
        return trainer

    def callback(self) -> LoraGACallback:
        settings, accumulated = self.job.settings, self.arguments.gradient_accumulation_steps
        batches = len(self.training) // (
            self.arguments.per_device_train_batch_size * self.arguments.world_size
        )
        iters = (
            settings.iters
            if "iters" in self.job.init
            else max(1, min(settings.iters * accumulated, batches, 64))
        )
        lr = self.arguments.learning_rate if self.job.train.get("learning_rate") is not None else "auto"
        return LoraGACallback(lr=lr, **asdict(replace(settings, iters=iters)))


def train(job: TrainJob, *, check_only: bool = False) -> None:
    run = Run(job)
    if check_only:
        print(preview(run.encoder, (run.rows[number] for number in range(len(run.rows)))))
        return
    run.folder.check_is_this_run(job, run.rows.digest)
    if not run.folder.is_finished:
        fit(run)
    if run.arguments.should_save:
        print(f"The adapter is in {run.folder.path}.")
        if job.merge:
            merged = run.folder.merged(job.model)
            print(f"The merged model is in {merged}.")


def fit(run: Run) -> Curves:
    """Trains from the folder's last checkpoint, or from the start, and writes the adapter there."""
    folder, model = run.folder, run.model()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # all ranks have looked at the folder
    with run.arguments.main_process_first(local=False):
        if run.arguments.should_save:
            folder.start(run.job, run.rows.digest)
    try:
        return _fit_in_folder(run, model)
    except Exception:
        folder.release_if_empty()
        raise


def _fit_in_folder(run: Run, model: Any) -> Curves:
    folder = run.folder
    trainer = run.trainer(model, [run.callback(), Lines(len(run.training), len(run.held_out))])
    with writing(folder.path, "Its last whole checkpoint is kept: make room, and run the command again"):
        trainer.train(resume_from_checkpoint=folder.last_checkpoint())
        if run.held_out and trainer.state.global_step not in Curves.of(trainer).held_out:
            trainer.evaluate()
        curves = Curves.of(trainer)
        folder.finish(trainer, run.job, curves)
    return curves
