"""`init` and `report`."""

from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from torch import nn

from loraga.adapter.install import install
from loraga.distributed.team import Team
from loraga.errors import LoraGAError
from loraga.model.snapshot import restored_on_error
from loraga.model.subject import choose_adapter, find_peft_model, open_subject, strip_wrappers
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
    estimator: str = "streaming",
    offload: bool = False,
    offset: str = "adapter",
    direction: str = "ArB2r",
    scale: str = "stable",
    gamma: float = 16,
    seed: int = 0,
    adapter_name: str | None = None,
    strict: bool = False,
    progress: bool = True,
    group: Any = None,
    **unknown: Any,
) -> PeftModel:
    """Initialise a fresh LoRA adapter from the mean gradient of `iters` batches. Outputs do not change.

    A `PeftModel` is initialised in place and returned, with any wrapper that it came in. A plain model is
    first wrapped with `lora_config`. Under `torch.distributed`, call it on every rank.

    Args:
        lora_config: by default r=8, alpha 16, rsLoRA, on all linear layers.
        loss_fn: `loss_fn(model, batch)` returns a scalar; by default `model(**batch).loss`.
        estimator: "streaming" keeps each gradient's leading subspace; "exact" keeps it whole, in fp32.
        offload: keep the estimator's state in host memory.
        offset: "adapter" leaves the base weights alone; "weights" subtracts the offset from them.
        direction: which singular vectors go to A and to B: "ArB2r", "A2rBr", "ArBr" or "random".
        scale: the factors' norm: "stable", "unit", "gd" or "weightS".
        gamma: under "stable", the norm is d_out^(1/4) / sqrt(gamma).
        seed: for dropout, shuffling and the estimator. The global random state is not touched.
        adapter_name: by default the active adapter.
        strict: refuse, where otherwise a layer would get a fallback init.
        group: the process group to average over; by default all processes.

    Raises:
        LoraGAError: with the model as it was.
    """
    team = Team.join(group)
    with team.failing_together():
        settings = Settings.parse(
            iters=iters,
            estimator=estimator,
            offload=offload,
            offset=offset,
            direction=direction,
            scale=scale,
            gamma=gamma,
            seed=seed,
            strict=strict,
            progress=progress,
            **unknown,
        )
        with torch.inference_mode(False), restored_on_error(strip_wrappers(model)):
            subject = open_subject(model, lora_config, adapter_name)
            plan = make_plan(subject, dataloader, loss_fn, settings, team)
            team.share()  # no rank changes its model unless all can
            install(subject, plan)
    return subject.given


def report(model: nn.Module, adapter_name: str | None = None) -> Report:
    """What the init did to each layer, and what it cost. It survives saving and `resume`."""
    peft_model = find_peft_model(model)
    config = peft_model.peft_config[choose_adapter(peft_model, adapter_name)] if peft_model else None
    record = getattr(config, "record", None)
    if record is None or record.report is None:
        raise LoraGAError(
            "There is no report: loraga has not initialised this adapter, or it was resumed without its "
            "loraga.json. Call loraga.init first."
        )
    return record.report
