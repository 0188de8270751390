"""The options of an initialisation, checked before any work starts."""

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from loraga.errors import LoraGAError, suggest

CHOICES = {
    "recipe": ("lora-ga", "whitened"),
    "estimator": ("streaming", "exact"),
    "offset": ("adapter", "weights"),
    "direction": ("ArB2r", "A2rBr", "ArBr", "random"),
    "scale": ("stable", "unit", "gd", "weightS"),
}
LORA_GA_ONLY = ("offset", "direction", "scale", "gamma")
PAPER_LORA: dict[str, Any] = {"r": 8, "lora_alpha": 16, "use_rslora": True, "target_modules": "all-linear"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The one list of them. `init`, `prepare`, the callback and the config file's `init:` all take these."""

    iters: int = 64  # batches to read, on each rank
    recipe: str = "lora-ga"
    estimator: str = "streaming"  # keeps each gradient's leading subspace; "exact" keeps it whole, in fp32
    offload: bool = False  # keep the estimator's state in host memory
    offset: str = "adapter"  # leaves the base weights alone; "weights" subtracts the offset from them
    direction: str = "ArB2r"  # which singular vectors go to A and to B
    scale: str = "stable"  # the factors' norm
    gamma: float = 16  # under "stable", the norm is d_out^(1/4) / sqrt(gamma)
    seed: int = 0  # for dropout, shuffling and the estimator. The global random state is not touched
    strict: bool = False  # refuse, where otherwise a layer would get a fallback init
    progress: bool = True

    @classmethod
    def parse(cls, **options: Any) -> "Settings":
        """Like the constructor, but a misspelt name is a refusal that lists the right ones."""
        valid = [field.name for field in fields(cls)]
        for name in options:
            if name not in valid:
                raise LoraGAError(f"Unknown option {name!r}: {suggest(name, valid)}")
        return cls(**options)

    def __post_init__(self) -> None:
        for name, valid in CHOICES.items():
            value = getattr(self, name)
            if value not in valid:
                raise LoraGAError(f"Unknown {name} {value!r}: {suggest(value, valid)}")
        for name in ("offload", "strict", "progress"):
            if not isinstance(getattr(self, name), bool):
                raise LoraGAError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if not _is_a(self.iters, Integral) or self.iters < 1:
            raise LoraGAError(f"iters must be a whole number of batches, 1 or more, not {self.iters!r}.")
        if not _is_a(self.gamma, Real) or not 0 < self.gamma < math.inf:
            raise LoraGAError(f"gamma must be a finite number above 0, not {self.gamma!r}.")
        if not _is_a(self.seed, Integral) or not 0 <= self.seed < 2**63:
            raise LoraGAError(f"seed must be a whole number from 0 to 2**63 - 1, not {self.seed!r}.")
        for name in LORA_GA_ONLY:
            if self.recipe != "lora-ga" and getattr(self, name) != getattr(Settings, name):
                raise LoraGAError(f'{name} is an option of recipe="lora-ga" only. Leave it out.')
        # A sweep passes NumPy scalars, which JSON cannot save.
        for name, plain in (("iters", int), ("seed", int), ("gamma", float)):
            object.__setattr__(self, name, plain(getattr(self, name)))


def _is_a(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
