"""A Trainer callback that initialises from the trainer's own batches and loss."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer, TrainerCallback

from loraga.adapter import install
from loraga.adapter.split import layers
from loraga.adapter.split.containers import split_of
from loraga.adapter.split.guards import record_to_continue
from loraga.adapter.split.offset import move_into_weights
from loraga.api import init
from loraga.distributed.sharding import fsdp_modules
from loraga.distributed.team import Team
from loraga.errors import LoraGAError
from loraga.integrations.caller import calling_argument, calling_instance
from loraga.model.snapshot import restored_on_error
from loraga.model.subject import Subject, find_peft_model, open_subject
from loraga.optim.rate import warn_of_far_rate
from loraga.planning import preflight
from loraga.settings import Settings
from loraga.statistics.batches import IGNORED_LABEL, LossFn

# What TRL's `compute_loss` accumulates for the logs.
_TRAINER_TALLIES = ("_logs", "_metrics", "_total_train_tokens")


class LoraGACallback(TrainerCallback):
    """Runs `loraga.init` at step 0, and not on a resumed or already initialised model.

    Takes the options of `init`. The default loss is the trainer's `compute_loss`. Warns if the learning
    rate is far from one that suits the init.
    """

    def __init__(
        self,
        iters: int = 64,
        *,
        loss_fn: LossFn | None = None,
        adapter_name: str | None = None,
        group: Any = None,
        **options: Any,
    ) -> None:
        self._settings = Settings.parse(iters=iters, **options)
        self._loss_fn, self._adapter_name, self._group = loss_fn, adapter_name, group

    def on_init_end(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        # Trainer loads a checkpoint before any other event, so the model must be ready for one by now.
        subject = self._open(model)
        if not install.is_attached(subject):
            with restored_on_error(subject.runner):
                preflight.check_fresh(subject)
                preflight.check_offset(subject, self._settings)
                install.attach(subject, preflight.new_record(subject, self._settings, Team()))
        engine = getattr(args, "deepspeed_plugin", None) or args.fsdp or fsdp_modules(model)
        if not engine:  # an engine keeps fp32 copies of its own
            for target in subject.targets:
                layers.widen_to_fp32(target)  # TRL casts a quantised model's adapter to bf16

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: Any, optimizer: Any = None, **_: Any
    ) -> None:
        subject = self._open(model)
        ready = install.is_attached(subject) and not any(split_of(t).pending for t in subject.targets)
        if state.global_step == 0:
            if not ready:
                self._initialise(model)
            warn_of_far_rate(subject, optimizer, args.learning_rate)
        elif ready:
            self._continue(subject)
        else:
            raise LoraGAError(
                f"Training resumes at step {state.global_step}, but no LoRA-GA adapter was loaded. Resume a "
                "loraga checkpoint, with this callback in Trainer(callbacks=...) or with a model from "
                "loraga.resume."
            )

    def _initialise(self, model: Any) -> None:
        trainer = calling_instance(Trainer)
        if trainer is None:
            raise LoraGAError(
                "LoraGACallback works inside a transformers.Trainer. Elsewhere, use loraga.init."
            )
        with _outside_training(trainer):
            init(
                model,
                trainer.get_train_dataloader(),
                loss_fn=self._loss_fn or partial(_trainer_loss, trainer),
                adapter_name=self._adapter_name,
                group=self._group,
                **asdict(self._settings),
            )

    def _continue(self, subject: Subject) -> None:
        # DeepSpeed and FSDP load their own files, and never see the adapter's config or loraga.json.
        if isinstance(folder := calling_argument("resume_from_checkpoint"), str | Path):
            subject.config.record = record_to_continue(subject.config, Path(folder)) or subject.config.record
        if self._settings.offset == "weights":
            preflight.check_offset(subject, self._settings)
            for target in subject.targets:
                move_into_weights(target)

    def _open(self, model: Any) -> Subject:
        if find_peft_model(model) is None:
            raise LoraGAError(
                "LoraGACallback needs a model with a LoRA adapter. Call get_peft_model first, or pass "
                "peft_config to a TRL trainer."
            )
        return open_subject(model, None, self._adapter_name)


def _trainer_loss(trainer: Any, model: Any, batch: Any) -> Tensor:
    batch, count = trainer._prepare_inputs(batch), {}
    if trainer.compute_loss_func is not None and "labels" in batch:  # such a function divides by it
        count["num_items_in_batch"] = (batch["labels"] != IGNORED_LABEL).sum()
    with trainer.compute_loss_context_manager():
        return trainer.compute_loss(model, batch, **count)


@contextmanager
def _outside_training(trainer: Any) -> Iterator[None]:
    """Let the trainer compute losses before its loop has started, and then forget that it did."""
    before, tokens_seen = dict(vars(trainer)), trainer.state.num_input_tokens_seen
    before |= {name: copy.deepcopy(before[name]) for name in _TRAINER_TALLIES if name in before}
    trainer.current_gradient_accumulation_steps = 1
    try:
        yield
    finally:
        vars(trainer).update(before)
        trainer.state.num_input_tokens_seen = tokens_seen
