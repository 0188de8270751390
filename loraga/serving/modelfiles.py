"""A base model's files, and which stored tensor is which of the loaded model's."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loraga.checkpoint.folder import RUN_FILES
from loraga.checkpoint.locations import local_folder
from loraga.checkpoint.record import read_json
from loraga.checkpoint.tensorfile import Entry, read_entries
from loraga.errors import LoraGAError

MODEL_CONFIG = "config.json"
PIPELINE_INDEX = "model_index.json"
SINGLE_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors")  # transformers', diffusers'
# What a model needs beside its weights: configs, tokenizer, chat template and its own code.
COMPANION_FILES = ("*.json", "*.txt", "*.jinja", "*.py", *RUN_FILES)

_CONV1D_MODELS = {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"}
_CONV1D_LAYERS = {"c_attn", "q_attn", "c_proj", "c_fc"}
# Older files of diffusers have these names, which it changes as it loads them.
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_IN_ATTENTION = re.compile(r"(?<=\.)(attentions\.\d+)\.(\w+)(?=\.(weight|bias)$)")


@dataclass(frozen=True)
class Piece:
    """A stored tensor. The loaded model may fuse several: one for each expert, and gate with up."""

    entry: Entry
    expert: int | None = None
    part: int = 0


@dataclass
class ModelFiles:
    folder: Path
    config: dict[str, Any] | None  # None for a bare state dict
    entries: dict[str, Entry]
    single_file: str  # what the weights are called if they are not sharded

    @classmethod
    def read(cls, folder: Path) -> "ModelFiles":
        config = read_json(folder / MODEL_CONFIG) if (folder / MODEL_CONFIG).exists() else None
        if config and config.get("quantization_config"):
            raise LoraGAError(
                f"{folder} is quantised. Merge into the full-precision model, then quantise that."
            )
        for single in SINGLE_FILES:
            if (folder / single).exists():
                entries = read_entries(folder / single)
            elif (index := folder / f"{single}.index.json").exists():
                entries = _read_shards(index)
            else:
                continue
            is_of_diffusers = "_diffusers_version" in (config or {})
            return cls(folder, config, _as_diffusers_loads(entries) if is_of_diffusers else entries, single)
        raise LoraGAError(
            f"{folder} has no {SINGLE_FILES[0]} or index of shards. Pickled weights are not opened, nor "
            "are variants such as fp16: load the model and save_pretrained it first."
        )

    @property
    def is_of_transformers(self) -> bool:
        return "model_type" in (self.config or {})

    def match_by_name(self, keys: list[str]) -> str | None:
        """If the keys are stored as they are, or all with one segment more or less: that renaming."""
        first_segments = {key.partition(".")[0] for key in self.entries}
        renamings = ["", "-", *(f"{segment}." for segment in sorted(first_segments))]
        matches = [r for r in renamings if all(renamed(key, r) in self.entries for key in keys)]
        return matches[0] if matches and (matches[0] == "" or len(matches) == 1) else None

    def stores_transposed(self, path: str, fan_in_fan_out: bool) -> bool:
        """Whether a layer is a Conv1D, judged without the model's code."""
        if self.config is None or not self.is_of_transformers:
            return fan_in_fan_out
        return self.config.get("model_type") in _CONV1D_MODELS and path.rpartition(".")[2] in _CONV1D_LAYERS


def base_folder(source: str | Path) -> Path:
    """Of a model, or of a pipeline, which has a folder for each of its parts."""
    weights = [name.replace(".", "*.") for name in SINGLE_FILES]
    ignored = ["onnx/*", "original/*", "coreml/*", "*checkpoint*/*"]
    folder = local_folder(source, [*weights, *COMPANION_FILES], ignored)
    if not is_pipeline(folder):
        return folder
    patterns = [f"{part}/{name}" for part in pipeline_parts(folder) for name in (*weights, *COMPANION_FILES)]
    return local_folder(source, patterns, ignored=["*.fp16*", "*.bf16*", "*.non_ema*"])


def is_pipeline(folder: Path) -> bool:
    """The oldest have no folders: their one model lies beside the index."""
    return (folder / PIPELINE_INDEX).exists() and not (folder / SINGLE_FILES[1]).exists()


def pipeline_parts(folder: Path) -> list[str]:
    return sorted(
        {path.name for path in folder.iterdir() if path.is_dir()} & {*read_json(folder / PIPELINE_INDEX)}
    )


def renamed(key: str, renaming: str) -> str:
    return key.partition(".")[2] if renaming == "-" else renaming + key


def _as_diffusers_loads(entries: dict[str, Entry]) -> dict[str, Entry]:
    def in_today_s_names(found: re.Match[str]) -> str:
        return f"{found[1]}.{_OLD_ATTENTION.get(found[2], found[2])}"

    keys = (_IN_ATTENTION.sub(in_today_s_names, key) for key in entries)
    return {key: replace(entry, key=key) for key, entry in zip(keys, entries.values(), strict=True)}


def _read_shards(index: Path) -> dict[str, Entry]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise LoraGAError(f"{index} has no weight_map.")
    entries: dict[str, Entry] = {}
    for name in sorted(set(weight_map.values())):
        if Path(name).name != name or "\\" in name or not name.endswith(".safetensors"):
            raise LoraGAError(f"{index} names {name!r}, not a safetensors file in its own folder.")
        entries |= read_entries(index.parent / name)
    if missing := weight_map.keys() - entries.keys():
        raise LoraGAError(f"{index} lists {min(missing)}, which is in none of its shards.")
    return entries
