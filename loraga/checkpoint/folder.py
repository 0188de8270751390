"""Finding a saved adapter, and reading what it holds without loading it."""

import filecmp
import math
import re
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

from loraga.checkpoint import diffusers_files
from loraga.checkpoint.fingerprint import Sample
from loraga.checkpoint.locations import local_folder
from loraga.checkpoint.record import (
    CONFIG_FILE,
    EXTRAS_FILE,
    RECORD_FILE,
    UNSUPPORTED_VARIANTS,
    Record,
    read_json,
)
from loraga.checkpoint.sizes import same_size
from loraga.checkpoint.tensorfile import Entry, read_entries
from loraga.errors import LoraGAError, listed, suggest, warn

WEIGHTS_FILE = "adapter_model.safetensors"
TRAINER_STATE = "trainer_state.json"
TOKENIZER_FILES = (
    "tokenizer*",
    "tokenization_*.py",
    "*_tokens*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.codes",
)
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*")
GENERATION_FILES = (*TOKENIZER_FILES, *TEMPLATE_FILES, "*processor_config.json", "generation_config.json")
# sentence-transformers' pooling and later layers. Its trainer trains those that have weights, whole.
PIPELINE_MODULES = "[0-9]_*/*"
PIPELINE_CONFIGS = ("modules.json", "sentence_*config.json", "config_sentence_transformers.json")
RUN_FILES = (*GENERATION_FILES, *PIPELINE_CONFIGS, PIPELINE_MODULES)
KEY_PREFIX = "base_model.model."
_FACTOR_KEY = re.compile(r"(?P<path>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.weight)?")
_INSIDE_A_WRAPPER = re.compile(r"\.(modules_to_save|original_module)(?=\.)")


@dataclass(frozen=True)
class Pair:
    """One layer's two factors."""

    path: str  # of the layer in the base model
    a: Entry
    b: Entry
    is_embedding: bool

    def key(self, side: str) -> str:
        """PEFT's key for a factor. An entry's own `key` is the file's."""
        return (
            KEY_PREFIX
            + self.path
            + (f".lora_embedding_{side}" if self.is_embedding else f".lora_{side}.weight")
        )


