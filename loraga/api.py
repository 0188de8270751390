"""`init` and `report`."""

from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig
from torch import nn

from loraga.adapter.install import install
from loraga.distributed.team import Team
from loraga.errors import LoraGAError
from loraga.model.snapshot import restored_on_error
from loraga.model.subject import initialised_config, open_subject, strip_wrappers
from loraga.planning.plan import make_plan
from loraga.reporting import Report
from loraga.settings import Settings
from loraga.statistics.batches import LossFn


def init(
    model: nn.Module,
    dataloader: Iterable[Any],
    iters: int = 64,
    *,
    lora_config: LoraConfig | None = None,
    loss_fn: LossFn | None = None,
    adapter_name: str | None = None,
    group: Any = None,
    **options: Any,
) -> Any:
    """Initialise a fresh LoRA adapter from the gradients of `iters` batches. Outputs do not change.

    A model with an adapter is initialised in place and returned, with any wrapper that it came in. A plain
    model first gets one from `lora_config`. Under `torch.distributed`, call it on every rank.

    Args:
        lora_config: by default r=8, alpha 16, rsLoRA, on all linear layers.
        loss_fn: `loss_fn(model, batch)` returns a scalar; by default `model(**batch).loss`.
        adapter_name: by default the active adapter.
        group: the process group to average over; by default all processes.
        options: `recipe="whitened"`, `seed`, `strict` and the other fields of `loraga.settings.Settings`.

    Raises:
        LoraGAError: with the model as it was.
    """
    team = Team.join(group, model)
    with team.failing_together():
        settings = Settings.parse(iters=iters, **options)
        with torch.inference_mode(False), restored_on_error(strip_wrappers(model)) as undo:
            subject = open_subject(model, lora_config, adapter_name)
            plan = make_plan(subject, dataloader, loss_fn, settings, team)
            team.share()  # no rank changes its model unless all can
            install(subject, plan, undo)
    return subject.given


def report(model: nn.Module, adapter_name: str | None = None) -> Report:
    """What the init did to each layer, and what it cost. It survives saving and `resume`."""
    config = initialised_config(model, adapter_name)
    if config is None or config.record.report is None:
        raise LoraGAError(
            "There is no report: loraga has not initialised this adapter, or it was resumed without its "
            "loraga.json. Call loraga.init first."
        )
    return config.record.report
