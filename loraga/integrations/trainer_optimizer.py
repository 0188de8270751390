"""The optimizer's half of a recipe, inside a Trainer. Whatever the user has set there wins."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import partial
from itertools import product
from statistics import median
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from loraga.errors import LoraGAError, warn
from loraga.model.subject import Subject, open_subject
from loraga.optim import rate, rise, timing
from loraga.optim.adam import HIDDEN_FACTORS, WhitenedAdam
from loraga.optim.batch import batches_in_a_pass
from loraga.optim.create import coordinates
from loraga.optim.groups import Groups, trained_parameters
from loraga.statistics.batches import length_of

# The paper trains T5-base at twice the rule's rate. There is more room below, for wider models.
MOST_ABOVE, MOST_BELOW = 5, 10
_PLAIN_ADAMW = ("adamw_torch", "adamw_torch_fused")
_TAKEN_OVER = ("lr", "betas", "eps", "weight_decay", "params", "optimizer_dict")  # the last two are groups


class _Choices(NamedTuple):
    rate: bool = False
    betas: tuple[float, float] | None = None


def is_default(args: Any, *names: str) -> bool:
    defaults = {field.name: field.default for field in fields(args)}
    return all(getattr(args, name, None) == defaults.get(name) for name in names)


def offer_optimizer(trainer: Any, adapter: str) -> None:
    """Before training starts: a checkpoint's state is loaded into it ahead of any later event."""
    if trainer.args.optim in _PLAIN_ADAMW and not trainer.is_deepspeed_enabled:
        usual = trainer.get_optimizer_cls_and_kwargs
        trainer.get_optimizer_cls_and_kwargs = partial(_in_place_of_adamw, usual, trainer, adapter)


def _in_place_of_adamw(usual: Any, trainer: Any, adapter: str, *arguments: Any, **named: Any) -> Any:
    """A subclass may have another class or rate, or groups of its own, as sentence-transformers' has."""
    (cls, theirs), args = usual(*arguments, **named), trainer.args
    if cls is not AdamW or theirs.get("lr") != args.learning_rate:
        return cls, theirs
    options = {name: theirs[name] for name in _TAKEN_OVER if name in theirs}
    options = {"betas": (args.adam_beta1, args.adam_beta2), "max_grad_norm": args.max_grad_norm} | options
    # Looked up late, since `model_init` makes the model anew.
    return _AdamForTrainer, options | {"subject": lambda: open_subject(trainer.model, None, adapter)}


class _AdamForTrainer(WhitenedAdam):
    def __init__(
        self, trainer_groups: list[dict[str, Any]], subject: Callable[[], Subject], **options: Any
    ) -> None:
        """Trainer's groups say what decays. They are split further, since the kinds get different rates."""
        factors, head, _ = trained_parameters(subject())
        kinds = dict.fromkeys(factors, "factor") | dict.fromkeys(head, "head")
        groups = [
            group | {"params": members}
            for kind in ("factor", "head", None)
            for group in trainer_groups
            if (members := [p for p in group["params"] if kinds.get(p) == kind])
        ]
        super().__init__(groups, coordinates=lambda: coordinates(subject()), **options)