@dataclass
class Checkpoint:
    """A stock PEFT LoRA adapter, with or without `loraga.json`."""

    folder: Path
    adapter: str
    config: dict[str, Any]
    record: Record | None
    entries: dict[str, Entry]  # by PEFT's keys
    weights: Path
    component: str = ""  # its model's name in a diffusers pipeline

    @classmethod
    def find(cls, source: str | Path, adapter: str | None = None, *, latest: bool = False) -> "Checkpoint":
        """One model's adapter."""
        return only_one(cls.find_each(source, adapter, latest=latest), "Save each model's by itself.")

    @classmethod
    def find_each(
        cls, source: str | Path, adapter: str | None = None, *, latest: bool = False
    ) -> list["Checkpoint"]:
        """From a checkpoint folder, a Trainer output folder or a Hub id. Only a pipeline's file has several.

        A Trainer folder may hold a final save too. That is taken, as PEFT takes it, unless `latest` is set
        and a checkpoint was written after it.
        """
        patterns = [
            f"*{name}"
            for name in (CONFIG_FILE, WEIGHTS_FILE, RECORD_FILE, EXTRAS_FILE, diffusers_files.WEIGHTS_FILE)
        ]
        root = local_folder(source, [*patterns, *RUN_FILES], ignored=["*checkpoint*/*"])
        newest = cls._newest_step(root, adapter)
        try:
            own = cls._open(root, adapter)
        except LoraGAError:
            if newest is None:
                raise
            return newest
        if newest is None or _written(newest[0].weights) <= _written(own[0].weights):
            return own
        chosen = newest if latest else own
        if not filecmp.cmp(own[0].weights, newest[0].weights, shallow=False):
            warn(f"{root} holds an adapter, and a later one in {newest[0].folder}. Using {chosen[0].folder}.")
        return chosen

    @classmethod
    def _newest_step(cls, root: Path, adapter: str | None) -> list["Checkpoint"] | None:
        steps = trainer_steps(root)
        for number, step in enumerate(steps):
            try:
                if (step / diffusers_files.WEIGHTS_FILE).exists():  # its scripts use accelerate, not Trainer
                    return cls._open(step, adapter)
                read_json(step / TRAINER_STATE)  # Trainer writes it last
            except LoraGAError:
                warn(f"Skipping {step}, which is incomplete: it has no readable {TRAINER_STATE}.")
                continue
            try:
                read_entries(_adapter_folder(step, adapter) / WEIGHTS_FILE)
            except LoraGAError as error:
                warn(f"Skipping {step}, which is incomplete: {error}")
                continue
            for lower in steps[number + 1 :]:
                if _written(lower / TRAINER_STATE) > _written(step / TRAINER_STATE):
                    warn(f"Using {step}, but {lower} was written later. Pass the one that you mean.")
                    break
            return cls._open(step, adapter)
        return None

    @classmethod
    def _open(cls, root: Path, adapter: str | None) -> list["Checkpoint"]:
        if (weights := root / diffusers_files.WEIGHTS_FILE).exists() and not (root / CONFIG_FILE).exists():
            found = diffusers_files.read(weights, KEY_PREFIX)
            alone = len(found) == 1  # a record is one model's
            return [
                cls(
                    root,
                    "default",
                    config,
                    _matching_record(root, config) if alone else None,
                    entries,
                    weights,
                    name,
                )
                for name, (config, entries) in found.items()
            ]
        folder = _adapter_folder(root, adapter)
        config = read_json(folder / CONFIG_FILE)
        if config.get("peft_type") != "LORA" or not _has_sizes(config):
            raise LoraGAError(f"{folder / CONFIG_FILE} does not describe a LoRA adapter.")
        if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
            raise LoraGAError(
                f"{folder} is pickled, and is not opened. Save it with safe_serialization=True."
            )
        record = _matching_record(folder, config)
        name = "default" if folder == root else folder.name
        stored = read_entries(folder / WEIGHTS_FILE)
        entries = {KEY_PREFIX + key.removeprefix(KEY_PREFIX): entry for key, entry in stored.items()}
        return [cls(folder, name, config, record, entries, folder / WEIGHTS_FILE)]

    @property
    def run_folder(self) -> Path:
        """Where the tokenizer is. PEFT puts an adapter with a name of its own one level down."""
        return self.folder if self.adapter == "default" else self.folder.parent

    @cached_property
    def pairs(self) -> list[Pair]:
        found: dict[tuple[str, bool], dict[str, Entry]] = {}
        for key, entry in sorted(self.entries.items()):
            if match := _FACTOR_KEY.fullmatch(key.removeprefix(KEY_PREFIX)):
                found.setdefault((match["path"], bool(match["embedding"])), {})[match["side"]] = entry
        for (path, _), sides in found.items():
            if len(sides) < 2 or any(len(entry.shape) < 2 or 0 in entry.shape for entry in sides.values()):
                raise LoraGAError(f"{self.weights}: a factor of {path} is missing or empty.")
        if not found:
            raise LoraGAError(f"{self.weights} holds no LoRA factors.")
        return [Pair(path, sides["A"], sides["B"], embedding) for (path, embedding), sides in found.items()]

    @cached_property
    def others(self) -> dict[str, Entry]:
        """What is not a factor, by its key in the base model: saved modules, biases, DoRA magnitudes."""
        keys = {key.removeprefix(KEY_PREFIX): entry for key, entry in self.entries.items()}
        # For resized embeddings, PEFT also saves a saved module's inside: the same copy, and the original.
        inside = {
            key for key in keys if (outside := _INSIDE_A_WRAPPER.sub("", key)) != key and outside in keys
        }
        return {
            key: entry for key, entry in keys.items() if not (_FACTOR_KEY.fullmatch(key) or key in inside)
        }

    @property
    def base_fingerprint(self) -> dict[str, Sample]:
        """Without the weights that the adapter brings along, such as embeddings with added tokens."""
        brought = {key.replace(".base_layer", "").removesuffix(".weight") for key in self.others}
        recorded = self.record.fingerprint if self.record else {}
        return {name: sample for name, sample in recorded.items() if name not in brought}

    def scaling(self, pair: Pair, name: str, experts: int = 1) -> float:
        """`name` is the module's or, for `target_parameters`, the parameter's name in the base model."""
        rank, alpha = (
            self._for_layer("r", "rank_pattern", name),
            self._for_layer("lora_alpha", "alpha_pattern", name),
        )
        if pair.a.shape[0] != rank * experts:
            raise LoraGAError(
                f"{self.folder}: {name} has rank {rank} in {CONFIG_FILE}, but not in the weights."
            )
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def check_is_product_of_factors(self) -> None:
        if variants := [field for field in UNSUPPORTED_VARIANTS if self.config.get(field)]:
            raise LoraGAError(
                f"{self.folder} uses {listed(variants)}; only plain LoRA and DoRA are supported."
            )

    def _for_layer(self, default: str, patterns: str, name: str) -> Any:
        by_pattern = self.config.get(patterns) or {}
        matches = (value for key, value in by_pattern.items() if re.match(rf"(.*\.)?({key})$", name))
        return next(matches, self.config[default])


