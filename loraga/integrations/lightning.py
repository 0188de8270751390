"""A base class for a LightningModule that holds a model with a fresh LoRA adapter."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from loraga.adapter import install
from loraga.adapter.split.state import halves_apart
from loraga.adapter.whitening import Whitening
from loraga.api import init
from loraga.checkpoint.fingerprint import check_same_base
from loraga.checkpoint.folder import check_same_size
from loraga.checkpoint.record import Record
from loraga.compat.lightning_private import has_a_waiting_parent, loads_module_by_module
from loraga.distributed.team import Team
from loraga.errors import LoraGAError
from loraga.model.snapshot import restored_on_error
from loraga.model.subject import open_subject
from loraga.optim.batch import batches_in_a_pass, note_batch_size
from loraga.optim.create import create_optimizer
from loraga.planning import preflight
from loraga.settings import Settings
from loraga.statistics.batches import batch_size_of


class LoraGAMixin:
    """List it before `LightningModule`. It initialises from `training_step`, and brings the optimizer."""

    loraga_options: Mapping[str, Any] = {"recipe": "whitened", "iters": 8}  # those of `init`, and `lr`

    def __init_subclass__(cls, **options: Any) -> None:
        """Lightning's hooks are empty, so a module that has its own seldom calls `super()`."""
        super().__init_subclass__(**options)
        steps: dict[str, Callable[..., None]] = {
            "configure_optimizers": _initialise,
            "on_save_checkpoint": _save,
            "on_load_checkpoint": _get_ready_to_load,
        }
        for name, ours in steps.items():
            owner = next(each for each in cls.__mro__ if name in vars(each))
            if owner is cls or not issubclass(owner, LoraGAMixin):
                setattr(cls, name, _preceded_by(ours, vars(owner)[name]))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        _save(self, checkpoint)
        super().on_save_checkpoint(checkpoint)  # type: ignore[misc]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        _get_ready_to_load(self, checkpoint)
        super().on_load_checkpoint(checkpoint)  # type: ignore[misc]

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        with halves_apart() if self._trainer and loads_module_by_module(self._trainer) else nullcontext():
            return super().state_dict(*args, **kwargs)  # type: ignore[misc]

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if "loraga" in state_dict:
            _get_ready_to_load(self, state_dict)
            del state_dict["loraga"]
        return super().load_state_dict(state_dict, *args, **kwargs)  # type: ignore[misc]

    def configure_optimizers(self: Any) -> dict[str, Any]:
        trainer = self.trainer
        if not 0 < (steps := trainer.estimated_stepping_batches) < math.inf:
            raise LoraGAError("The schedule needs the run's length. Give the Trainer max_steps.")
        _initialise(self)
        if not trainer.ckpt_path:  # a resumed run's loader must wait for its state
            trainer.fit_loop.setup_data()
        in_a_pass = batches_in_a_pass(open_subject(self, None, None), batch_size_of(trainer.train_dataloader))
        batches = min(trainer.accumulate_grad_batches, trainer.num_training_batches or math.inf) * in_a_pass
        lr = self.loraga_options.get("lr")
        optimizer, schedule = create_optimizer(self, steps, lr=lr, batches_per_step=batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def _preceded_by(ours: Callable[..., None], hook: Callable[..., Any]) -> Callable[..., Any]:
    """`ours` runs again if the hook does call `super()`, so it must bear that."""

    @wraps(hook)
    def both(*args: Any, **kwargs: Any) -> Any:
        ours(*args, **kwargs)
        return hook(*args, **kwargs)

    return both


def _initialise(module: Any) -> None:
    trainer = module.trainer
    if has_a_waiting_parent(trainer):  # on the worker's copy, around any filter of the module's own
        vars(module)["state_dict"] = partial(_state_in_a_worker, module)
    if install.is_initialised(open_subject(module, None, None)):
        return
    if not module.automatic_optimization or "dataloader_iter" in _step_arguments(module):
        raise LoraGAError(
            "This training_step steps the optimizer or reads the loader itself, so loraga cannot take its "
            "loss. Call loraga.init on the model before fit, or with several processes in setup."
        )
    trainer.fit_loop.setup_data()
    # A new one of the trainer's kind, since the trainer has already begun to read its own.
    loaders = type(trainer.fit_loop._combined_loader)(trainer.train_dataloader, "max_size_cycle")
    options = {name: value for name, value in module.loraga_options.items() if name != "lr"}
    with _idle_optimizer(module), trainer.precision_plugin.train_step_context():
        init(module, _batches(module, loaders), loss_fn=_training_loss, **options)
    note_batch_size(open_subject(module, None, None), batch_size_of(trainer.train_dataloader))
    for loader in loaders.flattened:
        if getattr(loader, "persistent_workers", False):
            iter(loader)  # all its readers share one iterator, and this rewinds it


def _state_in_a_worker(module: Any, *args: Any, **kwargs: Any) -> Any:
    state = type(module).state_dict(module, *args, **kwargs)
    if module.trainer.state.finished:  # so this one is for the parent
        _save(module, state)
    return state


def _batches(module: Any, loaders: Any) -> Iterator[Any]:
    """As `training_step` gets them, after the module's or the DataModule's hooks."""
    trainer = module.trainer
    for batch, *_ in loaders:
        batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
        yield trainer.strategy.batch_to_device(batch)


@contextmanager
def _idle_optimizer(module: Any) -> Iterator[None]:
    """For a `training_step` that reads the rate, to log it."""
    strategy = module.trainer.strategy
    before = strategy.optimizers, strategy.lr_scheduler_configs
    strategy.optimizers = [idle := torch.optim.SGD(module.parameters(), lr=0)]
    strategy.lr_scheduler_configs = [SimpleNamespace(scheduler=torch.optim.lr_scheduler.ConstantLR(idle))]
    try:
        yield
    finally:
        strategy.optimizers, strategy.lr_scheduler_configs = before


def _step_arguments(module: Any) -> list[str]:
    spec = inspect.getfullargspec(inspect.unwrap(module.training_step))
    return spec.args[1:] + ["batch", "batch_idx"] * bool(spec.varargs)


def _training_loss(module: Any, batch: Any) -> Tensor:
    # Lightning allows no logging yet. The init puts the module's attributes back afterwards.
    module.log = module.log_dict = lambda *_, **__: None
    result = module.training_step(*(batch, 0)[: len(_step_arguments(module))])
    return result["loss"] if isinstance(result, Mapping) else result


def _save(module: Any, checkpoint: dict[str, Any]) -> None:
    if install.is_attached(subject := open_subject(module, None, None)):
        config = subject.config
        checkpoint["loraga"] = {"record": asdict(config.record), "whitening": dict(config.whitening)}


def _get_ready_to_load(module: Any, checkpoint: dict[str, Any]) -> None:
    """For the state dict, which Lightning loads next."""
    if "loraga" not in checkpoint:  # a plain LoRA's
        return
    subject, saved = open_subject(module, None, None), Record.of(checkpoint["loraga"]["record"])
    with restored_on_error(module) as undo:
        ours = preflight.new_record(subject, Settings(recipe=saved.recipe), Team())
        check_same_size(saved.saved_sizes, ours.saved_sizes, "The checkpoint")
        if not install.is_initialised(subject):
            check_same_base(saved.fingerprint, ours.fingerprint, "The checkpoint")
            install.attach(subject, saved.continued("adapter"), undo)
        subject.config.whitening = Whitening(checkpoint["loraga"]["whitening"])
        subject.config.pending = False
