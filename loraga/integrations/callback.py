"""A Trainer callback that initialises from the trainer's own batches and loss."""

import math
from dataclasses import asdict
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from loraga.adapter import install, start
from loraga.adapter.config import record_to_continue
from loraga.adapter.split import layers
from loraga.adapter.split.offset import move_into_weights
from loraga.api import init
from loraga.checkpoint.record import CONFIG_FILE, RECORD_FILE
from loraga.compat.caller import calling_argument, calling_instance
from loraga.distributed.sharding import fsdp_modules
from loraga.distributed.team import Team
from loraga.errors import LoraGAError
from loraga.integrations import trainer_optimizer, trainer_passes
from loraga.integrations.streams import replaying
from loraga.model.snapshot import restored_on_error
from loraga.model.subject import Subject, has_adapter, open_subject
from loraga.optim.batch import note_batch_size
from loraga.optim.create import check_has_whitening
from loraga.planning import preflight
from loraga.recipes import RECIPES
from loraga.settings import Settings
from loraga.statistics.batches import LossFn, TokenMean


class LoraGACallback(TrainerCallback):
    """Runs `loraga.init` at step 0, and not on a resumed or already initialised model.

    Takes the options of `init`. The default loss is the trainer's `compute_loss`. With `recipe="whitened"`
    it also brings the optimizer, and chooses the rate, betas and warm-up that were left at their defaults.

    Args:
        lr: a peak rate, in place of the trainer's; or "auto", to have it chosen under any recipe.
    """

    def __init__(
        self,
        iters: int = 64,
        *,
        lr: float | str | None = None,
        loss_fn: LossFn | None = None,
        adapter_name: str | None = None,
        group: Any = None,
        **options: Any,
    ) -> None:
        self._settings = Settings.parse(iters=iters, **options)
        if lr not in (None, "auto") and not (isinstance(lr, Real) and 0 <= float(lr) < math.inf):
            raise LoraGAError(f'lr must be a number, 0 or more, or "auto", not {lr!r}.')
        self._lr, self._loss_fn, self._adapter_name, self._group = lr, loss_fn, adapter_name, group
        self._names_recipe = "recipe" in options
        self._trainer_makes_optimizer = False

    def on_init_end(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        # Trainer loads a checkpoint before any other event, so the model must be ready for one by now.
        subject = self._open(model)
        engine = getattr(args, "deepspeed_plugin", None) or args.fsdp or fsdp_modules(model)
        if not install.is_attached(subject):
            with restored_on_error(subject.runner) as undo:
                if args.fsdp:  # with cpu_ram_efficient_loading, only rank 0 has the weights yet
                    record = preflight.blank_record(subject, self._settings)
                else:
                    # ms-swift loads a checkpoint's adapter itself, before there is a trainer.
                    if not args.resume_from_checkpoint or RECIPES[self._settings.recipe].has_offset:
                        preflight.check_fresh(subject)
                    preflight.check_offset(subject, self._settings)
                    record = preflight.new_record(subject, self._settings, Team())
                install.attach(subject, record, undo)
        elif self._names_recipe:
            preflight.blank_record(subject, self._settings)  # refuses another recipe
        split = subject.config.record.split
        if not engine:  # an engine keeps fp32 copies of its own
            for target in subject.targets:  # TRL casts a quantised model's adapter to bf16
                (layers.widen_to_fp32 if split else start.widen_to_fp32)(target)
        if (trainer := calling_instance(Trainer)) is not None:
            self._trainer_makes_optimizer = trainer.optimizer is None
            if not split:
                trainer_optimizer.offer_optimizer(trainer, subject.adapter)

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        subject, trainer = self._open(model), calling_instance(Trainer)
        if state.global_step > 0:
            self._continue(subject, state.global_step)
        elif not install.is_initialised(subject):
            self._initialise(trainer, model)
        if trainer is not None:
            self._set_up_optimizer(trainer, subject)

    def on_save(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        """A sharded checkpoint has no adapter files, and a resumed run's schedule needs the record."""
        checkpoint = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        if not (args.should_save and checkpoint.is_dir()):
            return
        # Beside shards, a record that is already there is an earlier run's.
        if _saves_shards(calling_instance(Trainer)) or not any(checkpoint.rglob(RECORD_FILE)):
            self._open(model).config.save_own_files(checkpoint)

    def _initialise(self, trainer: Any, model: Any) -> None:
        if trainer is None:
            raise LoraGAError(
                "LoraGACallback works inside a transformers.Trainer. Elsewhere, use loraga.init."
            )
        trainer_passes.check_batches_are_whole(trainer)
        settings = asdict(self._settings)
        if self._loss_fn is None:
            settings["iters"] = trainer_passes.in_whole_generations(trainer, self._settings.iters)
        model.train()  # as each step will, even to a norm that was put in eval mode
        stream = replaying(trainer.train_dataset, trainer.args.dataloader_num_workers)
        with (
            trainer_passes.outside_training(trainer),
            stream,
            trainer_passes.batches(trainer, settings["iters"]) as batches,
        ):
            init(
                model,
                batches,
                loss_fn=self._loss_fn or TokenMean(partial(trainer_passes.loss, trainer)),
                adapter_name=self._adapter_name,
                group=self._group,
                **settings,
            )
        note_batch_size(self._open(model), trainer_optimizer.device_batch_size(trainer))
        trainer.optimizer.zero_grad()  # the init cannot see a loss's own parameters through FSDP

    def _continue(self, subject: Subject, step: int) -> None:
        if not install.is_attached(subject) or (
            subject.config.record.split and not install.is_initialised(subject)
        ):
            raise LoraGAError(
                f"Training resumes at step {step}, but loraga's adapter was not loaded. Resume a loraga "
                "checkpoint, and give this callback to Trainer(callbacks=...) or build the model with "
                "loraga.resume. A model_init function must do the latter."
            )
        config = subject.config
        config.record.fingerprint = config.record.fingerprint or preflight.read_fingerprint(subject, Team())
        # DeepSpeed and FSDP load their own files, and never see the adapter's config or loraga.json.
        if isinstance(folder := calling_argument("resume_from_checkpoint"), str | Path):
            folder = subject.host.saved_folders(Path(folder), {}).get(subject.adapter, Path(folder))
            if (record := record_to_continue(config, folder)) is not None:
                config.take_over(record, folder)
            elif not config.record.split and (config.pending or (folder / CONFIG_FILE).exists()):
                raise LoraGAError(
                    f"{folder} has no loraga.json, so it is not a run of this recipe, or its save was cut "
                    "short. Resume another checkpoint."
                )
        config.pending = False
        if self._settings.offset == "weights":
            preflight.check_offset(subject, self._settings)
            for target in subject.targets:
                move_into_weights(target)

    def _set_up_optimizer(self, trainer: Any, subject: Subject) -> None:
        whitened, at_start = not subject.config.record.split, trainer_optimizer.starts_anew(trainer)
        # An optimizer that was handed over has its own rate and betas.
        follows_recipe = self._trainer_makes_optimizer and (whitened or self._lr == "auto")
        rate_is_chosen = self._lr == "auto" or (
            self._lr is None and follows_recipe and trainer_optimizer.has_default_rate(trainer)
        )
        if whitened and at_start:
            check_has_whitening(subject)
            trainer_optimizer.warn_if_only_the_init_applies(trainer)
        trainer_optimizer.begin_run(trainer)
        # Otherwise a whitened step is from `create_optimizer`, which chose its rate.
        if follows_recipe or trainer_optimizer.has_whitened_step(trainer):
            trainer_optimizer.adopt_schedule(trainer, subject, rate_is_chosen or not follows_recipe)
        if follows_recipe and at_start:
            trainer_optimizer.adopt_betas(trainer)
        if at_start:
            self._set_rate(trainer, subject, rate_is_chosen)
            trainer_optimizer.adopt_pace(trainer, subject)
        elif isinstance(self._lr, Real):
            trainer_optimizer.warn_if_the_checkpoint_overrides(trainer, float(self._lr))
        trainer_optimizer.note_our_choices(trainer, rate_is_chosen)

    def _set_rate(self, trainer: Any, subject: Subject, is_chosen: bool) -> None:
        if is_chosen:
            trainer_optimizer.adopt_rate(trainer, subject, None)
            return
        if self._lr is not None:
            trainer_optimizer.adopt_rate(trainer, subject, float(self._lr))
        if subject.config.record.split:
            trainer_optimizer.warn_of_far_rate(trainer, subject)

    def _open(self, model: Any) -> Subject:
        if not has_adapter(model):
            raise LoraGAError(
                "LoraGACallback needs a model with a LoRA adapter. Call get_peft_model first, or pass "
                "peft_config to a TRL trainer."
            )
        return open_subject(model, None, self._adapter_name)


def _saves_shards(trainer: Any) -> bool:
    if not getattr(trainer, "is_fsdp_enabled", False):
        return False
    return "FULL_STATE_DICT" not in str(trainer.accelerator.state.fsdp_plugin.state_dict_type)