def only_one(found: list[Checkpoint], advice: str) -> Checkpoint:
    if len(found) > 1:
        names = listed([each.component for each in found])
        raise LoraGAError(f"{found[0].weights} holds adapters for {names}. {advice}")
    return found[0]


def trainer_steps(root: Path) -> list[Path]:
    """The checkpoint-N folders, newest first."""
    steps = [path for path in root.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()]
    return sorted(steps, key=lambda path: int(path.name.partition("-")[2]), reverse=True)


def _matching_record(folder: Path, config: dict[str, Any]) -> Record | None:
    record = Record.read(folder)
    if record and not same_size(record.saved_sizes, config):
        raise LoraGAError(
            f"{folder}: {CONFIG_FILE} has another rank or alpha than the run in {RECORD_FILE}. One of "
            "them was edited, or is left over from another run."
        )
    return record


def check_same_size(saved: dict[str, Any], live: dict[str, Any], folder: Path | str) -> None:
    if not _has_sizes(saved) or not same_size(saved, live):
        fields = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
        theirs, ours = (", ".join(f"{k}={config.get(k)}" for k in fields) for config in (saved, live))
        raise LoraGAError(
            f"{folder} has another rank or alpha, or is a plain LoRA: it has {theirs}, and this model saves "
            f"{ours}. Use loraga.resume(base_model, path), which takes them from the checkpoint."
        )


def _written(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0


def _has_sizes(config: dict[str, Any]) -> bool:
    return isinstance(config.get("r"), int) and config["r"] > 0 and isinstance(config.get("lora_alpha"), Real)


def _adapter_folder(root: Path, adapter: str | None) -> Path:
    """PEFT saves the adapter called "default" in the folder itself, and any other in a subfolder."""
    found = {path.parent.name: path.parent for path in sorted(root.glob(f"*/{CONFIG_FILE}"))}
    found = {name: path for name, path in found.items() if not name.startswith(("checkpoint-", "."))}
    if (root / CONFIG_FILE).exists():
        found["default"] = root
    if not found:
        raise LoraGAError(
            f"{root} has no {CONFIG_FILE}, no {diffusers_files.WEIGHTS_FILE} and no complete checkpoint-N "
            "folder."
        )
    if len(found) == 1:
        return found.popitem()[1]  # under whatever name it is to have
    if (name := adapter or "default") not in found:
        problem = (
            f"none is called {adapter!r}: {suggest(adapter, found)}"
            if adapter
            else f"pass one: {listed(found)}."
        )
        raise LoraGAError(f"{root} holds several adapters; {problem}")
    return found[name]
