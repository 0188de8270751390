"""An axolotl plug-in. Name it under `plugins:`, and put the callback's options under `loraga:`."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from loraga.errors import LoraGAError
from loraga.integrations.callback import LoraGACallback

_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")


class Arguments(BaseModel):
    loraga: dict[str, Any] | None = None


class LoraGAPlugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.Arguments"

    def pre_model_load(self, cfg: Any) -> None:
        """axolotl switches its kernels on by itself where it can."""
        if on := [name for name in _KERNELS if cfg.get(name)]:
            raise LoraGAError(f"The init cannot see through axolotl's kernels. Set {', '.join(on)} to false.")

    def add_callbacks_pre_trainer(self, cfg: Any, model: Any) -> list[LoraGACallback]:
        options: dict[str, Any] = {"recipe": "whitened", "iters": 8} | dict(cfg.get("loraga") or {})
        return [LoraGACallback(**options)]
