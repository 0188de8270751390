"""`prepare`: a config with which stock `get_peft_model` builds the LoRA-GA adapter."""

from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from torch import nn
from torch.distributed.tensor import DTensor

from loraga.adapter import start
from loraga.adapter.config import RecordedConfig
from loraga.adapter.install import Plan, restate_alpha
from loraga.adapter.split import layers, offset
from loraga.adapter.split.containers import splits_of
from loraga.adapter.split.guards import guard
from loraga.adapter.split.selfcheck import check_a_layer_computes_right
from loraga.checkpoint.fingerprint import check_same_base
from loraga.checkpoint.sizes import resized, same_size
from loraga.compat import peft_private
from loraga.compat.caller import calling_instance
from loraga.distributed.sharding import is_zero3
from loraga.distributed.team import Team
from loraga.errors import LoraGAError
from loraga.model import refusals, weights
from loraga.model.hosts import PeftHost
from loraga.model.kinds import find_targets
from loraga.model.snapshot import restored
from loraga.model.subject import has_adapter, open_subject, strip_wrappers
from loraga.model.targets import Target
from loraga.planning.plan import make_plan
from loraga.settings import Settings
from loraga.statistics.batches import LossFn


def prepare(
    model: nn.Module,
    dataloader: Iterable[Any],
    iters: int = 64,
    *,
    lora_config: LoraConfig | None = None,
    loss_fn: LossFn | None = None,
    adapter_name: str | None = None,
    group: Any = None,
    **options: Any,
) -> LoraConfig:
    """Estimate now, and leave the plain model unchanged. Takes the options of `init`.

    The config that comes back carries the factors. Its `r` and `lora_alpha` are a saved adapter's.
    """
    team = Team.join(group, model)
    with team.failing_together():
        settings = Settings.parse(iters=iters, **options)
        if has_adapter(model):
            raise LoraGAError("prepare takes a model without adapters. For a PeftModel, use loraga.init.")
        base = strip_wrappers(model)
        _check_not_sharded(base)
        with torch.inference_mode(False), restored(base):
            subject = open_subject(model, lora_config, adapter_name)
            plan = make_plan(subject, dataloader, loss_fn, settings, team)
            config = PreparedConfig.of(subject.config, plan.record.saved_sizes)
    config.base_model_name_or_path = None
    config.runtime_config.loraga = _Cargo(plan, peft_private.layer_factories(config))
    config.register_factory()
    return config


class _Cargo:
    """Rides on `runtime_config`: the one field that PEFT never saves, and `dataclasses.replace` keeps."""

    def __init__(self, plan: Plan, user_factories: Any) -> None:
        self.plan, self.user_factories = plan, user_factories

    def __deepcopy__(self, memo: Any) -> "_Cargo":
        return self  # it is large, and never changes


class PreparedConfig(RecordedConfig):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.register_factory()

    def register_factory(self) -> None:
        peft_private.set_layer_factories(self, {nn.Module: _create_layer})

    def before_it_is_added(self, addition: peft_private.Addition) -> None:
        """On a layer that already has an adapter PEFT calls no factory, and would make a plain LoRA."""
        if not addition.layers:
            self.follow(addition.model)
            return
        # A second name for its own adapter is how TRL makes a reference model. Only a split layer can
        # start again under the same name, since it still has its factors.
        is_own = _cargo_of(next(iter(addition.configs.values()))) is _cargo_of(self)
        is_twin = any(map(splits_of, addition.layers)) or addition.adapter != self.origin
        if not (is_own and self.origin and is_twin):
            raise LoraGAError(
                "A prepared config needs a model without adapters, and this one already has one. Call "
                "add_adapter(name, config) with a plain LoraConfig, then loraga.init(adapter_name=name)."
            )
        super().before_it_is_added(addition)


def _cargo_of(config: LoraConfig) -> _Cargo | None:
    return getattr(config.runtime_config, "loraga", None)


def _create_layer(base_layer: nn.Module, adapter: str, **kwargs: Any) -> nn.Module:
    config = peft_private.config_of_update((), kwargs)
    kwargs.pop("config", None)
    cargo = _cargo_of(config)
    if cargo is None or not same_size(vars(config), cargo.plan.record.saved_sizes):
        raise LoraGAError(
            "This config was rebuilt, or its rank or alpha changed, after loraga.prepare. Make changes in "
            "the lora_config that you pass to prepare."
        )
    _check_not_sharded(base_layer)
    record = cargo.plan.record
    trained = resized({"use_rslora": config.use_rslora, **kwargs}, 0.5 if record.split else 1)
    kwargs.update(r=trained["r"], lora_alpha=trained["lora_alpha"])
    layer = peft_private.create_layer(config, cargo.user_factories, base_layer, adapter, **kwargs)
    name = peft_private.name_being_adapted(kwargs)
    path = name.removesuffix(f".{kwargs['parameter_name']}") if kwargs.get("parameter_name") else name
    # One layer may hold others: attention its projection, and fused experts the wrapper before this one.
    for target in find_targets(layer, adapter, prefix=path):
        if adapter not in splits_of(target.layer):
            _initialise(target, cargo.plan)
    config.record, config.whitening, config.origin = record, cargo.plan.whitening, adapter
    if record.split and (peft_model := calling_instance(PeftModel)) is not None:
        guard(PeftHost(peft_model))
    return layer


def _initialise(target: Target, plan: Plan) -> None:
    values = plan.starts.get(target.name)
    shape = values and (values.factors["B"].shape[1], values.factors["A"].shape[2])
    if values is None or shape != (target.d_out, target.d_in):
        raise LoraGAError(
            f"loraga.prepare made no factors that fit {target.name}. Use its config, unchanged, on the model "
            "that it was prepared for."
        )
    if target.parameter("A").is_meta:
        raise LoraGAError("A prepared config needs real adapter weights: pass low_cpu_mem_usage=False.")
    sample = weights.sample_target(target)
    if sample is not None and not sample.quantised:  # one quantised layer alone is too noisy to judge
        recorded = {name: found for name, found in plan.record.fingerprint.items() if not found.quantised}
        check_same_base(recorded, {target.name: sample}, "This config")
    in_weights = plan.record.settings["offset"] == "weights"
    if in_weights and not weights.is_plain(target.weight):
        refusals.check_weights_mode(target.layer, [target])
    start.widen_to_fp32(target)
    (layers.create if plan.record.split else start.write)(target, values)
    restate_alpha(target, plan.record.saved_sizes)
    if plan.record.split and target.name == next(iter(plan.starts)):
        check_a_layer_computes_right([target])
    if in_weights:
        offset.move_into_weights(target)


def _check_not_sharded(module: nn.Module) -> None:
    if any(isinstance(p, DTensor) or is_zero3(p) for p in module.parameters()):
        raise LoraGAError(
            "prepare and its config need a model that is not sharded yet. Call get_peft_model with a plain "
            "LoraConfig, then loraga.init; or give the Trainer a loraga.LoraGACallback."
        )
