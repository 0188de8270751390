"""What is checked and recorded about a model before any batch runs or any checkpoint loads."""

from dataclasses import asdict, replace

import torch

from loraga.adapter import install
from loraga.adapter.split.containers import splits_of
from loraga.adapter.split.offset import rounding_warning
from loraga.checkpoint.fingerprint import Sample
from loraga.checkpoint.record import Record
from loraga.checkpoint.sizes import resized, unscaled
from loraga.compat.torch_versions import uses_tf32
from loraga.distributed.sharding import fsdp_dtypes, is_partitioned, reshard
from loraga.distributed.team import Team, has_process_group
from loraga.errors import LoraGAError, listed, warn
from loraga.launcher import launched_processes
from loraga.model import refusals, weights
from loraga.model.hosts import is_from
from loraga.model.new_modules import unsaved_new_modules
from loraga.model.snapshot import autocast_dtypes
from loraga.model.subject import Subject
from loraga.model.targets import unwrapped_name
from loraga.model.topology import Topology, check_ranks_agree
from loraga.recipes import RECIPES
from loraga.settings import Settings

_SAVE_THEIR_OWN = ("sentence_transformers", "lightning", "pytorch_lightning")


def check_fresh(subject: Subject) -> None:
    reshard(subject.runner)
    refusals.check_in_memory(subject.runner)
    refusals.check_layers(subject.targets)
    refusals.check_saved_modules(subject.base_model, subject.adapter)
    refusals.check_base_is_original(subject.host.configs)
    if install.is_initialised(subject):
        raise LoraGAError(
            f"Adapter {subject.adapter!r} is already initialised, and would be overwritten. Train it as it "
            "is, or start again from the base model with the LoraConfig that you first made."
        )
    if getattr(subject.config, "is_doubled", False):
        raise LoraGAError(
            "This config comes from an initialised model, so its rank is doubled. Pass the LoraConfig that "
            "you first made."
        )
    for target in subject.targets:
        for adapter, split in splits_of(target.layer).items():
            if adapter != subject.adapter and split.in_weights:
                raise LoraGAError(
                    f"Adapter {adapter!r} keeps its offset in the base weights. To have several LoRA-GA "
                    'adapters on one model, use offset="adapter".'
                )
    refusals.check_untrained(subject.targets)


def check_offset(subject: Subject, settings: Settings) -> None:
    if settings.offset != "weights":
        return
    refusals.check_weights_mode(subject.base_model, subject.targets)
    kinds = {target.device.type for target in subject.targets}
    dtypes = {target.weight.dtype for target in subject.targets}
    dtypes.update(autocast_dtypes(kinds).values())
    dtypes |= fsdp_dtypes(subject.runner)
    coarse: list[torch.dtype | str] = ["TF32"] * any(uses_tf32(target.device) for target in subject.targets)
    coarse += dtypes & {torch.float16, torch.bfloat16}
    if coarse:
        if settings.strict:
            raise LoraGAError(rounding_warning(coarse.pop()))
        warn(rounding_warning(coarse.pop()))


def check_can_run(subject: Subject) -> None:
    """ZeRO-3 partitions a model as it loads, but only the engine's hooks gather it again."""
    parameters = subject.runner.parameters()
    if any(map(is_partitioned, parameters)) and not any(
        m._forward_pre_hooks for m in subject.runner.modules()
    ):
        raise LoraGAError(
            "ZeRO-3 has partitioned the weights, and there is no engine yet to gather them. Call "
            "loraga.init after deepspeed.initialize, or give the Trainer a loraga.LoraGACallback."
        )


