"""Asking transformers how it would load a model's files: renamed keys, fused experts, tied weights.

The model's modules are made on the meta device, so no weight is read or allocated. This file imports
torch and transformers, which a merge otherwise does without.
"""

import copy
from collections import defaultdict
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from loraga.compat.key_conversion import places_of
from loraga.errors import LoraGAError
from loraga.serving.modelfiles import ModelFiles, Piece

_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class Skeleton:
    """A `Structure` for any model of transformers."""

    def __init__(self, class_name: str, config: dict[str, Any]) -> None:
        settings = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
        cls = getattr(transformers, class_name)
        with torch.device("meta"):
            self.model = cls.from_config(settings) if class_name.startswith("Auto") else cls(settings)
        self.class_name = type(self.model).__name__
        self.tensors = self.model.state_dict(keep_vars=True)
        self.shapes = {key: tuple(tensor.shape) for key, tensor in self.tensors.items()}
        self.vocabulary: int | None = getattr(settings.get_text_config(), "vocab_size", None)
        self.labels: int | None = settings.num_labels

    @classmethod
    def for_adapter(cls, files: ModelFiles, adapter: dict[str, Any], modules: list[str]) -> "Skeleton":
        """The model class that the adapter was trained on: the first that has all of `modules`."""
        config = files.config or {}
        candidates = [
            (adapter.get("auto_mapping") or {}).get("base_model_class"),
            *(config.get("architectures") or []),
            _AUTO_CLASSES.get(adapter.get("task_type") or ""),
        ]
        absent = modules
        for name in filter(None, candidates):
            try:
                skeleton = cls(name, config)
            except (AttributeError, KeyError, ValueError):  # not a class of transformers, or not this model's
                continue
            known = dict(skeleton.model.named_modules(remove_duplicate=False))
            if not (absent := [module for module in modules if module not in known]):
                return skeleton
        raise LoraGAError(
            f"The adapter's {absent[0]} finds no base tensor in {files.folder}. Pass the model that it was "
            "trained on; one with its own code may need PEFT's merge_and_unload."
        )

    def rebuilt(self, config: dict[str, Any]) -> "Skeleton":
        return Skeleton(self.class_name, config)

    def pieces(self, files: ModelFiles) -> dict[str, list[Piece]]:
        pieces = defaultdict(list)
        for stored, key, expert, part in places_of(self.model, self.tensors, files.entries):
            pieces[key].append(Piece(files.entries[stored], expert, part))
        return dict(pieces)

    def tied_groups(self) -> list[list[str]]:
        by_tensor = defaultdict(list)
        for key, tensor in self.tensors.items():
            by_tensor[id(tensor)].append(key)
        return [keys for keys in by_tensor.values() if len(keys) > 1]

    def shares_token_rows(self, key: str) -> bool:
        # PEFT reads the outermost config, though TrOCR's, for one, ties in its decoder's.
        is_tied = self.model.config.to_dict().get("tie_word_embeddings", False)
        layer = self.model.get_submodule(key.removesuffix(".weight"))
        return is_tied and layer is self.model.get_input_embeddings()

    def stores_transposed(self, path: str) -> bool:
        module = self.model.get_submodule(path)
        return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)

    def wrapped_parameter(self, path: str, target_parameters: list[str]) -> str | None:
        """The parameter that a `target_parameters` layer adapts. PEFT wraps a module once for each, in
        order, so the last is at the module's own path and each earlier one is a `.base_layer` deeper."""
        module = path.replace(".base_layer", "")
        own = self.model.get_submodule(module).named_parameters(recurse=False)
        keys = [f"{module}.{name}" for name, _ in own]
        wrapped = [key for key in keys if any(f".{key}".endswith(f".{name}") for name in target_parameters)]
        depth = path.count(".base_layer")
        return wrapped[-1 - depth] if depth < len(wrapped) else None
