"""Adding up the ranks' estimates once, at the end, and sharing the factors that come of it."""

import torch
from torch import Tensor

from loraga.distributed.team import Team
from loraga.maths.sketches import Sketch


def reduce_to(owner: int, sketch: Sketch, team: Team) -> None:
    """Leave the sum of all ranks' states on `owner`, and nothing on the others.

    Ranks merge in pairs up a tree, so each sends its state once, and none holds more than two.
    """
    position = (team.rank - owner) % team.size
    step = 1
    while step < team.size:
        if position & step:
            for tensor in sketch.state:
                team.send(tensor, to=(team.rank - step) % team.size)
            sketch.state = []
            return
        if position + step < team.size:
            source = (team.rank + step) % team.size
            sketch.absorb([team.receive(tensor, source) for tensor in sketch.state])
        step *= 2


def broadcast_all(tensors: list[Tensor], owner: int, team: Team) -> list[Tensor]:
    """`owner`'s tensors, exactly, in fp32 on the host. The other ranks' give only the shapes."""
    flat = team.broadcast(torch.cat([tensor.flatten() for tensor in tensors]), owner)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
