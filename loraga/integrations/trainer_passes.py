"""The init's passes through a Trainer: its loader and its loss, before its loop has started."""

import copy
import math
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from loraga.errors import LoraGAError
from loraga.integrations.trainer_optimizer import device_batch_size
from loraga.statistics.batches import first_batches, supervised_tokens

# What `compute_loss` accumulates for the logs, in TRL and in sentence-transformers.
_TRAINER_TALLIES = ("_logs", "_metrics", "_total_train_tokens", "accum_loss_components")


def check_batches_are_whole(trainer: Any) -> None:
    """These cut a batch up after the loader, on a path that the init's passes do not take."""
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    if getattr(layout, "cp_enabled", False) or getattr(layout, "sp_enabled", False):
        raise LoraGAError(
            "The callback cannot estimate under context or Ulysses sequence parallelism, where each rank has "
            "a part of a sequence. Run loraga.init on shorter rows first, save, and give the trainer a model "
            "from loraga.resume."
        )


@contextmanager
def batches(trainer: Any, count: int) -> Iterator[Iterable[Any]]:
    """A fair sample of what it will train on. It changes the trainer: use it inside `outside_training`."""
    trainer._train_batch_size = device_batch_size(trainer)  # the init's passes run on one device
    args = trainer.args = copy.copy(trainer.args)
    # Grouped by length, the first batches hold the longest rows. The second name is transformers 4's.
    if getattr(args, "train_sampling_strategy", None) == "group_by_length":
        args.train_sampling_strategy = "random"
    if getattr(args, "group_by_length", False):
        args.group_by_length = False
    loader = trainer.get_train_dataloader()
    if not hasattr(trainer, "_maybe_generate"):
        yield loader
        return
    with first_batches(loader, count) as collated:
        yield _with_completions(trainer, collated)


def _with_completions(trainer: Any, collated: Iterable[Any]) -> Iterator[Any]:
    """TRL's GKD swaps in a model's own completions as it collects a step's batches."""
    for number, batch in enumerate(collated):
        random.seed(number)  # it tosses a coin, and the ranks of a sharded model must generate together
        yield trainer._maybe_generate(batch)


def in_whole_generations(trainer: Any, iters: int) -> int:
    """An online trainer sorts a generation's rows by length, so its first batches are no fair sample."""
    if not _buffers_generations(trainer):
        return iters
    batches = getattr(trainer.args, "steps_per_generation", None) or trainer.args.gradient_accumulation_steps
    return batches * math.ceil(iters / batches)


def _buffers_generations(trainer: Any) -> bool:
    """As TRL's GRPO, RLOO and distillation do: `_prepare_inputs` hands out the buffer's batch for `_step`."""
    return hasattr(trainer, "_buffered_inputs") and hasattr(trainer, "_step")


def _prepared(trainer: Any, batch: Any) -> Any:
    if not _buffers_generations(trainer):
        return trainer._prepare_inputs(batch)
    step = trainer._step
    batch = trainer._prepare_inputs(batch)
    trainer._step = step + 1  # most of them count in `training_step`, which the init does not call
    return batch


def loss(trainer: Any, model: Any, batch: Any) -> Tensor:
    batch, count = _prepared(trainer, batch), None
    # Where Trainer counts them, a loss may divide by it.
    is_counted = trainer.compute_loss_func is not None or trainer.model_accepts_loss_kwargs
    if is_counted and "labels" in batch and (tokens := supervised_tokens(model, batch)) is not None:
        count = torch.tensor(tokens, device=batch["labels"].device)
    try:
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(model, batch, num_items_in_batch=count)
    except (KeyError, TypeError, ValueError) as error:
        if not _has_its_loss_in_its_step(type(trainer)):
            raise
        raise LoraGAError(
            f"{type(trainer).__name__} has a training_step of its own, and Trainer's compute_loss fails on "
            f"its batches: {error}. Give the callback a loss_fn, or use loraga.init or loraga.prepare first."
        ) from error


def _has_its_loss_in_its_step(cls: Any) -> bool:
    return cls.compute_loss is Trainer.compute_loss and cls.training_step is not Trainer.training_step


@contextmanager
def outside_training(trainer: Any) -> Iterator[None]:
    """Let the trainer compute losses before its loop has started, and then forget that it did."""
    before, tokens_seen = dict(vars(trainer)), trainer.state.num_input_tokens_seen
    before |= {name: copy.deepcopy(before[name]) for name in _TRAINER_TALLIES if name in before}
    trainer.current_gradient_accumulation_steps = 1
    trainer.log = lambda *_, **__: None
    try:
        yield
    finally:
        del trainer.log
        vars(trainer).update(before)
        trainer.state.num_input_tokens_seen = tokens_seen
