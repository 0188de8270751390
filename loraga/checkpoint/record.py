"""`loraga.json`, and the arithmetic between a trained config and the rank-2r one that is saved."""

import json
import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from loraga.checkpoint.fingerprint import Sample
from loraga.errors import LoraGAError
from loraga.reporting import Report

FORMAT_VERSION = 1
RECORD_FILE = "loraga.json"
SIZE_FIELDS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern")
# LoraConfig fields under which a layer's update is no longer the product of its factors.
UNSUPPORTED_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)


@dataclass
class Record:
    trained: dict[str, Any]  # r, lora_alpha, rank_pattern and alpha_pattern before they were doubled
    settings: dict[str, Any]
    fingerprint: dict[str, Sample]
    # For each `target_parameters` layer, by its path: the parameter's name and its number of experts.
    fused: dict[str, dict[str, Any]] = field(default_factory=dict)
    report: Report | None = None

    def continued(self, offset: str) -> "Record":
        """For the same run, resumed in the given offset mode."""
        return replace(self, settings={**self.settings, "offset": offset})

    def write(self, folder: Path) -> None:
        # Under several processes each may write the same folder, so none may leave half a file.
        partial = folder / f".{RECORD_FILE}.{os.getpid()}"
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}), encoding="utf-8")
        partial.replace(folder / RECORD_FILE)

    @classmethod
    def read(cls, folder: Path) -> "Record | None":
        path = folder / RECORD_FILE
        if not path.exists():
            return None
        data = read_json(path)
        version = data.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise LoraGAError(
                f"{path} has format version {version}, and this loraga reads up to {FORMAT_VERSION}. "
                "Upgrade loraga."
            )
        try:
            if version != FORMAT_VERSION:
                raise ValueError(f"format_version is {version!r}")
            return cls(
                trained={name: data["trained"][name] for name in SIZE_FIELDS},
                settings=dict(data["settings"]),
                fingerprint={name: Sample(**sample) for name, sample in data["fingerprint"].items()},
                fused=dict(data["fused"]),
                report=data["report"] and Report.from_dict(data["report"]),
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise LoraGAError(
                f"{path} is damaged ({error!r}). Restore it, or delete it to go on without the base "
                "model check."
            ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LoraGAError(f"Cannot read {path}: {error}") from error
    if not isinstance(data, dict):
        raise LoraGAError(f"{path} does not hold a JSON object.")
    return data


def offsets_the_base(init_lora_weights: object) -> bool:
    """Whether this value of PEFT's `init_lora_weights` changes the base weights."""
    return str(init_lora_weights).lower().startswith(("pissa", "olora", "corda", "astra", "lora_ga", "loftq"))


def resized(config: dict[str, Any], factor: float) -> dict[str, Any]:
    """A config's ranks times `factor`, with the alphas that keep every layer's scaling the same."""
    alpha_factor = math.sqrt(factor) if config.get("use_rslora") else factor

    def alpha(value: float) -> float:
        scaled = value * alpha_factor
        return round(scaled) if math.isclose(scaled, round(scaled), rel_tol=1e-12) else scaled

    return {
        "r": int(config["r"] * factor),
        "lora_alpha": alpha(config["lora_alpha"]),
        "rank_pattern": {key: int(r * factor) for key, r in (config.get("rank_pattern") or {}).items()},
        "alpha_pattern": {key: alpha(value) for key, value in (config.get("alpha_pattern") or {}).items()},
    }


def same_size(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two configs have the same ranks and alphas, to rounding."""

    def rounded(config: dict[str, Any]) -> Any:
        return json.loads(json.dumps(resized(config, 1)), parse_float=lambda text: f"{float(text):.9g}")

    return rounded(first) == rounded(second)
