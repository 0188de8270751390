"""From the finished sums to the statistics that a recipe takes, in stacks of like matrices."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import compress, groupby, islice
from typing import Any

import torch
from torch import Tensor

from loraga.maths.covariance import Eigenpairs
from loraga.maths.sketches import summaries
from loraga.recipes.recipe import Need, Statistics
from loraga.statistics.passes import Tally
from loraga.statistics.sums import MatrixSums

# Of a stack's singular vectors. A recipe makes several copies of them, and an exact estimate's are large.
MOST_ENTRIES = 2**22


def stacked_statistics(
    matrices: list[MatrixSums],
    tally: Tally,
    weight_values: dict[MatrixSums, Tensor],
    done: Callable[[int], Any],
) -> Iterator[tuple[list[MatrixSums], Statistics]]:
    """Leaves out the matrices that got no gradient. The sums are used up."""
    for _, alike in groupby(_statistics(matrices, tally, weight_values), _kind):
        for first in alike:
            u, _, v = first[1].gradient
            stack = [first, *islice(alike, MOST_ENTRIES // (u.numel() + v.numel()))]  # noqa: B031
            sums, each = zip(*stack, strict=True)
            statistics = _stacked(each)
            has_gradient = statistics.has_gradient.tolist()
            if all(has_gradient):
                yield list(sums), statistics
            elif any(has_gradient):
                yield list(compress(sums, has_gradient)), _stacked(tuple(compress(each, has_gradient)))
            done(len(stack))


def _statistics(
    matrices: list[MatrixSums], tally: Tally, weight_values: dict[MatrixSums, Tensor]
) -> Iterator[tuple[MatrixSums, Statistics]]:
    """Lazily, since an exact gradient's SVD is large."""
    to_mean = 1 / tally.weight
    by_device = defaultdict(list)
    for sums in matrices:
        by_device[sums.target.device].append(sums)
    for device, group in by_device.items():
        others = [sketch for sums in group for need, sketch in sums.sketches.items() if need != Need.GRADIENT]
        covariances: dict[Any, Eigenpairs] = dict(summaries(others, device))
        by_gradient = {sums.sketches[Need.GRADIENT]: sums for sums in group}
        for sketch, spectrum in summaries(list(by_gradient), device):
            sums = by_gradient[sketch]
            inputs, outputs = (
                covariances.pop(sums.sketches.get(n), None) for n in (Need.INPUTS, Need.OUTPUTS)
            )
            mean = spectrum._replace(s=spectrum.s * to_mean)
            yield sums, Statistics(mean, inputs, outputs, weight_values.get(sums))


def _kind(found: tuple[MatrixSums, Statistics]) -> Any:
    target, (u, _, v) = found[0].target, found[1].gradient
    return target.rank, target.zero_side, u.device, u.shape, v.shape


def _stacked(parts: tuple[Any, ...]) -> Any:
    """Of tensors, of Nones, or of named tuples of those."""
    if isinstance(parts[0], tuple):
        return type(parts[0])(*map(_stacked, zip(*parts, strict=True)))
    if parts[0] is None:
        return None
    return torch.stack(parts) if len(parts) > 1 else parts[0][None]  # a lone one may be too large to copy
