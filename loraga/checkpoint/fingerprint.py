"""Recognising a base model from a few of its weights, in any dtype and also when quantised."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from loraga.errors import LoraGAError, listed, warn

ENTRIES = 16
# Relative distances. bf16 rounds by up to 0.004. 4-bit weights are off by 0.1 to 0.2, and unrelated
# weights by 1.4.
ROUNDING_TOLERANCE = 0.01
QUANTISATION_TOLERANCE = 0.5
# Of one entry, after any casts: relative, and absolute for fp16's smallest step.
CAST_ERRORS = {"rel_tol": 2**-7, "abs_tol": 2**-23}


@dataclass(frozen=True)
class Sample:
    shape: list[int]
    values: list[float]
    quantised: bool = False

    @classmethod
    def of(cls, shape: tuple[int, int], values: Iterable[float], quantised: bool = False) -> "Sample":
        return cls(list(shape), [float(f"{value:.5g}") for value in values], quantised)

    @property
    def mean_square(self) -> float:
        return statistics.fmean(value**2 for value in self.values)

    def distance(self, other: "Sample") -> float:
        # The floor keeps fp16's coarse steps near zero from counting as a difference.
        size = max(math.hypot(*self.values), math.hypot(*other.values), 1e-4)
        return math.dist(self.values, other.values) / size

    def may_be_a_cast_of(self, other: "Sample") -> bool:
        pairs = zip(self.values, other.values, strict=True)
        return self.quantised or other.quantised or all(math.isclose(*pair, **CAST_ERRORS) for pair in pairs)


def sample_positions(height: int, width: int) -> tuple[list[int], int]:
    """The rows and the one column that are sampled. Part of the checkpoint format."""
    count = min(ENTRIES, height)
    return [index * (height // count) for index in range(count)], width // 2


def differences(recorded: dict[str, Sample], found: dict[str, Sample]) -> list[str]:
    """The layers, of those in both, that show two models to be different."""
    different, noisy = [], {}
    for name, sample in recorded.items():
        other = found.get(name)
        if other is None:
            continue
        if sample.shape != other.shape:
            different.append(f"{name} (shape {other.shape}, not {sample.shape})")
        elif sample.quantised or other.quantised:
            noisy[name] = sample.distance(other)
        elif not sample.distance(other) <= ROUNDING_TOLERANCE:
            different.append(name)
    # An outlier can ruin one quantised block, so these are judged together.
    if noisy and statistics.median(noisy.values()) > QUANTISATION_TOLERANCE:
        different += [name for name, distance in noisy.items() if distance > QUANTISATION_TOLERANCE]
    return different


def check_same_base(recorded: dict[str, Sample], found: dict[str, Sample], what: str) -> None:
    if different := differences(recorded, found):
        raise LoraGAError(
            f"{what} was made for another base model: the weights differ in {listed(different, 3)}. "
            "Load the original base model; another dtype or a quantised copy will do."
        )
    # No refusal, since merging and unmerging leave as much.
    if changed := [
        name for name in recorded if name in found and not recorded[name].may_be_a_cast_of(found[name])
    ]:
        warn(
            f"{what} was made for a base whose weights differ a little in {listed(changed, 3)}, by more than "
            "another dtype explains. If an adapter had been merged into that base, use the merged model."
        )
