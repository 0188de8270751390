"""Finding a saved adapter, and reading what it holds without loading it."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

from loraga.checkpoint.locations import local_folder
from loraga.checkpoint.record import RECORD_FILE, UNSUPPORTED_VARIANTS, Record, read_json, resized, same_size
from loraga.checkpoint.tensorfile import Entry, read_entries
from loraga.errors import LoraGAError, listed, warn

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
_FACTOR_KEY = re.compile(r"(?P<path>.+)\.lora_(?P<embedding>embedding_)?(?P<side>[AB])(\.weight)?")


@dataclass(frozen=True)
class Pair:
    """One layer's two factors."""

    path: str  # of the layer in the base model
    a: Entry
    b: Entry
    is_embedding: bool


@dataclass
class Checkpoint:
    """A stock PEFT LoRA adapter, with or without `loraga.json`."""

    folder: Path
    adapter: str
    config: dict[str, Any]
    record: Record | None
    entries: dict[str, Entry]

    @classmethod
    def find(cls, source: str | Path, adapter: str | None = None) -> "Checkpoint":
        """From a checkpoint folder, a Trainer output folder or a Hub id."""
        patterns = [f"*{name}" for name in (CONFIG_FILE, WEIGHTS_FILE, RECORD_FILE)]
        root = local_folder(source, [*patterns, "*token*", "*.jinja"], ignored=["*checkpoint*/*"])
        newest = cls._newest_step(root, adapter)
        try:
            own = cls._open(root, adapter)
        except LoraGAError:
            if newest is None:
                raise
            return newest
        # A Trainer folder may hold a final save too, from this run or from before it was continued.
        return newest if newest and newest.weights.stat().st_mtime > own.weights.stat().st_mtime else own

    @classmethod
    def _newest_step(cls, root: Path, adapter: str | None) -> "Checkpoint | None":
        steps = [
            path for path in root.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()
        ]
        for step in sorted(steps, key=lambda path: int(path.name.partition("-")[2]), reverse=True):
            try:
                read_json(step / "trainer_state.json")  # Trainer writes it last
            except LoraGAError:
                warn(f"Skipping {step}, which is incomplete: it has no readable trainer_state.json.")
                continue
            try:
                read_entries(_adapter_folder(step, adapter) / WEIGHTS_FILE)
            except LoraGAError as error:
                warn(f"Skipping {step}, which is incomplete: {error}")
                continue
            return cls._open(step, adapter)
        return None

    @classmethod
    def _open(cls, root: Path, adapter: str | None) -> "Checkpoint":
        folder = _adapter_folder(root, adapter)
        config = read_json(folder / CONFIG_FILE)
        if config.get("peft_type") != "LORA" or not _has_sizes(config):
            raise LoraGAError(f"{folder / CONFIG_FILE} does not describe a LoRA adapter.")
        if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
            raise LoraGAError(
                f"{folder} is pickled, and is not opened. Save it with safe_serialization=True."
            )
        record = Record.read(folder)
        if record and not same_size({**config, **record.trained}, {**config, **resized(config, 0.5)}):
            raise LoraGAError(
                f"{folder}: {CONFIG_FILE} has another rank or alpha than the run in {RECORD_FILE}. One of "
                "them was edited, or is left over from another run."
            )
        name = "default" if folder == root else folder.name
        return cls(folder, name, config, record, read_entries(folder / WEIGHTS_FILE))

    @property
    def weights(self) -> Path:
        return self.folder / WEIGHTS_FILE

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
        return {key: entry for key, entry in keys.items() if not _FACTOR_KEY.fullmatch(key)}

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


def check_same_size(saved: dict[str, Any], live: dict[str, Any], folder: Path) -> None:
    """Both are rank-2r configs."""
    if not _has_sizes(saved) or not same_size(saved, live) or saved.get("use_rslora") != live["use_rslora"]:
        fields = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
        theirs, ours = (", ".join(f"{k}={config.get(k)}" for k in fields) for config in (saved, live))
        raise LoraGAError(
            f"{folder} has another rank or alpha, or is a plain LoRA: it has {theirs}, and this model saves "
            f"{ours}. Use loraga.resume(base_model, path), which takes them from the checkpoint."
        )


def _has_sizes(config: dict[str, Any]) -> bool:
    return isinstance(config.get("r"), int) and config["r"] > 0 and isinstance(config.get("lora_alpha"), Real)


def _adapter_folder(root: Path, adapter: str | None) -> Path:
    """PEFT saves the adapter called "default" in the folder itself, and any other in a subfolder."""
    if adapter is not None and (root / adapter / CONFIG_FILE).exists():
        return root / adapter
    if (root / CONFIG_FILE).exists():
        return root
    named = sorted(path.parent for path in root.glob(f"*/{CONFIG_FILE}"))
    named = [path for path in named if not path.name.startswith(("checkpoint-", "."))]
    if len(named) == 1:
        return named[0]
    if named:
        raise LoraGAError(f"{root} holds several adapters: {listed(path.name for path in named)}. Pass one.")
    raise LoraGAError(f"{root} has no {CONFIG_FILE} and no complete checkpoint-N folder.")
