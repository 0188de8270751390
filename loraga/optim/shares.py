"""How much of a rate the batch, the run's length and the init's evidence leave."""

import math

from loraga.checkpoint.record import Terrain

# The rates were fitted near this length.
STEPS = 32
# Beyond this many tokens in a step, more of them hardly allow a higher rate.
NOISY_TOKENS = 500
# The noise comes with the labels, so a classifier's many input tokens do not average it out. A batch counts
# as at most this many tokens for each label. The studies of text generation have two or three.
TOKENS_PER_LABEL = 4
# That was fitted at this length. A shorter run gathers less noise, so its labels count for more.
NOISY_STEPS = 120
# On few tokens the init overfits, and its steps look gentler than they are.
FEW_TOKENS = 128


def is_sparsely_labelled(terrain: Terrain) -> bool:
    return 0 < TOKENS_PER_LABEL * terrain.labels < terrain.tokens


def has_few_labels(terrain: Terrain | None, batches_per_step: float) -> bool:
    """Whether steps are noisy for want of labels, as a classifier's are. A late decay ends on that noise."""
    if terrain is None or not is_sparsely_labelled(terrain):
        return False
    return _counted_tokens(terrain) * batches_per_step < NOISY_TOKENS


def for_run(terrain: Terrain, steps: int, batches_per_step: float) -> float:
    """Of a whitened rate, for the batch and the run's length together."""
    tokens = _counted_tokens(terrain, max(1, NOISY_STEPS / steps)) * batches_per_step
    return for_noise(tokens) * for_length(steps)


def for_noise(tokens: float) -> float:
    return math.sqrt(tokens / (tokens + NOISY_TOKENS))


def for_length(steps: int, usual: int = STEPS) -> float:
    return ((usual + 8) / (steps + 8)) ** (1 / 3)


def for_evidence(terrain: Terrain, batches_seen: int) -> float:
    seen = _counted_tokens(terrain) * batches_seen
    return seen / (seen + FEW_TOKENS)


def _counted_tokens(terrain: Terrain, worth: float = 1) -> float:
    """Of one batch."""
    return min(terrain.tokens or NOISY_TOKENS, worth * TOKENS_PER_LABEL * terrain.labels or math.inf)
