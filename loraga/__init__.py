"""LoRA-GA initialisation for PEFT, in the time and memory of plain LoRA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loraga.errors import LoraGAError, LoraGAWarning

if TYPE_CHECKING:
    from loraga.api import init, report
    from loraga.checkpoint.describe import inspect
    from loraga.integrations.callback import LoraGACallback
    from loraga.integrations.hook import prepare
    from loraga.optim.create import create_optimizer
    from loraga.resuming import resume
    from loraga.serving.exporting import export
    from loraga.serving.merging import merge

__all__ = [
    "LoraGACallback",
    "LoraGAError",
    "LoraGAWarning",
    "create_optimizer",
    "export",
    "init",
    "inspect",
    "merge",
    "prepare",
    "report",
    "resume",
]

# Imported on first use, so that `loraga --help` and `merge` do not pay for torch.
_HOMES = {
    "LoraGACallback": "integrations.callback",
    "create_optimizer": "optim.create",
    "export": "serving.exporting",
    "init": "api",
    "inspect": "checkpoint.describe",
    "merge": "serving.merging",
    "prepare": "integrations.hook",
    "report": "api",
    "resume": "resuming",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loraga' has no attribute {name!r}")
    return getattr(import_module(f"loraga.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