def warn_of_unsaved_parameters(subject: Subject, training_norms: set[torch.nn.Module]) -> None:
    saved = ("lora_", "modules_to_save.", "trainable_tokens_") + ("bias",) * (subject.config.bias != "none")
    # Some libraries save what is around the model too.
    saves_it_all = any(is_from(subject.runner, name) for name in _SAVE_THEIR_OWN)
    model = subject.base_model if saves_it_all or subject.runner is subject.host.model else subject.runner
    parameters = model.named_parameters()
    if lost := [
        name for name, p in parameters if p.requires_grad and not any(part in name for part in saved)
    ]:
        warn(
            f"These parameters will train, but PEFT's save_pretrained leaves them out: {listed(lost, 3)}. "
            "List their modules in modules_to_save, save them yourself, or freeze them."
        )
    if drifting := [
        unwrapped_name(name)
        for name, module in model.named_modules()
        if module in training_norms and getattr(module, "momentum", 0) != 0 and "modules_to_save." not in name
    ]:
        warn(
            f"In training mode the running statistics of {listed(drifting, 3)} change, and PEFT's "
            "save_pretrained leaves them out. List those in modules_to_save, or put them alone in eval mode "
            "before the init, and keep them so."
        )
    if new := unsaved_new_modules(subject.base_model):
        warn(
            f"The base's checkpoint seems to lack them, so {listed(new, 3)} may start random on each load, "
            "and a saved adapter would then give other outputs. List them in modules_to_save."
        )


def check_the_processes_have_met(settings: Settings) -> None:
    """DDP would later hand out rank 0's factors, but not its whitening or its rate."""
    if (launched := launched_processes()) == 1 or has_process_group():
        return
    message = (
        f"WORLD_SIZE is {launched}, but there is no process group yet, so each process would have an init "
        "and a chosen rate of its own, and the replicas would drift apart. Make the Accelerator or call "
        "init_process_group first. For separate runs, unset WORLD_SIZE."
    )
    if not RECIPES[settings.recipe].has_offset:
        raise LoraGAError(message)
    warn(message)  # with a rate of the user's, rank 0's init is right for all


def read_topology(subject: Subject, settings: Settings, team: Team) -> Topology:
    topology = Topology(subject.runner, subject.targets, team)
    check_ranks_agree(
        team,
        [(target.name, target.shape("A"), target.shape("B"), target.scaling) for target in subject.targets],
        "The ranks hold different layers or adapters. Pipeline parallelism is not supported; for separate "
        "models, pass each its own group.",
    )
    check_ranks_agree(
        team,
        (
            settings.recipe,
            settings.estimator,
            settings.offset,
            settings.direction,
            settings.scale,
            settings.gamma,
        ),
        "The ranks were given different options. Pass the same ones on every rank.",
    )
    return topology


def new_record(subject: Subject, settings: Settings, team: Team) -> Record:
    return replace(blank_record(subject, settings), fingerprint=read_fingerprint(subject, team))


def read_fingerprint(subject: Subject, team: Team) -> dict[str, Sample]:
    fingerprint = weights.fingerprint(subject.base_model, subject.targets)
    check_ranks_agree(
        team,
        [sample for sample in fingerprint.values() if not sample.quantised],
        "The ranks hold different base weights. Pipeline parallelism is not supported. Load the same model "
        "on every rank, or wrap it in DDP first; for separate models, pass each its own group.",
    )
    return fingerprint


def blank_record(subject: Subject, settings: Settings) -> Record:
    """With no fingerprint, so it reads no weight."""
    fused = {
        target.path: {"parameter": target.name, "experts": target.layout.experts}
        for target in subject.targets
        if target.parameter_name
    }
    config = subject.config
    if install.is_attached(subject) and config.record.recipe != settings.recipe:
        raise LoraGAError(
            f"This adapter has been set up for recipe={config.record.recipe!r}, not {settings.recipe!r}. Use "
            "that recipe, or start again from the base model."
        )
    trained = config.record.trained if install.is_attached(subject) else resized(vars(config), 1)
    return Record(
        trained=unscaled(trained) if subject.host.needs_unit_scaling else trained,
        settings={
            name: value for name, value in asdict(settings).items() if name not in ("progress", "recipe")
        },
        fingerprint={},
        fused=fused,
        recipe=settings.recipe,
        split=RECIPES[settings.recipe].has_offset,
    )
