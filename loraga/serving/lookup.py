"""Finding the stored tensors that an adapter's keys mean, and checking that they are the run's base."""

import re
from typing import Any

from loraga.checkpoint.fingerprint import ROUNDING_TOLERANCE, Sample, check_same_base, sample_positions
from loraga.checkpoint.folder import Checkpoint, Pair
from loraga.checkpoint.tensorfile import Entry
from loraga.errors import LoraGAError
from loraga.serving.modelfiles import ModelFiles, Piece, renamed
from loraga.serving.structure import Structure, structure_for

ATTENTION_OUTPUT = ".base_layer.out_proj"
_COMPUTED = re.compile(r"(.+)\.(weight_v|weight_orig|parametrizations\.weight\.original\d*)")


class Lookup:
    """Plain layers inside numbered blocks are matched by name. The rest needs the model's `structure`:
    embeddings and heads may be tied or new, and keys may be renamed or fused."""

    def __init__(
        self, files: ModelFiles, adapter: Checkpoint, whole: list[str], config: dict[str, Any] | None
    ) -> None:
        """`whole` are the keys that the adapter holds without factors, and `config` is the run's model's."""
        self._files, self._adapter = files, adapter
        self._paths = {pair.path for pair in adapter.pairs}
        self.structure: Structure | None = None
        self.pieces: dict[str, list[Piece]] = {}  # under a structure

        keys = [*map(self.weight_of, adapter.pairs), *map(unwrapped, whole)]
        self._renaming = files.match_by_name(keys)
        if self._renaming is None:
            _check_none_is_computed(files, self._paths)
        has_embedding = any(pair.is_embedding for pair in adapter.pairs)
        in_blocks = not has_embedding and all(re.search(r"\.\d+\..+\.", key) for key in keys)
        if self._renaming is None or (files.is_of_transformers and not in_blocks):
            self.structure = structure_for(files, config or {}, adapter.config, list(map(unwrapped, keys)))
            self.pieces = self.structure.pieces(files)

    def weight_of(self, pair: Pair) -> str:
        """PEFT gives an `nn.MultiheadAttention` one pair at its own path, and one inside for its output."""
        if pair.path + ATTENTION_OUTPUT in self._paths:
            return f"{pair.path}.in_proj_weight"
        return f"{unwrapped(pair.path) if pair.path.endswith(ATTENTION_OUTPUT) else pair.path}.weight"

    def find(self, key: str) -> list[Piece]:
        if self.structure:
            return self.pieces.get(key, [])
        entry = self._files.entries.get(renamed(key, self._renaming or ""))
        return [Piece(entry)] if entry else []

    def require(self, key: str) -> list[Piece]:
        if pieces := self.find(key):
            return pieces
        raise LoraGAError(
            f"The adapter's {key} finds no base tensor in {self._files.folder}, or one that is stored in "
            "another shape. Pass the model that it was trained on, or use PEFT's merge_and_unload."
        )

    def is_transposed(self, path: str) -> bool:
        if self.structure:
            return self.structure.stores_transposed(path)
        return self._files.stores_transposed(path, self._adapter.config.get("fan_in_fan_out", False))

    def holds(self, layer: str, sample: Sample) -> bool:
        """The sample is of the weight as it is stored. If it has no values, the shape decides."""
        found = [_sample(piece.entry, transposed=False) for piece in self.find(f"{layer}.weight")]
        return any(
            each.shape == sample.shape and (not sample.values or sample.distance(each) <= ROUNDING_TOLERANCE)
            for each in found
        )

    def check_base(self) -> None:
        recorded = self._adapter.base_fingerprint
        found = {
            name: _sample(piece.entry, self.is_transposed(name))
            for name in recorded
            for piece in self.find(f"{name}.weight")[:1]
        }
        check_same_base(recorded, found, str(self._adapter.folder))


def _check_none_is_computed(files: ModelFiles, paths: set[str]) -> None:
    """Either name may have a first segment that the other lacks."""
    for layer in (match[1] for key in files.entries if (match := _COMPUTED.fullmatch(key))):
        for path in paths:
            if layer in (path, renamed(path, "-")) or path == renamed(layer, "-"):
                raise LoraGAError(
                    f"The base computes {path}'s weight from other tensors, as weight_norm does, so no "
                    "update can be added to it, and PEFT's merge_and_unload loses one. Serve it unmerged."
                )


def unwrapped(key: str) -> str:
    return key.replace(".base_layer", "").replace(".token_adapter", "")


def _sample(entry: Entry, transposed: bool) -> Sample:
    shape = (entry.width, entry.shape[0]) if transposed else (entry.shape[0], entry.width)
    rows, column = sample_positions(*shape)
    positions = [column * entry.width + row if transposed else row * entry.width + column for row in rows]
    return Sample.of(shape, (float(entry.read_flat(position, 1)[0]) for position in positions))
