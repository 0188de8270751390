"""Putting a planned init, or the empty frame for one, on a whole model."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from loraga.adapter import start
from loraga.adapter.config import RecordedConfig
from loraga.adapter.split import layers, offset
from loraga.adapter.split.containers import Status
from loraga.adapter.split.guards import guard
from loraga.adapter.split.selfcheck import check_a_layer_computes_right
from loraga.adapter.whitening import Whitening
from loraga.checkpoint.record import Record
from loraga.checkpoint.sizes import Sizes
from loraga.compat import peft_private
from loraga.errors import warn
from loraga.model.hosts import DiffusersHost
from loraga.model.subject import Subject
from loraga.model.targets import Target


@dataclass
class Plan:
    starts: dict[str, start.Start]  # by Target.name
    record: Record
    whitening: Whitening


def attach(subject: Subject, record: Record, undo: ExitStack) -> None:
    """Get the model ready for `install`, or for a checkpoint to be loaded. It computes what it did."""
    config = subject.config
    if is_attached(subject):  # the caller's snapshot does not look inside the config
        undo.callback(
            vars(config).update, record=config.record, whitening=config.whitening, pending=config.pending
        )
    else:
        status = Status()
        for target in subject.targets:
            if subject.host.needs_unit_scaling:
                target.layer.scaling[subject.adapter] = 1.0
            if record.split:
                layers.attach(target, status)
            restate_alpha(target, record.saved_sizes)
        config = RecordedConfig.of(config, record.saved_sizes)
        config.pending = True
    config.record, config.origin = record, subject.adapter
    config.follow(subject.base_model)
    subject.host.configs[subject.adapter] = config
    if record.split:
        guard(subject.host)
    if isinstance(subject.host, DiffusersHost):
        vars(subject.host.model)["save_lora_adapter"] = partial(_save_lora_adapter, subject.host.model)


def _save_lora_adapter(
    model: Any, save_directory: str, adapter_name: str = "default", *args: Any, **kwargs: Any
) -> None:
    """diffusers never calls the config's own save, which is what writes our files."""
    type(model).save_lora_adapter(model, save_directory, adapter_name, *args, **kwargs)
    if isinstance(config := model.peft_config[adapter_name], RecordedConfig):
        config.save_own_files(Path(save_directory))


def restate_alpha(target: Target, sizes: Sizes) -> None:
    """PEFT works a layer's scaling out again from these, after `rescale_adapter_scale` for one."""
    layer, rslora = target.layer, sizes["use_rslora"]
    layer.lora_alpha[target.adapter] = target.scaling * layer.r[target.adapter] ** (0.5 if rslora else 1)
    peft_private.set_rslora(layer, target.adapter, rslora)


def is_attached(subject: Subject) -> bool:
    return getattr(subject.config, "record", None) is not None


def is_initialised(subject: Subject) -> bool:
    if not is_attached(subject):
        return False
    if subject.config.record.split:
        return not any(map(layers.is_pending, subject.targets))
    return not subject.config.pending


def install(subject: Subject, plan: Plan, undo: ExitStack) -> None:
    """`undo` collects what puts the values back. The caller's snapshot puts back the structure."""
    if subject.host.needs_unit_scaling:
        _warn_of_unit_scaling(subject, plan)
    attach(subject, plan.record, undo)
    subject.config.whitening, subject.config.pending = plan.whitening, False
    for target in subject.targets:
        (layers.write if plan.record.split else start.write)(target, plan.starts[target.name], undo)
    if plan.record.split:
        check_a_layer_computes_right(subject.targets)
    if plan.record.settings["offset"] == "weights":
        for target in subject.targets:
            offset.move_into_weights(target, undo)


def _warn_of_unit_scaling(subject: Subject, plan: Plan) -> None:
    # A split adapter has another rank too, so it cannot be loaded under the first config unnoticed.
    if not (plan.record.split or subject.has_default_config) and any(t.scaling != 1 for t in subject.targets):
        warn(
            "diffusers' files need a scaling of 1, so this adapter now has lora_alpha = r. Its weights fit "
            "the model's peft_config, and not the LoraConfig that you made. Make that one with lora_alpha = "
            "r and without rsLoRA, to use it as metadata or to load into."
        )
