"""Adding up the ranks' estimates once, at the end, and sharing the factors that come of it."""

import torch

from loraga.distributed.team import Team
from loraga.maths.estimators import Estimator
from loraga.maths.factors import Factors


def reduce_to(owner: int, estimator: Estimator, team: Team) -> None:
    """Leave the sum of all ranks' states on `owner`, and nothing on the others.

    Ranks merge in pairs up a tree, so each sends its state once, and none holds more than two.
    """
    position = (team.rank - owner) % team.size
    step = 1
    while step < team.size:
        if position & step:
            for tensor in estimator.state:
                team.send(tensor, to=(team.rank - step) % team.size)
            estimator.state = []
            return
        if position + step < team.size:
            source = (team.rank + step) % team.size
            estimator.absorb([team.receive(tensor, source) for tensor in estimator.state])
        step *= 2


def broadcast_factors(
    factors: Factors | None, shape: tuple[int, int, int], owner: int, team: Team
) -> Factors:
    """`owner`'s factors, bit for bit, in host memory. `shape` is (d_out, d_in, r)."""
    d_out, d_in, rank = shape
    sizes = [rank * d_in, d_out * rank, 2 * rank]
    if factors is None:
        flat = torch.empty(sum(sizes), dtype=torch.float32)
    else:
        flat = torch.cat([part.flatten() for part in (factors.a, factors.b, factors.singular_values)])
    a, b, singular_values = team.broadcast(flat, owner).split(sizes)
    return Factors(a.view(rank, d_in), b.view(d_out, rank), singular_values)
