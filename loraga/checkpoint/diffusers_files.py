"""diffusers' adapter file, read as PEFT's config and keys."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from safetensors import safe_open

from loraga.checkpoint.tensorfile import Entry, read_entries
from loraga.errors import LoraGAError

WEIGHTS_FILE = "pytorch_lora_weights.safetensors"
_COMPONENT = r"(unet|transformer(?:_2|_ref)?|text_encoder(?:_\d)?)\."
# What `convert_state_dict_to_diffusers` calls the factors.
_FACTOR = re.compile(r"\.lora(?:_linear_layer)?\.(down|up)\.weight$")


def read(path: Path, prefix: str) -> dict[str, tuple[dict[str, Any], dict[str, Entry]]]:
    """Each adapter in the file, by its model's name in a pipeline. A lone model's may have no name."""
    stored = read_entries(path)
    with safe_open(path, "np") as file:
        metadata = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
    described = [key.removesuffix("r") for key in metadata if re.fullmatch(r"\w+\.r", key)]
    component = re.compile("|".join([_COMPONENT, *map(re.escape, described)]))
    starts = {match[0] if (match := component.match(key)) else "" for key in stored}
    adapters = {}
    for start in [""] if "" in starts or not starts else sorted(starts):
        entries = {_FACTOR.sub(_as_in_peft, key): entry for key, entry in _under(start, stored).items()}
        config = (_under(start, metadata) or _inferred(entries)) | {"peft_type": "LORA"}
        if "r" not in config:
            raise LoraGAError(f"{path} has metadata that gives no rank for some of its tensors.")
        adapters[start[:-1]] = config, {prefix + key: entry for key, entry in entries.items()}
    return adapters


def _under(start: str, named: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(start): value for key, value in named.items() if key.startswith(start)}


def _as_in_peft(factor: re.Match[str]) -> str:
    return f".lora_{'A' if factor[1] == 'down' else 'B'}.weight"


def _inferred(entries: dict[str, Entry]) -> dict[str, Any]:
    """Without metadata, diffusers takes every layer's scaling to be 1."""
    suffix = ".lora_A.weight"
    ranks = {
        key.removesuffix(suffix): entry.shape[0] for key, entry in entries.items() if key.endswith(suffix)
    }
    if not ranks:
        raise LoraGAError(
            "The file has no factors under PEFT's or diffusers' names. Convert it with diffusers."
        )
    rank = Counter(ranks.values()).most_common(1)[0][0]
    # A pattern matches a path's end, and Flux has a `proj_out` both at the top and in its blocks.
    others = {
        "^" * any(longer.endswith(f".{path}") for longer in ranks) + path: other
        for path, other in ranks.items()
        if other != rank
    }
    return {
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": others,
        "target_modules": sorted(ranks),
        "use_dora": any("lora_magnitude_vector" in key for key in entries),
        "lora_bias": any(key.endswith("lora_B.bias") for key in entries),
    }
