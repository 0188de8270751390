"""What a merge must know of a model beyond its files: its keys once loaded, their shapes, and their ties."""

import re
from dataclasses import dataclass, replace
from typing import Any, Protocol

from loraga.checkpoint.overrides import is_token_id
from loraga.serving.modelfiles import ModelFiles, Piece

HEAD, SCORE = "lm_head.weight", "score.weight"
# Causal models that load their keys as stored, and tie at most the head to this embedding.
EMBEDDINGS = {"gpt2": "transformer.wte.weight"} | dict.fromkeys(
    ("gemma", "gemma2", "gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3"),
    "model.embed_tokens.weight",
)


_CLASSIFIER = "ForSequenceClassification"


class Structure(Protocol):
    class_name: str
    shapes: dict[str, tuple[int, ...]]
    vocabulary: int | None
    labels: int | None

    def rebuilt(self, config: dict[str, Any]) -> "Structure":
        """The same model class under a changed config."""

    def pieces(self, files: ModelFiles) -> dict[str, list[Piece]]:
        """The stored tensors behind each of the model's. Those that loading reshapes are left out."""

    def tied_groups(self) -> list[list[str]]: ...

    def shares_token_rows(self, key: str) -> bool:
        """Whether PEFT hands this layer's trainable tokens to the layers that are tied to it."""

    def stores_transposed(self, path: str) -> bool: ...

    def wrapped_parameter(self, path: str, target_parameters: list[str]) -> str | None: ...


def structure_for(
    files: ModelFiles, config: dict[str, Any], adapter: dict[str, Any], keys: list[str]
) -> Structure:
    """`config` is the run's model's, and `keys` are the base tensors that the adapter changes."""
    changed = [name for name, value in config.items() if value != (files.config or {}).get(name)]
    has_the_files_shapes = all(map(is_token_id, changed))
    files = replace(files, config=config)
    if (
        has_the_files_shapes
        and (known := KnownDecoder.of(files, adapter))
        and known.shapes.keys() >= set(keys)
    ):
        return known
    from loraga.serving.skeleton import Skeleton  # with torch, this takes some 360 MiB

    modules = [key.rpartition(".")[0] for key in keys]
    modules.sort(key=lambda module: f"{module}.weight" in files.entries)  # likely culprits first
    return Skeleton.for_adapter(files, adapter, modules)


@dataclass
class KnownDecoder:
    """The structure of the commonest models, read from their files alone."""

    files: ModelFiles
    config: dict[str, Any]
    classifies: bool = False  # with the family's sequence classifier in the place of its language head

    def __post_init__(self) -> None:
        self._embedding = EMBEDDINGS[self.config["model_type"]]
        self.class_name = _class_name(self.config, self.classifies)
        self.vocabulary: int | None = self.config["vocab_size"]
        self.labels: int | None = None
        table = (self.config["vocab_size"], self.files.entries[self._embedding].width)
        self.shapes = {key: entry.shape for key, entry in self.files.entries.items()}
        self.shapes |= {self._embedding: table, HEAD: table}
        if self.classifies:
            self.labels = len(self.config.get("id2label") or range(self.config.get("num_labels", 2)))
            self.shapes[SCORE] = (self.labels, table[1])
            del self.shapes[HEAD]

    @classmethod
    def of(cls, files: ModelFiles, adapter: dict[str, Any]) -> "KnownDecoder | None":
        config = files.config or {}
        name = (config.get("architectures") or [""])[0]
        trained = (adapter.get("auto_mapping") or {}).get("base_model_class", name)
        classifies = adapter.get("task_type") == "SEQ_CLS" or trained.endswith(_CLASSIFIER)
        fits = (
            EMBEDDINGS.get(config.get("model_type", "")) in files.entries
            and name.endswith(("ForCausalLM", "LMHeadModel", _CLASSIFIER))
            and "vocab_size" in config
            and (HEAD not in files.entries or "tie_word_embeddings" in config)
            and trained in (name, _class_name(config, classifies))
            and adapter.get("task_type") in (None, "CAUSAL_LM", "SEQ_CLS")
            and not (classifies and config["model_type"] == "gemma3_text")  # its classifier is named apart
            and not adapter.get("target_parameters")
        )
        return cls(files, config, classifies) if fits else None

    def rebuilt(self, config: dict[str, Any]) -> "KnownDecoder":
        return KnownDecoder(self.files, config, self.classifies)

    def pieces(self, files: ModelFiles) -> dict[str, list[Piece]]:
        return {key: [Piece(entry)] for key, entry in files.entries.items()}

    def tied_groups(self) -> list[list[str]]:
        tied = not self.classifies and self.config.get("tie_word_embeddings", True)
        return [[self._embedding, HEAD]] if tied else []

    def shares_token_rows(self, key: str) -> bool:
        return key == self._embedding

    def stores_transposed(self, path: str) -> bool:
        return self.files.stores_transposed(path, False)

    def wrapped_parameter(self, path: str, target_parameters: list[str]) -> None:
        return None


def _class_name(config: dict[str, Any], classifies: bool) -> str:
    name = config["architectures"][0]
    return re.sub("(ForCausalLM|LMHeadModel)$", _CLASSIFIER, name) if classifies else name
