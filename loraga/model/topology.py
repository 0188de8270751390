"""Reading from the weights how a model is spread over the ranks."""

import hashlib
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Shard

from loraga.distributed.sharding import fsdp_modules, is_zero3
from loraga.distributed.team import Team
from loraga.errors import LoraGAError
from loraga.maths.halves import SIDES
from loraga.maths.sketches import Block
from loraga.model.targets import Target

WHOLE = slice(None)


@dataclass(frozen=True)
class _TensorSplit:
    """One tensor's tensor-parallel sharding."""

    dim: int | None  # None if it is replicated, or cut in some other way than into plain chunks
    ranks: list[int]  # global ranks that share one batch
    position: int


class Topology:
    """Every rank's gradient is a block of the global one: all of it under data parallelism and FSDP,
    and some rows or columns under tensor parallelism. The global sum is the sum of all blocks."""

    def __init__(self, model: nn.Module, targets: list[Target], team: Team) -> None:
        if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
            raise LoraGAError("FSDP1 is not supported. Use FSDP2 (torch.distributed.fsdp.fully_shard).")
        under_fsdp = {
            id(parameter)
            for module in fsdp_modules(model)
            for parameter in module.parameters()  # type: ignore[attr-defined]
        }
        parameters = dict(model.named_parameters())
        sharded: dict[str, DTensor] = {name: p for name, p in parameters.items() if isinstance(p, DTensor)}
        self._splits = {
            id(parameter): split
            for name, parameter in sharded.items()
            if (split := _tensor_split(name, parameter, id(parameter) in under_fsdp))
        }
        self.zero3 = any(map(is_zero3, parameters.values()))
        # Whether a forward pass has collectives, so that all ranks must run the same passes.
        self.lockstep = bool(sharded) or self.zero3
        groups = {tuple(split.ranks) for split in self._splits.values()}
        if len(groups) > 1:
            raise LoraGAError("The layout is not recognised: the weights use several tensor-parallel meshes.")
        self._check_team_covers(sharded, team)
        ranks = team.global_ranks
        # Positions in the team of the ranks that share this rank's batches.
        self.same_data = [ranks.index(rank) for rank in groups.pop()] if groups and ranks else [team.rank]
        self._layers = {target: self._read_layer(target) for target in targets}

    def block(self, target: Target, shape: tuple[int, int]) -> Block:
        """Where in the layer's gradient a term of this shape belongs."""
        full = (target.d_out, target.d_in)
        if shape == full:
            return WHOLE, WHOLE
        if shape == self.local_shape(target):
            return self._local_block(target)
        raise LoraGAError(
            f"The layout of {target.name} is not recognised: its activations give a gradient of shape "
            f"{shape}, and its adapter is for {full}. With parallelize_module, add the adapter first, then "
            "shard base_layer and lora_B column-wise, or base_layer and lora_A row-wise."
        )

    def is_tensor_parallel(self, weight: Any) -> bool:
        return id(weight) in self._splits

    def local_shape(self, target: Target) -> tuple[int, int]:
        rows, columns = self._local_block(target)
        return len(range(target.d_out)[rows]), len(range(target.d_in)[columns])

    def _local_block(self, target: Target) -> Block:
        split = self._layers[target]
        if split is None or split.dim is None:
            return WHOLE, WHOLE
        chunk = -(-(target.d_out, target.d_in)[split.dim] // len(split.ranks))
        ours = slice(split.position * chunk, (split.position + 1) * chunk)
        return (ours, WHOLE) if split.dim == 0 else (WHOLE, ours)

    def _read_layer(self, target: Target) -> _TensorSplit | None:
        """The layer's split, if its adapter is sharded to match."""
        split = self._splits.get(id(target.weight))
        factors = {side: self._splits.get(id(target.parameter(side))) for side in SIDES}
        if target.parameter_name and (split or self.zero3):
            raise LoraGAError(
                f"{target.name}: target_parameters is not supported under tensor parallelism, expert "
                "parallelism or ZeRO-3. Use DDP, FSDP2 or ZeRO-2."
            )
        if any(factors[side] and isinstance(target.trained(side), FSDPModule) for side in SIDES):
            raise LoraGAError(
                f"{target.name}: a tensor-parallel LoRA factor cannot be an FSDP unit of its own. Call "
                "fully_shard on the enclosing block."
            )
        if split is None or not target.is_linear:
            return None
        if sorted(target.weight.shape) != sorted((target.d_out, target.d_in)):
            raise LoraGAError(
                f"{target.name} was sharded before the adapter was added, so each rank has an adapter of "
                "its own. Call get_peft_model before parallelize_module."
            )
        factor = factors["B" if split.dim == 0 else "A"]
        return split if factor is not None and factor.dim == split.dim else None

    @staticmethod
    def _check_team_covers(sharded: dict[str, DTensor], team: Team) -> None:
        for mesh in {parameter.device_mesh for parameter in sharded.values()}:
            ranks = mesh.mesh.flatten().tolist()
            if len(ranks) > 1 and not set(ranks) <= set(team.global_ranks):
                raise LoraGAError(f"The weights are sharded over ranks {ranks}: group must hold them all.")


def _tensor_split(name: str, parameter: DTensor, under_fsdp: bool) -> _TensorSplit | None:
    mesh, placements = parameter.device_mesh, parameter.placements
    # FSDP's mesh axes come first: (shard) or, in its hybrid form, (replicate, shard).
    fsdp_axes = 0 if not under_fsdp else 2 if placements[0].is_replicate() and mesh.ndim > 1 else 1
    if mesh.ndim == fsdp_axes:
        return None
    if mesh.ndim > fsdp_axes + 1:
        raise LoraGAError(f"The layout of {name} is not recognised: {placements} on {mesh}.")
    coordinate: Any = mesh.get_coordinate()
    placement = placements[-1]
    dim = placement.dim % parameter.ndim if type(placement) is Shard else None
    return _TensorSplit(dim, mesh.mesh[tuple(coordinate[:-1])].tolist(), coordinate[-1])


def check_ranks_agree(team: Team, value: Any, complaint: str) -> None:
    if len(set(team.share(hashlib.sha256(repr(value).encode()).hexdigest()))) > 1:
        raise LoraGAError(complaint)
