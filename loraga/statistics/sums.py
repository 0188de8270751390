"""The running sums of every targeted matrix: whichever a recipe asks for."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from loraga.distributed.sharding import local
from loraga.maths.covariance import InputCovariance, OutputCovariance
from loraga.maths.estimators import Exact, LongStreaming, RoughStreaming, Streaming
from loraga.maths.sketches import Block, Sketch, settle
from loraga.model.heads import HeadLayer
from loraga.model.snapshot import full_precision
from loraga.model.targets import Target
from loraga.model.topology import WHOLE, Topology
from loraga.recipes import RECIPES
from loraga.recipes.recipe import Need
from loraga.settings import Settings

MANY_BATCHES = 64


@dataclass(eq=False)
class MatrixSums:
    target: Target
    index: int  # of the block within the target
    sketches: dict[Need, Sketch]
    block: Block = (WHOLE, WHOLE)  # the part of the weight that this rank sees
    owner: int = 0  # the rank that ends up with the sums over all ranks

    @property
    def name(self) -> str:
        return self.target.block_name(self.index)


def sketch_kinds(target: Target, settings: Settings, batches: int = 0) -> dict[Need, type[Sketch]]:
    """`batches` is how many are sure to come."""
    recipe = RECIPES[settings.recipe]
    streaming: type[Sketch] = RoughStreaming
    if recipe.needs_singular_vectors:
        streaming = Streaming if batches < MANY_BATCHES else LongStreaming
    kinds: dict[Need, type[Sketch]] = {
        Need.GRADIENT: Exact if settings.estimator == "exact" else streaming,
        Need.INPUTS: InputCovariance,
        Need.OUTPUTS: OutputCovariance,
    }
    needs = recipe.needs(settings)
    if isinstance(target, HeadLayer):
        needs -= {Need.GRADIENT}
    if target.zero_side == "A":  # an embedding reads ids, which have no covariance
        needs -= {Need.INPUTS}
    return {need: kind for need, kind in kinds.items() if need in needs}


class Sums:
    def __init__(
        self, targets: Iterable[Target], settings: Settings, topology: Topology, batches: int
    ) -> None:
        self._settings, self._topology = settings, topology
        self._sums = {
            target: [MatrixSums(target, i, self._new(target, batches)) for i in range(target.layout.blocks)]
            for target in targets
        }
        self.matrices = [matrix for blocks in self._sums.values() for matrix in blocks]
        self.head = [target for target in self._sums if isinstance(target, HeadLayer)]
        self._is_first_pass = True

    def _new(self, target: Target, batches: int) -> dict[Need, Sketch]:
        return {
            need: kind(rank=target.rank, seed=self._settings.seed, offload=self._settings.offload)
            for need, kind in sketch_kinds(target, self._settings, batches).items()
        }

    @property
    def _sketches(self) -> list[Sketch]:
        return [sketch for matrix in self.matrices for sketch in matrix.sketches.values()]

    def add(self, target: Target, x: Tensor, dy: Tensor, loss_scale: float) -> None:
        if target not in self._sums or dy.numel() == 0:
            return
        with full_precision([dy.device]):
            dy = local(dy) if loss_scale == 1 else local(dy).float() / loss_scale
            x = x if x is None else local(x).to(dy.device)
            for index, term in target.terms(x, dy):
                matrix = self._sums[target][index]
                matrix.block = self._topology.block(target, term.shape)
                for sketch in matrix.sketches.values():
                    sketch.add(term)

    def settle(self) -> None:
        """Call it after each backward pass."""
        settle(self._sketches)
        if self._is_first_pass:  # a layer that one batch has missed may be reached by few
            self._is_first_pass = False
            for matrix in self.matrices:
                if not any(sketch.state for sketch in matrix.sketches.values()):
                    matrix.sketches = self._new(matrix.target, batches=0)

    def not_finite(self) -> list[str]:
        """It waits once for each device."""
        peaks: dict[torch.device, list[tuple[str, Tensor]]] = defaultdict(list)
        for matrix in self.matrices:
            for tensor in (tensor for sketch in matrix.sketches.values() for tensor in sketch.state):
                peaks[tensor.device].append((matrix.name, tensor.abs().amax()))
        broken: list[str] = []
        for found in peaks.values():
            names, values = zip(*found, strict=True)
            broken += compress(names, (~torch.stack(values).isfinite()).tolist())
        return list(dict.fromkeys(broken))

    def bytes_by_device(self) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for sketch in self._sketches:
            for tensor in sketch.state:
                sizes[tensor.device] += tensor.nbytes
        return sizes
