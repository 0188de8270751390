"""Norms with running statistics, such as BatchNorm. In training mode they compute something else."""

from dataclasses import dataclass
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from loraga.compat.peft_private import SavedModuleWrapper
from loraga.model.targets import unwrapped_name


def held_in_eval_mode(model: nn.Module) -> list[nn.Module]:
    """Norms, and frozen models such as a teacher, inside a module that trains. A whole model in eval mode
    says nothing: transformers loads it so."""

    def parent(path: str) -> nn.Module:
        return model.get_submodule(path.partition(".modules_to_save.")[0].rpartition(".")[0])

    norms = [norm for path, norm in _norms(model).items() if not norm.training and parent(path).training]
    frozen = [
        child
        for part in model.modules()
        if part.training and not isinstance(part, BaseTunerLayer | SavedModuleWrapper)  # those are PEFT's own
        for child in part.children()
        if not child.training and _is_frozen(child)
    ]
    return norms + [part for child in frozen for part in child.modules() if not part.training]


def _is_frozen(model: nn.Module) -> bool:
    has_an_adapter = any(isinstance(part, BaseTunerLayer) for part in model.modules())
    return not has_an_adapter and not any(parameter.requires_grad for parameter in model.parameters())


def that_train(model: nn.Module) -> set[nn.Module]:
    return {*_norms(model).values()} - {*held_in_eval_mode(model)}


def in_training_mode(model: nn.Module) -> set[nn.Module]:
    return {norm for norm in _norms(model).values() if norm.training}


@dataclass(frozen=True)
class UnsavedStatistics:
    """Each norm that an adapter's files leave out, with the batches that it had seen."""

    norms: tuple[tuple[str, nn.Module, int], ...] = ()

    @classmethod
    def of(cls, model: nn.Module) -> "UnsavedStatistics":
        unsaved = {path: norm for path, norm in _norms(model).items() if "modules_to_save." not in path}
        return cls(tuple((unwrapped_name(path), norm, _batches_seen(norm)) for path, norm in unsaved.items()))

    def changed(self) -> list[str]:
        return [name for name, norm, seen in self.norms if _batches_seen(norm) > seen]


def _batches_seen(norm: Any) -> int:
    count = getattr(norm, "num_batches_tracked", None)
    return 0 if count is None or count.is_meta or norm.momentum == 0 else int(count)


def _norms(model: nn.Module) -> dict[str, nn.Module]:
    """Not the wrappers of `modules_to_save`, which pass their module's attributes on."""
    return {
        path: part
        for path, part in model.named_modules()
        if vars(part).get("track_running_stats") and ".original_module" not in path
    }
