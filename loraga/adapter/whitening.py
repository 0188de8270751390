"""The whitened recipe's matrices for a whole adapter. They wait on the host for the optimizer."""

from typing import Any

from torch import Tensor

from loraga.maths.halves import Side
from loraga.maths.whitening import Whitener
from loraga.model.targets import Target


class Whitening(dict[str, Tensor]):
    """By their keys in the checkpoint. Empty for a recipe that has none."""

    def put(self, target: Target, side: Side, whitener: Whitener) -> None:
        # Rounding before any step keeps a resumed run exact.
        self[f"{target.name}.{side}.basis"] = whitener.rounded().basis.contiguous()
        self[f"{target.name}.{side}.shrink"] = whitener.shrink

    def of(self, target: Target, side: Side) -> Whitener | None:
        """With a leading axis for the layer's blocks."""
        basis, shrink = (self.get(f"{target.name}.{side}.{part}") for part in Whitener._fields)
        return None if basis is None or shrink is None else Whitener(basis, shrink)

    def put_head(self, layer: Target, whitener: Whitener, gain: Tensor) -> None:
        """A head's weight reads its input as A does."""
        self.put(layer, "A", whitener)
        self[f"{layer.name}.gain"] = gain

    def gain(self, layer: Target) -> float:
        return float(self.get(f"{layer.name}.gain", 1))

    def __deepcopy__(self, memo: Any) -> "Whitening":
        return self  # it is large, and never changes
