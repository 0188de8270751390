"""A whitened run's peak rates: B's, A's and a head's. docs/tuning.md has the reasons and the evidence."""

import math
from functools import cached_property
from statistics import median

from torch import nn

from loraga.checkpoint.record import Terrain
from loraga.errors import warn
from loraga.model import norms
from loraga.model.heads import count_below_the_head, find_head, is_task_model
from loraga.model.subject import Subject
from loraga.optim import rise, shares
from loraga.reporting import NO_GRADIENT

# Fitted on the tasks of docs/convergence.md but those kept out, and set low: past the best is a cliff.
WHITENED_STEP, HEAD_STEP, FEATURE_STEP = 0.056, 1.3, 0.07
# Fitted on five convolutional networks whose BatchNorm trains. The second is a multiple of the usual ceiling.
NORMED_STEP, NORMED_CEILING = 0.17, 2
# They were fitted up to this rank, and near this width.
RANK, WIDTH = 32, 576
# The shares of the loss that a step may promise to take away. The best rates lay between these two.
SMALL_DESCENT, MOST_DESCENT = 0.4, 1.3
# A loss that is near zero only because its terms cancel would otherwise bring the rate down to nothing.
LEAST_SHARE_FOR_DESCENT = 1 / 8
# Of the usual rate. No model that FEATURE_STEP was fitted on gets less. Others can look far steeper than
# they are, as they do where the head is already trained or the loss goes mostly past it.
LEAST_BEHIND_A_HEAD, LEAST_IN_A_SEGMENTER, LEAST_BEHIND_A_TRAINED_HEAD = 0.5, 1, 2
# Random heads were measured at 0.8 to 1.3, and trained ones at 8 to 20.
ALIGNMENT_OF_A_TRAINED_HEAD = 4
# Neighbouring pixels say the same, so their many labels do not average out a head's noise.
SHARE_FOR_A_SEGMENTER_S_HEAD = 0.3
# One step may change a row of A by this much, where the row starts at its usual length of 0.45 or less.
MOST_CHANGE_OF_A = 0.25
# Noise lengthens A as the root of the steps. It may gather no more than this many of those would.
STEPS_OF_A = 64
MOST_RISE = 16


