"""What an initialisation did, as plain data, a table and a plot."""

import html
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from loraga.errors import import_extra, readable_size


@dataclass(frozen=True)
class LayerReport:
    name: str
    rank: int
    init: str  # "lora-ga", "padded" or "plain"
    reason: str | None  # why it is not "lora-ga"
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
        layers = [LayerReport(**layer) for layer in data["layers"]]
        memory = {place: MemoryReport(**usage) for place, usage in data["memory"].items()}
        return cls(**{**data, "layers": layers, "memory": memory})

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

    def _table(self) -> list[list[str]]:
        rows = [["layer", "rank", "leading singular values", "init"]]
        for layer in self.layers:
            leading = " ".join(f"{value:.3g}" for value in layer.singular_values[:4])
            init = f"{layer.init}: {layer.reason}" if layer.reason else layer.init
            rows.append([layer.name, str(layer.rank), leading, init])
        return rows

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n".join([*lines, "", self.summary()])

    def _repr_html_(self) -> str:
        rows = ""
        for index, row in enumerate(self._table()):
            tag = "td" if index else "th"
            rows += "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
        return f"<pre>{html.escape(self.summary())}</pre><table>{rows}</table>"
