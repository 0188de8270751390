"""Putting a planned init, or the empty frame for one, on a whole model."""

from contextlib import ExitStack
from dataclasses import dataclass

from loraga.adapter.config import WidenedConfig
from loraga.adapter.split import layers, offset
from loraga.adapter.split.guards import guard
from loraga.checkpoint.record import Record
from loraga.model.subject import Subject


@dataclass
class Plan:
    starts: dict[str, layers.Start]  # by Target.name
    record: Record


def attach(subject: Subject, record: Record) -> None:
    """Widen the model to rank 2r, ready for `install` or for a checkpoint to be loaded."""
    for target in subject.targets:
        layers.attach(target)
    config = subject.config if is_attached(subject) else WidenedConfig.of(subject.config)
    config.record, config.origin = record, subject.adapter
    subject.peft_model.peft_config[subject.adapter] = config
    guard(subject.peft_model)


def is_attached(subject: Subject) -> bool:
    return getattr(subject.config, "record", None) is not None


def install(subject: Subject, plan: Plan) -> None:
    """If this is interrupted it puts the values back; the caller's snapshot puts back the structure."""
    attach(subject, plan.record)
    with ExitStack() as undo:
        for target in subject.targets:
            layers.write(target, plan.starts[target.name], undo)
        if plan.record.settings["offset"] == "weights":
            for target in subject.targets:
                undo.callback(offset.release, target.layer)
                offset.move_into_weights(target)
        undo.pop_all()
