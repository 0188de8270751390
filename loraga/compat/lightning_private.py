"""What loraga must know of Lightning's and Fabric's insides. Neither need be installed."""

from typing import Any

from torch import nn


def allow_plain_backward(model: nn.Module) -> None:
    """Fabric's wrapper insists on its own backward, which scales the loss. Call it under a snapshot."""
    if hasattr(type(model), "_register_backward_hook"):
        vars(model)["_register_backward_hook"] = lambda tensor: tensor


def has_a_waiting_parent(trainer: Any) -> bool:
    """Under `ddp_spawn`, `ddp_fork` and `ddp_notebook`. The parent gets only a state dict back."""
    return hasattr(trainer.strategy.launcher, "_recover_results_in_main_process")


def loads_module_by_module(trainer: Any) -> bool:
    """`ModelParallelStrategy` looks up each Parameter and buffer of a whole checkpoint by its own key."""
    return hasattr(trainer.strategy, "_save_distributed_checkpoint")