class WhitenedRates:
    """For a run whose record has its terrain and its report."""

    def __init__(self, subject: Subject, steps: int, batches_per_step: float) -> None:
        self._subject, self._steps = subject, steps
        self._terrain: Terrain = subject.config.record.terrain
        self._for_run = shares.for_run(self._terrain, steps, batches_per_step)
        self._for_evidence = shares.for_evidence(self._terrain, subject.config.record.report.batches_used)
        self._width = median(target.d_in for target in subject.targets)
        self._ceiling = MOST_CHANGE_OF_A * self._terrain.start_size / math.sqrt(self._width)
        self._head = find_head(subject.base_model, subject.adapter)
        self._training_norms = _training_norms(subject)

    @property
    def chosen(self) -> float:
        """B's."""
        return self._by_steepness * self._for_descent

    def pace(self, peak: float) -> float:
        """How many times higher A's rate is than B's `peak`.

        B's follows the loss, and on a steep one it would leave A nearly as it starts. A's follows its own
        length. Under a lower rate than the steepness allows, both slow down alike.
        """
        if self._training_norms:
            return 1
        share = min(1, self._for_run, math.sqrt(STEPS_OF_A / self._steps))
        return max(1, self._ceiling * share * self._for_evidence / max(peak, self._by_steepness))

    def rise_limits(self, peak: float) -> rise.Limits:
        """For the chosen `peak`."""
        # While a classifier or a new module learns how common each class is, the gradients agree at any rate.
        # A rise then can leave an encoder with the same output for every input, and it does not recover.
        is_classifier = is_task_model(self._subject.base_model) or shares.is_sparsely_labelled(self._terrain)
        if is_classifier or _trains_a_whole_matrix(self._subject.runner):
            return rise.Limits()
        most = min(MOST_RISE, self._ceiling / peak)
        easy = self._rate_for_descent(SMALL_DESCENT) / peak if self._knows_the_whole_descent else 1
        # A's rate allows for the noise, and the ceiling does not.
        return rise.Limits(most, min(most, easy, self.pace(peak)))

    @property
    def of_head(self) -> float | None:
        if not self._terrain.head_steepness:
            return None
        share = SHARE_FOR_A_SEGMENTER_S_HEAD if self._is_a_segmenter else 1
        return share * HEAD_STEP * self._for_run / self._terrain.head_steepness

    @property
    def has_a_trained_head(self) -> bool:
        """Where BatchNorm trains the rate is near a cliff, so the longer warm-up stays."""
        return self._terrain.head_alignment > ALIGNMENT_OF_A_TRAINED_HEAD and not self._training_norms

    @cached_property
    def _by_steepness(self) -> float:
        normed = self._under_batch_norm()
        ceiling = NORMED_CEILING * self._ceiling if normed else self._ceiling
        return min((normed or self._usual_rate()) * self._for_run, ceiling) * self._for_evidence

    @property
    def _for_descent(self) -> float:
        """The steepness takes the rows' effects to be unrelated. Where all rows want the same change they add
        up, and a step that promises far more than the whole loss overshoots."""
        if not self._terrain.descent or self._training_norms:
            return 1
        share = self._rate_for_descent(MOST_DESCENT) / self._by_steepness
        if share < LEAST_SHARE_FOR_DESCENT:
            warn(
                "The loss is very small beside its gradient, so loraga chose an eighth of its usual rate. "
                "That may be far off, as it is where a loss is small because its terms cancel. Give a rate."
            )
        return min(1, max(LEAST_SHARE_FOR_DESCENT, share))

    @property
    def _knows_the_whole_descent(self) -> bool:
        """It leaves out an embedding, and a layer whose gradient was not estimated."""
        layers = self._subject.config.record.report.layers
        left_out = [layer.init == "plain" and layer.reason != NO_GRADIENT for layer in layers]
        left_out += [target.zero_side == "A" for target in self._subject.targets]
        return bool(self._terrain.descent) and not any(left_out)

    def _rate_for_descent(self, share_of_the_loss: float) -> float:
        return share_of_the_loss * shares.for_length(self._steps) / self._terrain.descent

    def _usual_rate(self) -> float:
        terrain, targets = self._terrain, self._subject.targets
        rate = WHITENED_STEP * terrain.unit_rate(len(targets))
        # Through a random head, the steepness says little of what a model bears.
        if terrain.feature_steepness:
            least = LEAST_IN_A_SEGMENTER if self._is_a_segmenter else LEAST_BEHIND_A_HEAD
            least = LEAST_BEHIND_A_TRAINED_HEAD if self.has_a_trained_head else least
            rate = max(FEATURE_STEP / terrain.feature_steepness, least * rate)
        rank = median(target.rank for target in targets)
        return rate * min(1, RANK / rank) ** 0.25 * math.sqrt(min(1, WIDTH / self._width))

    @property
    def _is_a_segmenter(self) -> bool:
        ends_in_pixels = not all(layer.is_linear for layer in self._head)
        return ends_in_pixels and not shares.is_sparsely_labelled(self._terrain)

    def _under_batch_norm(self) -> float | None:
        """Norms that train hide the weights' scale from the loss, and make its gradients look far steeper
        than they are. So a step is sized by the weights' rows alone. None where that was not measured."""
        if not self._training_norms:
            return None
        samples, targets = self._subject.config.record.fingerprint, self._subject.targets
        rates = [
            math.sqrt(samples[t.name].mean_square * t.d_in / t.rank) / abs(t.scaling)
            for t in targets
            if isinstance(t.base, nn.Conv2d) and t.name in samples and t.scaling
        ]
        if self._terrain.feature_steepness and min(self._training_norms, len(rates)) > len(targets) / 2:
            return NORMED_STEP * median(rates) / self._terrain.start_size
        warn(
            "Where BatchNorm trains, the chosen rate may be several times too high or too low. Give a rate, "
            "or put the norms alone in eval mode before the init, and keep them so."
        )
        return None


def _training_norms(subject: Subject) -> int:
    """At the init, which the terrain describes. An evaluation or a resume may have changed the modes."""
    if (recorded := subject.config.record.terrain.training_norms) is not None:
        return recorded
    return count_below_the_head(norms.that_train(subject.runner), subject.base_model, subject.adapter)


def _trains_a_whole_matrix(model: nn.Module) -> bool:
    return any(p.requires_grad and p.ndim > 1 and "lora_" not in name for name, p in model.named_parameters())
