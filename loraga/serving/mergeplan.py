"""Deciding what each tensor of a merged model is. Every refusal comes before any is written."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from einops import rearrange

from loraga.checkpoint import modelconfig
from loraga.checkpoint.folder import Checkpoint, Pair
from loraga.checkpoint.tensorfile import Entry
from loraga.errors import LoraGAError, listed, warn
from loraga.serving.lookup import Lookup, unwrapped
from loraga.serving.modelfiles import ModelFiles, Piece
from loraga.serving.outputs import NewRows, Output, Update
from loraga.serving.structure import Structure

TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
CLASS_WEIGHTS = "criterion.empty_weight"  # the MaskFormer family's loss makes them anew from the config


class MergePlan:
    """`outputs` are the tensors to write, and `config` is the merged model's. So is `generation`, if set."""

    def __init__(self, files: ModelFiles, adapter: Checkpoint) -> None:
        self.files, self.adapter = files, adapter
        self._saved = {
            key: entry
            for key, entry in adapter.others.items()
            if ".lora_" not in key and not key.endswith(TOKEN_ROWS)
        }
        self._token_rows = {
            f"{key.removesuffix(TOKEN_ROWS)}.weight": entry
            for key, entry in adapter.others.items()
            if key.endswith(TOKEN_ROWS)
        }
        self._factors = lru_cache(maxsize=1)(_read_factors)  # the experts of a layer share one pair
        run = (adapter.record and adapter.record.model_config) or {}
        self.config = files.config and modelconfig.as_the_run_had_it(run, files.config)
        self.generation: dict[str, Any] | None = run.get("generation")
        self.outputs = {key: Output(key, e.file.name, e, e) for key, e in files.entries.items()}

        modelconfig.check_vocabulary(run, files.config or {}, self._saved.values())
        self._base = Lookup(files, adapter, [*self._saved, *self._token_rows], self.config)
        self._structure, self._pieces = self._base.structure, self._base.pieces
        self._base.check_base()
        tied: list[list[str]] = self._structure.tied_groups() if self._structure else []
        filled_in = [key for group in tied for key in self._give_each_its_own(group)]
        for key in sorted(self._saved, key=self._trained_alone):
            self._replace(key, self._saved[key], tied)
        for key, rows in self._token_rows.items():
            self._replace_rows(key, rows, tied)
        for pair in adapter.pairs:
            self._add(pair)
        self._check_nothing_is_left()
        self._warn_of_unsaved_weights()
        self._settle_ties(tied, filled_in)
        if self._structure and self.config and self.config != files.config:
            self._check_new_model_is_whole(self._structure.rebuilt(self.config), self.config)
        if self.config:
            modelconfig.carry_over(run, self.config)

    def _give_each_its_own(self, group: list[str]) -> list[str]:
        """A file holds tied weights once. Returns the keys that it lacked."""
        stored = [self._pieces[key][0].entry for key in group if key in self._pieces]
        lacking = [key for key in group if key not in self._pieces and stored]
        for key in lacking:
            self._add_output(key, stored[0], stored[0])
        return lacking

    def _add_output(self, key: str, source: Entry, like: Entry) -> None:
        self._pieces[key] = [Piece(replace(source, key=key))]
        self.outputs[key] = Output(key, like.file.name, source, like)

    def _trained_alone(self, saved_key: str) -> bool:
        """A module in `modules_to_save` is a copy. Any other saved weight is the tied tensor itself."""
        names = self.adapter.config.get("modules_to_save") or []
        return ".base_layer." not in saved_key and any(f"{name}." in saved_key for name in names)

    def _replace(self, saved_key: str, entry: Entry, tied: list[list[str]]) -> None:
        key = unwrapped(saved_key)
        if self._structure and self.config and key in self._structure.shapes:
            self._follow_new_shape(key, entry, self._structure, self.config)
        sharers = next(
            (group for group in tied if key in group and not self._trained_alone(saved_key)), [key]
        )
        for sharer in sharers:
            (piece, *rest) = self._base.require(sharer)
            fits = (
                piece.entry.shape == entry.shape or self._structure or self._took_new_head(piece.entry, entry)
            )
            if rest or not fits:
                raise LoraGAError(f"The adapter's {key} has shape {entry.shape}; the base's does not.")
            self.outputs[piece.entry.key].source = entry

    def _took_new_head(self, old: Entry, new: Entry) -> bool:
        """With another number of classes, outside transformers: in a bare state dict, or in timm's files."""
        if old.shape[1:] != new.shape[1:] or not self._trained_alone(new.key):
            return False
        base = self.files.config
        if base and self.config and base.get("num_classes") == old.shape[0] and "pretrained_cfg" in base:
            modelconfig.set_timm_classes(self.config, new.shape[0])
            return True
        return base is None

    def _replace_rows(self, key: str, rows: Entry, tied: list[list[str]]) -> None:
        """`trainable_token_indices`: one list for the input embedding, or a list for each named layer."""
        indices = self.adapter.config.get("trainable_token_indices") or []
        if isinstance(indices, dict):
            indices = next((found for name, found in indices.items() if key.endswith(f"{name}.weight")), [])
        group = next((group for group in tied if key in group), [])
        is_only_one = len(self._token_rows.keys() & group) == 1  # otherwise each has its own
        is_shared = is_only_one and self._structure and self._structure.shares_token_rows(key)
        for sharer in group if is_shared else [key]:
            output = self.outputs[self._base.require(sharer)[0].entry.key]
            height, width = output.source.shape
            if rows.shape != (len(indices), width) or max(indices) >= height:
                raise LoraGAError(
                    f"The adapter trains tokens up to {max(indices, default=0)}, and the base's {sharer} has "
                    f"{height}. Save the run with save_embedding_layers=True, or merge into the larger model."
                )
            output.new_rows = NewRows(tuple(index % height for index in indices), rows)

    def _follow_new_shape(self, key: str, entry: Entry, structure: Structure, config: dict[str, Any]) -> None:
        """A saved module may be a new head, or have a new vocabulary or number of labels."""
        if key not in self._pieces:
            largest = max(self.files.entries.values(), key=lambda stored: stored.size)
            self._add_output(key, entry, largest if entry.dtype.endswith(("F16", "F32")) else entry)
            self.outputs[key].shard = largest.file.name
            config["architectures"] = [structure.class_name]
        shape = structure.shapes[key]
        if shape == entry.shape:
            return
        if shape[1:] == entry.shape[1:] and shape[0] == structure.vocabulary:
            modelconfig.text_section(config)["vocab_size"] = entry.shape[0]
            # The BART family's buffer, which PEFT does not save, and transformers resizes with zeros.
            for piece in self._base.find("final_logits_bias"):
                self.outputs[piece.entry.key].new_width = entry.shape[0]
        elif shape[1:] == entry.shape[1:] and structure.labels in (shape[0], shape[0] - 1):
            count = entry.shape[0] - shape[0] + structure.labels  # DETR has one more class, for no object
            modelconfig.set_labels(config, {str(label): f"LABEL_{label}" for label in range(count)})
        else:
            raise LoraGAError(f"The adapter's {key} has shape {entry.shape}, and the base's {shape}.")

    def _add(self, pair: Pair) -> None:
        path, targeted = unwrapped(pair.path), self.adapter.config.get("target_parameters") or []
        parameter = self._structure.wrapped_parameter(pair.path, targeted) if self._structure else None
        shape = list(self._structure.shapes[parameter]) if self._structure and parameter else []
        experts = shape[0] if len(shape) == 3 else 1
        if pair.a.shape[0] != pair.b.shape[1]:
            raise LoraGAError(
                f"{path} is a grouped convolution, whose adapter is no weight update. Use export."
            )
        scaling = self.adapter.scaling(pair, parameter or path, experts)
        transposed = pair.is_embedding or (self._base.is_transposed(path) and len(shape) != 2)
        magnitude = self.adapter.others.get(f"{pair.path}.lora_magnitude_vector")
        pieces = self._base.require(parameter or unwrapped(self._base.weight_of(pair)))
        parts = max(piece.part for piece in pieces) + 1
        for piece in pieces:
            output = self.outputs[piece.entry.key]
            needed = (
                (pair.a.width, pair.b.shape[0]) if transposed else (pair.b.shape[0] // parts, pair.a.width)
            )
            stored = output.source.shape[1:] if experts > 1 and piece.expert is None else output.source.shape
            if (stored[0], int(np.prod(stored[1:]))) != needed:
                raise LoraGAError(f"The adapter's {path} updates a {needed} weight; the base's is {stored}.")
            factors = partial(self._piece_factors, pair, experts, scaling, transposed, piece, parts)
            output.update = Update(factors, magnitude, transposed)
        if bias := self.adapter.others.get(f"{pair.path}.lora_B.bias"):
            if not self._base.find(f"{path}.bias"):
                raise LoraGAError(f"The adapter has a lora_bias, and {path} has no bias. Serve it unmerged.")
            output = self.outputs[self._base.require(f"{path}.bias")[0].entry.key]
            output.update = Update(lambda: (bias.read().reshape(1, -1, 1), np.full((1, 1, 1), scaling, "f4")))

    def _piece_factors(
        self, pair: Pair, experts: int, scaling: float, transposed: bool, piece: Piece, parts: int
    ) -> tuple[np.ndarray, np.ndarray]:
        b, a = self._factors(pair, experts)
        if piece.expert is not None:
            b, a = np.split(b[[piece.expert]], parts, axis=1)[piece.part], a[[piece.expert]]
        b = b * np.float32(scaling)
        return (a.swapaxes(1, 2), b.swapaxes(1, 2)) if transposed else (b, a)

    def _check_nothing_is_left(self) -> None:
        used = {
            f"{p.path}.{leaf}"
            for p in self.adapter.pairs
            for leaf in ("lora_B.bias", "lora_magnitude_vector")
        }
        used |= {key for key in self.adapter.others if key.endswith(TOKEN_ROWS)}
        if left := self.adapter.others.keys() - self._saved.keys() - used:
            raise LoraGAError(f"The adapter's {min(left)} finds no base tensor in {self.files.folder}.")

    def _warn_of_unsaved_weights(self) -> None:
        unsaved = self.adapter.record.unsaved if self.adapter.record else {}
        if lost := [layer for layer, sample in unsaved.items() if not self._base.holds(layer, sample)]:
            warn(
                f"The run had {listed(lost, 3)}, which neither the base nor the adapter holds, so the merged "
                "model will not give the run's outputs. Merge into a save of the run's own base model, or "
                "train with those in modules_to_save."
            )

    def _settle_ties(self, tied: list[list[str]], filled_in: list[str]) -> None:
        """Weights that still agree stay tied. If the adapter has parted any, the config unties them."""
        parted = [group for group in tied if not self._still_equal(group)]
        if parted and self._structure and self.config:
            for section in (self.config, modelconfig.text_section(self.config)):
                section["tie_word_embeddings"] = False
            # In the T5 family that flag also switches a scaling of the outputs, so it must stay as it is.
            if "relative_attention_num_buckets" not in section:
                tied = self._structure.rebuilt(self.config).tied_groups()
            if stuck := [group for group in tied if not self._still_equal(group)]:
                raise LoraGAError(
                    f"The adapter changes {' and '.join(stuck[0])} differently, and this architecture always "
                    "ties them. Serve it unmerged, with loraga.export."
                )
        for key in filled_in:
            if any(key in group for group in tied):
                del self.outputs[key]

    def _check_new_model_is_whole(self, structure: Structure, config: dict[str, Any]) -> None:
        """`from_pretrained` would fill a gap with random values."""
        base = self.files.config or {}
        same_class = config.get("architectures") == base.get("architectures")
        has_always = structure.rebuilt(base).shapes if same_class else {}  # if it lacks one, that is unused
        for key, shape in structure.shapes.items():
            pieces = self._pieces.get(key, [])
            output = self.outputs.get(pieces[0].entry.key) if pieces and pieces[0].expert is None else None
            if output and output.shape != shape and key == CLASS_WEIGHTS:
                del self.outputs[output.key]
            elif (not pieces and key not in has_always) or (output and output.shape != shape):
                raise LoraGAError(
                    f"The merged model needs {key} of shape {shape}, which neither the base "
                    "nor the adapter has. Save the base model as the run built it, and merge into that."
                )

    def _still_equal(self, group: list[str]) -> bool:
        outputs = [self.outputs[self._pieces[key][0].entry.key] for key in group if key in self._pieces]
        if any(output.update for output in outputs):
            return False
        if all(output.source.file != self.adapter.weights and not output.new_rows for output in outputs):
            return True
        if len({output.size for output in outputs}) > 1:
            return False
        return len({output.digest() for output in outputs}) == 1


def _read_factors(pair: Pair, experts: int) -> tuple[np.ndarray, np.ndarray]:
    b = rearrange(pair.b.read(), "out (r expert) ... -> expert out (r ...)", expert=experts)
    return b, rearrange(pair.a.read(), "(expert r) ... -> expert r (...)", expert=experts)
