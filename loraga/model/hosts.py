"""One class for each way to hold an adapter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from peft import PeftMixedModel, PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn

from loraga.compat import peft_private
from loraga.errors import LoraGAError


def is_from(model: Any, package: str) -> bool:
    """Judged by its classes' homes, so that the package need not be installed."""
    return any(cls.__module__.partition(".")[0] == package for cls in type(model).__mro__)


def takes_diffusers_adapters(model: Any) -> bool:
    """Some of its models, such as UNet2DModel, have no calls to add or save one."""
    return is_from(model, "diffusers") and hasattr(model, "add_adapter")


@dataclass
class Host:
    """A model with the layers put straight into it, as `inject_adapter_in_model` leaves it."""

    model: Any  # the module that has the `peft_config`

    key_prefix: ClassVar[str] = ""  # of the base model's keys in this model's state dict
    saves_peft_folders: ClassVar[bool] = False  # with its `save_pretrained`
    needs_unit_scaling: ClassVar[bool] = False

    @property
    def base_model(self) -> nn.Module:
        return self.model

    @property
    def configs(self) -> dict[str, Any]:
        return self.model.peft_config

    @property
    def active_adapters(self) -> list[str]:
        layers = (module for module in self.model.modules() if isinstance(module, BaseTunerLayer))
        return list(dict.fromkeys(name for layer in layers for name in layer.active_adapters))

    def activate(self, adapter: str) -> None:
        for module in self.model.modules():
            if isinstance(module, BaseTunerLayer | peft_private.SavedModuleWrapper):
                module.set_adapter(adapter)

    def saved_folders(self, folder: Path, arguments: dict[str, Any]) -> dict[str, Path]:
        """Where a call of `save_pretrained` has put each adapter."""
        return dict.fromkeys(self.active_adapters, folder)


class TransformersHost(Host):
    """After transformers' `add_adapter`, which is also sentence-transformers'."""

    saves_peft_folders = True


class DiffusersHost(Host):
    # Its files need not say what the scaling is, and then its loader takes it to be 1.
    needs_unit_scaling = True


class PeftHost(Host):
    key_prefix = "base_model.model."
    saves_peft_folders = True

    @property
    def base_model(self) -> nn.Module:
        return self.model.base_model.model

    @property
    def active_adapters(self) -> list[str]:
        return self.model.active_adapters

    def activate(self, adapter: str) -> None:
        self.model.set_adapter(adapter)

    def saved_folders(self, folder: Path, arguments: dict[str, Any]) -> dict[str, Path]:
        adapters = arguments.get("selected_adapters") or self.configs
        return {name: folder if name == "default" else folder / name for name in adapters}


def host_of(model: Any) -> Host:
    if isinstance(model, PeftModel):
        return PeftHost(model)
    if takes_diffusers_adapters(model):
        return DiffusersHost(model)
    return TransformersHost(model) if getattr(model, "_hf_peft_config_loaded", False) else Host(model)


def find_host(model: nn.Module) -> Host | None:
    """The one host in `model`, or None if it has no adapter."""
    modules = list(model.modules())
    if not any(isinstance(module, BaseTunerLayer | PeftModel) for module in modules):
        return None
    found = [module for module in modules if isinstance(module, PeftModel)] or [
        module
        for module in modules
        if "peft_config" in vars(module) and not isinstance(module, BaseTuner | PeftMixedModel)
    ]
    if len(found) > 1:
        raise LoraGAError(
            f"The model holds {len(found)} PEFT models. Pass them one at a time, with a loss_fn that runs "
            "the whole model."
        )
    if not found:
        raise LoraGAError(
            "The model has adapter layers but no peft_config. Pass the model that the adapter was added to, "
            "or one without adapters."
        )
    return host_of(found[0])