def unwrapped(optimizer: Any) -> Any:
    return unwrapped(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def has_whitened_step(trainer: Any) -> bool:
    return isinstance(unwrapped(trainer.optimizer), WhitenedAdam)


def starts_anew(trainer: Any) -> bool:
    """Trainer resumes from a checkpoint of `save_only_model` too, with a new optimizer and schedule."""
    return trainer.state.global_step == 0 or getattr(_scheduler(trainer), "last_epoch", None) == 0


def has_default_rate(trainer: Any) -> bool:
    """A subclass may have built the optimizer with rates of its own."""
    optimizer, default = unwrapped(trainer.optimizer), trainer.args.learning_rate
    rates = [getattr(optimizer, "defaults", {}).get("lr") or default]
    if starts_anew(trainer) and not _our_choices(trainer).rate:
        rates += [group.get("initial_lr", default) for group in optimizer.param_groups]
    as_configured = all(math.isclose(each, default, rel_tol=1e-6) for each in rates)
    return as_configured and is_default(trainer.args, "learning_rate")


def warn_if_the_checkpoint_overrides(trainer: Any, lr: float) -> None:
    if (saved := unwrapped(trainer.optimizer).param_groups[0].get("initial_lr", lr)) != lr:
        warn(f"The run goes on at its checkpoint's rate of {saved:.2g}, and not at the callback's {lr:.2g}.")


def warn_if_only_the_init_applies(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        warn(HIDDEN_FACTORS)
    elif not has_whitened_step(trainer):
        warn(
            f"The trainer's optimizer is {type(unwrapped(trainer.optimizer)).__name__}, so only the whitened "
            "init applies. For the whole recipe leave `optim` and `optimizers` at their defaults, and give "
            "the callback to the trainer's constructor."
        )


def begin_run(trainer: Any) -> None:
    if isinstance(optimizer := unwrapped(trainer.optimizer), _AdamForTrainer):
        if trainer.state.global_step == 0:  # a second `train()` starts the schedule again
            optimizer.state.clear()
            for group in optimizer.param_groups:
                rise.allow(group, rise.Limits())
        # Trainer counts its steps only as training begins, and a resumed run may have more of them.
        for group in optimizer.param_groups:
            group["steps"] = trainer.state.max_steps


def adopt_schedule(trainer: Any, subject: Subject, rate_is_chosen: bool) -> None:
    """A schedule's function is not saved in a checkpoint, so a resumed run needs this too."""
    scheduler = _scheduler(trainer)
    if trainer._created_lr_scheduler and isinstance(scheduler, LambdaLR):
        groups = _groups(trainer, subject)
        if _has_default_schedule(trainer, scheduler):
            scheduler.lr_lambdas = groups.schedules()
        elif rate_is_chosen:
            scheduler.lr_lambdas = groups.held_back_for_a_head(scheduler.lr_lambdas)
        _set_peaks(trainer, rise.follow(scheduler, unwrapped(trainer.optimizer)).base_lrs)


def _has_default_schedule(trainer: Any, scheduler: LambdaLR) -> bool:
    """A line down from the peak. The arguments alone do not tell, since a subclass may make its own."""
    steps = trainer.state.max_steps
    probes = product(scheduler.lr_lambdas, (0, steps // 4, steps - 1))
    is_line = all(math.isclose(share(step), 1 - step / steps) for share, step in probes)
    return is_line and is_default(trainer.args, "lr_scheduler_type")


def adopt_rate(trainer: Any, subject: Subject, lr: float | None) -> None:
    """As the optimizer starts. With `lr` None it is chosen."""
    optimizer = unwrapped(trainer.optimizer)
    if lr is not None:
        _set_peaks(trainer, [lr] * len(optimizer.param_groups))
        _warn_if_the_floor_moves(trainer, lr)
        return
    is_adam = all("betas" in group for group in optimizer.param_groups)
    if not is_adam or not isinstance(_scheduler(trainer), LambdaLR):
        warn("loraga chooses a rate only for Adam on one of Trainer's usual schedules. Set learning_rate.")
        return
    peak, groups = _chosen_rate(trainer, subject), _groups(trainer, subject)
    if not subject.config.record.split and not isinstance(optimizer, WhitenedAdam):
        peak *= rate.SHARE_FOR_PLAIN_ADAM
    # TRL's trainers of preferences and rewards have this weight for the distance from a reference model.
    if hasattr(trainer.args, "beta"):
        warn(
            f"loraga chose a rate of {peak:.2g}, by a rule that was fitted on supervised losses and may be "
            f"too high for {type(trainer).__name__}. Set learning_rate."
        )
    else:
        groups.allow_rise(peak)
    _set_peaks(trainer, groups.peaks(peak))
    _warn_if_the_floor_moves(trainer, peak)


def adopt_pace(trainer: Any, subject: Subject) -> None:
    """Once the rate is set. An optimizer from `create_optimizer` has its own."""
    if isinstance(optimizer := unwrapped(trainer.optimizer), _AdamForTrainer):
        factors = optimizer.param_groups[0]
        _groups(trainer, subject).set_pace(factors.get("initial_lr", factors["lr"]))


def _warn_if_the_floor_moves(trainer: Any, peak: float) -> None:
    """Trainer has already turned it into a share of `learning_rate`."""
    options, configured = trainer.args.lr_scheduler_kwargs or {}, trainer.args.learning_rate
    for name in ("min_lr", "lr_end"):
        if options.get(name) and peak != configured and isinstance(_scheduler(trainer), LambdaLR):
            warn(
                f"The schedule's {name} counts as a share of learning_rate, and the peak is now {peak:.2g}, "
                f"so it ends at {options[name] / configured * peak:.2g} and not {options[name]:.2g}. Give "
                "the rate as learning_rate, or the floor as min_lr_rate."
            )


def _groups(trainer: Any, subject: Subject) -> Groups:
    run = trainer.state.max_steps, _batches_per_step(trainer, subject)
    return Groups(unwrapped(trainer.optimizer), subject, *run)


def _chosen_rate(trainer: Any, subject: Subject) -> float:
    return rate.chosen_rate(subject, trainer.state.max_steps, _batches_per_step(trainer, subject))


def _batches_per_step(trainer: Any, subject: Subject) -> float:
    in_an_epoch = length_of(trainer.callback_handler.train_dataloader) or math.inf  # a step ends with it
    passes = min(trainer.args.gradient_accumulation_steps, in_an_epoch) * max(1, trainer.args.n_gpu)
    return passes * batches_in_a_pass(subject, device_batch_size(trainer))


def device_batch_size(trainer: Any) -> int:
    """As `auto_find_batch_size` has left it. Under DataParallel the trainer's is for all the GPUs."""
    return max(1, trainer._train_batch_size // max(1, trainer.args.n_gpu))


def adopt_betas(trainer: Any) -> None:
    args = trainer.args
    if is_default(args, "adam_beta1", "adam_beta2"):
        unset = (args.adam_beta1, args.adam_beta2), _our_choices(trainer).betas
        for group in unwrapped(trainer.optimizer).param_groups:
            if tuple(group.get("betas", ())) in unset:
                group["betas"] = timing.chosen_betas(trainer.state.max_steps)


def note_our_choices(trainer: Any, rate_is_chosen: bool) -> None:
    """Trainer keeps its optimizer for a second `train()`, which must not take them for the user's."""
    betas = timing.chosen_betas(trainer.state.max_steps)
    unwrapped(trainer.optimizer).loraga_chose = _Choices(rate_is_chosen, betas)


def _our_choices(trainer: Any) -> _Choices:
    return getattr(unwrapped(trainer.optimizer), "loraga_chose", _Choices())


def _scheduler(trainer: Any) -> Any:
    return getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)


def _set_peaks(trainer: Any, peaks: list[Any]) -> None:
    scheduler, groups = _scheduler(trainer), unwrapped(trainer.optimizer).param_groups
    shares = [1.0] * len(groups)
    if isinstance(scheduler, LambdaLR):
        shares = [share(scheduler.last_epoch) for share in scheduler.lr_lambdas]
    for group, peak, share in zip(groups, peaks, shares, strict=True):
        group["initial_lr"] = peak
        # torchao's optimizers keep their rate in a tensor.
        group["lr"] = group["lr"].fill_(peak * share) if isinstance(group["lr"], Tensor) else peak * share
    if hasattr(scheduler, "base_lrs"):
        scheduler.base_lrs, scheduler._last_lr = list(peaks), [float(group["lr"]) for group in groups]


def warn_of_far_rate(trainer: Any, subject: Subject) -> None:
    """For LoRA-GA, whose rates are far below plain LoRA's."""
    settings = subject.config.record.settings
    given = _adam_rate(subject, trainer.optimizer, trainer.args.learning_rate)
    if not given or settings.get("scale") != "stable":  # the rule was not measured for anything else
        return
    gamma = settings["gamma"]
    rule = median(rate.lora_ga_rule(scaling=t.scaling, rank=t.rank, gamma=gamma) for t in subject.targets)
    advised = rule
    with suppress(LoraGAError):  # there may be no statistics to choose from
        advised = _chosen_rate(trainer, subject)  # it also knows the layers, the batch and the run's length
    if not min(rule / MOST_BELOW, advised / 2) <= given <= max(rule * MOST_ABOVE, advised * 2):
        outcome = "oscillate or end higher" if given > advised else "fall slowly"
        warn(
            f"The learning rate is {given:.2g}, and about {advised:.2g} suits this LoRA-GA run, so the loss "
            f"may {outcome}. Plain LoRA's rates do not carry over: search near {advised:.2g}, or give the "
            'callback lr="auto".'
        )


def _adam_rate(subject: Subject, optimizer: Any, configured_rate: float) -> float | None:
    """The adapter's rate before any schedule, or None if the optimizer is not of Adam's kind."""
    groups = [group for group in getattr(optimizer, "param_groups", []) if "betas" in group]
    factor = subject.targets[0].parameter("A")
    for group in groups:
        if any(parameter is factor for parameter in group["params"]):
            return float(group.get("initial_lr", group["lr"]))
    return configured_rate if groups else None  # DeepSpeed's groups hold flat copies
