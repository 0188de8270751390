"""The arithmetic between configs that give each layer the same scaling."""

import json
import math
from typing import Any

Sizes = dict[str, Any]  # a config's r, lora_alpha, rank_pattern, alpha_pattern and use_rslora


def resized(config: dict[str, Any], factor: float) -> Sizes:
    """A config's ranks times `factor`, with the alphas to match."""
    sizes = _with_alphas_times(config, math.sqrt(factor) if config.get("use_rslora") else factor)
    ranks = {key: int(r * factor) for key, r in sizes["rank_pattern"].items()}
    return sizes | {"r": int(config["r"] * factor), "rank_pattern": ranks}


def portable(config: dict[str, Any]) -> Sizes:
    """Without rsLoRA, since llama.cpp and SGLang know only `alpha / r`. Mixed ranks have no such form."""
    if not config.get("use_rslora") or config.get("rank_pattern"):
        return resized(config, 1)
    return _with_alphas_times(config, math.sqrt(config["r"])) | {"use_rslora": False}


def unscaled(config: dict[str, Any]) -> Sizes:
    """The same ranks, with a scaling of 1."""
    sizes = resized(config, 1)
    return sizes | {
        "lora_alpha": sizes["r"],
        "alpha_pattern": dict(sizes["rank_pattern"]),
        "use_rslora": False,
    }


def same_size(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two configs have the same ranks and scalings, to rounding."""

    def rounded(config: dict[str, Any]) -> Any:
        return json.loads(json.dumps(portable(config)), parse_float=lambda text: f"{float(text):.9g}")

    return rounded(first) == rounded(second)


def _with_alphas_times(config: dict[str, Any], factor: float) -> Sizes:
    def alpha(value: float) -> float:
        scaled = value * factor
        return round(scaled) if math.isclose(scaled, round(scaled), rel_tol=1e-12) else scaled

    return {
        "r": config["r"],
        "lora_alpha": alpha(config["lora_alpha"]),
        "rank_pattern": dict(config.get("rank_pattern") or {}),
        "alpha_pattern": {key: alpha(value) for key, value in (config.get("alpha_pattern") or {}).items()},
        "use_rslora": bool(config.get("use_rslora")),
    }
