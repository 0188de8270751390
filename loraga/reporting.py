"""What an initialisation did, as plain data, a table and a plot."""

import html
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from loraga.errors import import_extra, readable_size

NO_GRADIENT = "no gradient"  # the one reason for a plain init that takes batches to find


def from_known_fields(cls: Any, data: dict[str, Any]) -> Any:
    """A later release may have added fields."""
    return cls(**{field.name: data[field.name] for field in fields(cls) if field.name in data})


@dataclass(frozen=True)
class LayerReport:
    name: str
    rank: int
    init: str  # the recipe's name, "padded" or "plain"
    reason: str | None  # why it is not the recipe's
    singular_values: list[float]  # of the mean gradient, largest first


@dataclass(frozen=True)
class MemoryReport:
    """Peak bytes on one device. On the host, `other` includes Python and the libraries."""

    peak: int
    weights: int
    estimator: int
    other: int


@dataclass(frozen=True, repr=False)
class Report:
    layers: list[LayerReport]
    batches_used: int  # summed over data-parallel ranks
    batches_skipped: int
    seconds: float
    memory: dict[str, MemoryReport]  # by "host" or a device's name; this process only

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Report":
        layers = [from_known_fields(LayerReport, layer) for layer in data["layers"]]
        memory = {place: from_known_fields(MemoryReport, usage) for place, usage in data["memory"].items()}
        return from_known_fields(cls, {**data, "layers": layers, "memory": memory})

    def summary(self) -> str:
        fallbacks = sum(layer.reason is not None for layer in self.layers)
        lines = [
            f"{len(self.layers)} layers, {fallbacks} with a fallback; "
            f"{self.batches_used} batches used, {self.batches_skipped} skipped; {self.seconds:.1f} s"
        ]
        lines += [
            f"Peak memory, {place}: {readable_size(usage.peak)} = weights {readable_size(usage.weights)}"
            f" + estimator {readable_size(usage.estimator)} + the rest {readable_size(usage.other)}"
            for place, usage in self.memory.items()
        ]
        return "\n".join(lines)

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw each layer's spectrum, coloured by the layer's role. Returns the matplotlib figure."""
        pyplot = import_extra("matplotlib.pyplot", "plot")
        figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
        colours: dict[str, str] = {}
        for layer in self.layers:
            values = [value for value in layer.singular_values if value > 0]
            if not values:
                continue
            role = layer.name.rpartition(".")[2].partition("[")[0]
            label = None if role in colours else role
            colour = colours.setdefault(role, f"C{len(colours)}")
            relative = [value / values[0] for value in values]
            axes.plot(range(1, len(values) + 1), relative, color=colour, alpha=0.5, lw=0.8, label=label)
        axes.set(yscale="log", xlabel="index", ylabel="singular value / largest", title="Gradient spectra")
        axes.legend(fontsize="small", ncols=2)
        if path is not None:
            figure.savefig(path, dpi=120)
        pyplot.close(figure)  # or a notebook shows it twice
        return figure

    def _table(self, style: str) -> str:
        from tabulate import tabulate  # slow to import

        rows = [
            [
                layer.name,
                layer.rank,
                " ".join(f"{value:.3g}" for value in layer.singular_values[:4]),
                f"{layer.init}: {layer.reason}" if layer.reason else layer.init,
            ]
            for layer in self.layers
        ]
        return tabulate(
            rows, ["layer", "rank", "leading singular values", "init"], style, disable_numparse=True
        )

    def __repr__(self) -> str:
        return f"{self._table('plain')}\n\n{self.summary()}"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.summary())}</pre>{self._table('html')}"
