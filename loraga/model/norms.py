"""Norms with running statistics, such as BatchNorm. In training mode they compute something else."""

from torch import nn


def held_in_eval_mode(model: nn.Module) -> list[nn.Module]:
    """Inside a module that trains. A whole model in eval mode says nothing: transformers loads it so."""

    def parent(path: str) -> nn.Module:
        return model.get_submodule(path.partition(".modules_to_save.")[0].rpartition(".")[0])

    return [norm for path, norm in _norms(model).items() if not norm.training and parent(path).training]


def that_train(model: nn.Module) -> set[nn.Module]:
    return {*_norms(model).values()} - {*held_in_eval_mode(model)}


def _norms(model: nn.Module) -> dict[str, nn.Module]:
    """Not the wrappers of `modules_to_save`, which pass their module's attributes on."""
    return {
        path: part
        for path, part in model.named_modules()
        if vars(part).get("track_running_stats") and ".original_module" not in path
    }
