"""`loraga.json`: what a checkpoint holds beyond PEFT's own files."""

import json
import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from loraga.checkpoint.fingerprint import Sample
from loraga.checkpoint.sizes import Sizes, portable, resized
from loraga.errors import LoraGAError
from loraga.reporting import Report, from_known_fields

FORMAT_VERSION = 2
CONFIG_FILE = "adapter_config.json"
RECORD_FILE = "loraga.json"
EXTRAS_FILE = "loraga.tensors"
SIZE_FIELDS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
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


@dataclass(frozen=True)
class Terrain:
    """What the init learned of the loss, for choosing a learning rate."""

    steepness: float  # see `planning.factors.steepness`
    tokens: float  # in a batch; 0 if only fused experts were adapted
    ranks: int  # that had batches of their own
    labels: float = 0  # in a batch; 0 if they were not counted
    head_steepness: float = 0  # see `planning.head.HeadMeasures`
    feature_steepness: float = 0  # see `planning.factors.feature_steepness`
    start_size: float = 1  # see `planning.scaling`
    descent: float = 0  # see `planning.factors.descent`
    head_alignment: float = 0  # see `planning.head.HeadMeasures`
    batch_size: int = 0  # 0 if the loader did not say
    processes: int = 0  # all of them, in the init's group or not
    training_norms: int | None = None  # with running statistics, below the head; None if not recorded

    def unit_rate(self, layers: int) -> float:
        """The rate at which a step disturbs the loss as a change of each weight by its own size would, if the
        layers' effects add up."""
        return 1 / math.sqrt(layers) / self.steepness


@dataclass
class Record:
    trained: Sizes  # as the user gave them
    settings: dict[str, Any]
    fingerprint: dict[str, Sample]
    # For each `target_parameters` layer, by its path: the parameter's name and its number of experts.
    fused: dict[str, dict[str, Any]] = field(default_factory=dict)
    report: Report | None = None
    recipe: str = "lora-ga"
    split: bool = True  # whether the adapter has a frozen half, and so twice the trained rank
    terrain: Terrain | None = None
    model_config: dict[str, Any] | None = None  # at the last save; see `modelconfig`
    # The layers that seemed new at the init, and that the adapter does not save.
    unsaved: dict[str, Sample] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION  # that it was read from

    @property
    def saved_sizes(self) -> Sizes:
        return portable(resized(self.trained, 2 if self.split else 1))

    def continued(self, offset: str) -> "Record":
        """For the same run, resumed in the given offset mode."""
        return replace(self, settings={**self.settings, "offset": offset})

    def write(self, folder: Path) -> None:
        # Under several processes each may write the same folder, so none may leave half a file.
        partial = folder / f".{RECORD_FILE}.{os.getpid()}"
        partial.write_text(json.dumps(asdict(self) | {"format_version": FORMAT_VERSION}), encoding="utf-8")
        partial.replace(folder / RECORD_FILE)

    @classmethod
    def of(cls, data: dict[str, Any]) -> "Record":
        return cls(
            trained={name: data["trained"][name] for name in SIZE_FIELDS},
            settings=dict(data["settings"]),
            fingerprint={name: Sample(**sample) for name, sample in data["fingerprint"].items()},
            fused=dict(data["fused"]),
            report=data["report"] and Report.from_dict(data["report"]),
            recipe=str(data["recipe"]),
            split=bool(data["split"]),
            terrain=data.get("terrain") and from_known_fields(Terrain, data["terrain"]),
            model_config=dict(data.get("model_config") or {}) or None,
            unsaved={name: Sample(**sample) for name, sample in data.get("unsaved", {}).items()},
            format_version=data["format_version"],
        )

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
            if version == 1:
                data = _from_format_1(data, folder)
            elif version != FORMAT_VERSION:
                raise ValueError(f"format_version is {version!r}")
            return cls.of(data)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise LoraGAError(
                f"{path} is damaged ({error!r}). Restore it, or delete it to go on without the base "
                "model check."
            ) from error


def _from_format_1(data: dict[str, Any], folder: Path) -> dict[str, Any]:
    """It had one recipe, and left rsLoRA to the adapter's config."""
    rslora = bool(read_json(folder / CONFIG_FILE).get("use_rslora"))
    return data | {"recipe": "lora-ga", "split": True, "trained": data["trained"] | {"use_rslora": rslora}}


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
