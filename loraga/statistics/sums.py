"""The running gradient sum of every targeted matrix."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from loraga.distributed.sharding import local
from loraga.maths.estimators import ESTIMATORS, Block, Estimator
from loraga.model.targets import Kind, Target
from loraga.model.topology import WHOLE, Topology
from loraga.settings import Settings
from loraga.statistics.kinds import TERMS


@dataclass
class MatrixSum:
    target: Target
    index: int  # of the block within the target
    estimator: Estimator
    block: Block = (WHOLE, WHOLE)  # the part of the gradient that this rank sees
    owner: int = 0  # the rank that ends up with the sum over all ranks

    @property
    def name(self) -> str:
        return self.target.block_name(self.index)


def why_not_estimated(target: Target) -> str | None:
    """The reason for a plain init that is known before any batch has run."""
    if target.kind is Kind.ATTENTION:
        return "nn.MultiheadAttention is not supported"
    if 2 * target.rank > min(target.d_out, target.d_in):
        return f"too narrow: 2r = {2 * target.rank} exceeds a side of {target.d_out}x{target.d_in}"
    return None


class GradientSums:
    def __init__(self, targets: list[Target], settings: Settings, topology: Topology) -> None:
        self._topology = topology
        kind = ESTIMATORS[settings.estimator]
        self._sums = {
            target: [
                MatrixSum(target, index, kind(rank=target.rank, seed=settings.seed, offload=settings.offload))
                for index in range(target.layout.blocks)
            ]
            for target in targets
            if why_not_estimated(target) is None
        }
        self.matrices = [matrix for blocks in self._sums.values() for matrix in blocks]

    def add(self, target: Target, x: Tensor, dy: Tensor, loss_scale: float) -> None:
        if target not in self._sums or dy.numel() == 0:
            return
        with torch.autocast(dy.device.type, enabled=False):
            dy = local(dy) if loss_scale == 1 else local(dy).float() / loss_scale
            x = x if x is None else local(x).to(dy.device)
            for index, term in TERMS[target.kind](target, x, dy):
                matrix = self._sums[target][index]
                matrix.block = self._topology.block(target, term.shape)
                matrix.estimator.add(term)

    def not_finite(self) -> list[str]:
        return [
            matrix.name
            for matrix in self.matrices
            if not all(tensor.isfinite().all() for tensor in matrix.estimator.state)
        ]

    def bytes_by_device(self) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for matrix in self.matrices:
            for tensor in matrix.estimator.state:
                sizes[tensor.device] += tensor.nbytes
        return sizes
