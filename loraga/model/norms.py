"""Norms with running statistics, such as BatchNorm. In training mode they compute something else."""

from collections.abc import Mapping
from dataclasses import dataclass

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from loraga.compat.peft_private import SavedModuleWrapper
from loraga.compat.torch_private import own_buffers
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
    """Each norm that an adapter's files leave out: its name, its buffers, and its running mean as it was.
    Not the module, since the config that holds this is copied and pickled."""

    norms: tuple[tuple[str, Mapping[str, Tensor], Tensor], ...] = ()

    @classmethod
    def of(cls, model: nn.Module) -> "UnsavedStatistics":
        return cls(
            tuple(
                (unwrapped_name(path), own_buffers(norm), mean.to("cpu", copy=True))
                for path, norm in _norms(model).items()
                if isinstance(mean := own_buffers(norm).get("running_mean"), Tensor)
                and not (mean.is_meta or "modules_to_save." in path)
            )
        )

    def changed(self) -> list[str]:
        return [name for name, buffers, was in self.norms if _differs(buffers["running_mean"], was)]


def _differs(mean: Tensor, was: Tensor) -> bool:
    """By more than a cast to bf16 and back would explain."""
    return not mean.is_meta and not mean.cpu().float().allclose(was.float(), rtol=2**-7, atol=2**-24)


def _norms(model: nn.Module) -> dict[str, nn.Module]:
    """Not the wrappers of `modules_to_save`, which pass their module's attributes on."""
    return {
        path: part
        for path, part in model.named_modules()
        if vars(part).get("track_running_stats") and ".original_module" not in path
    }
