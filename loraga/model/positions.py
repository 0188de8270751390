"""A model's tables of positions. They are made as it is built, so later changes of its config miss them."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn

_LENGTHS = re.compile(r"max_\w*position\w*|n_positions")
_MOST_SPARE_ROWS = 2  # as BART and OPT have


@dataclass(frozen=True)
class PositionTables:
    heights: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()  # RoBERTa and XGLM count positions from the padding token's id

    @classmethod
    def of(cls, model: nn.Module) -> "PositionTables":
        tables = [part for path, part in model.named_modules() if re.search("position|wpe$", path)]
        return cls(
            tuple(table.num_embeddings for table in tables if isinstance(table, nn.Embedding)),
            tuple(pad for table in tables if (pad := getattr(table, "padding_idx", None)) is not None),
        )

    def ignore(self, name: str, value: Any, in_file: Any = None) -> bool:
        """Whether they were made without this setting of the config."""
        if name == "pad_token_id":
            return bool(self.pads) and value not in self.pads
        return bool(_LENGTHS.fullmatch(name)) and self._have(in_file) and not self._have(value)

    def _have(self, length: Any) -> bool:
        return any(
            length == height - spare for height in self.heights for spare in range(_MOST_SPARE_ROWS + 1)
        )
