"""The choice of the peak rates. docs/tuning.md has the reasons and the evidence."""

import math
from statistics import fmean, median

from torch import nn

from loraga.checkpoint.record import Terrain
from loraga.errors import LoraGAError, warn
from loraga.model import norms
from loraga.model.heads import find_head, is_task_model, saved_with
from loraga.model.subject import Subject

# Fitted on the tasks of docs/convergence.md but the one kept out, and set low: past the best is a cliff.
WHITENED_STEP, LORA_GA_STEP, HEAD_STEP, FEATURE_STEP = 0.056, 0.02, 1.3, 0.07
# Fitted on five convolutional networks whose BatchNorm trains. The second is a multiple of the usual ceiling.
NORMED_STEP, NORMED_CEILING = 0.17, 2
# They were fitted up to this rank, and near this width and length.
RANK, WIDTH, STEPS = 32, 576, 32
# LoRA-GA's best rate did not fall with a run's length up to this, the longest that was tried.
LORA_GA_STEPS = 256
# Beyond this many tokens in a step, more of them hardly allow a higher rate.
NOISY_TOKENS = 500
# The noise comes with the labels, so a classifier's many input tokens do not average it out. A batch counts
# as at most this many tokens for each label. The studies of text generation have two or three.
TOKENS_PER_LABEL = 4
# That was fitted at this length. A shorter run gathers less noise, so its labels count for more.
NOISY_STEPS = 120
# On few tokens the init overfits, and its steps look gentler than they are.
FEW_TOKENS = 128
# Of the usual rate. No model that FEATURE_STEP was fitted on gets less. Others can look far steeper than
# they are, as they do where the head is already trained or the loss goes mostly past it.
LEAST_BEHIND_A_HEAD, LEAST_IN_A_SEGMENTER = 0.5, 1
# Neighbouring pixels say the same, so their many labels do not average out a head's noise.
SHARE_FOR_A_SEGMENTER_S_HEAD = 0.3
# One step may change a row of A by this much, where the row starts at its usual length of 0.45 or less.
MOST_CHANGE_OF_A = 0.25
# Noise lengthens A as the root of the steps. It may gather no more than this many of those would.
STEPS_OF_A = 64
MOST_RISE = 16
# Without the whitened step, the same init bears less.
SHARE_FOR_PLAIN_ADAM = 0.6
# An embedding or a layer that trains whole has no small factor to soften its steps.
MOST_FOR_OTHER_PARAMETERS = 3e-4


def has_few_labels(terrain: Terrain | None, batches_per_step: float | None = None) -> bool:
    """Whether steps are noisy for want of labels, as a classifier's are. A late decay ends on that noise."""
    if terrain is None or not _is_sparsely_labelled(terrain):
        return False
    return _counted_tokens(terrain) * (batches_per_step or terrain.ranks) < NOISY_TOKENS


def _is_sparsely_labelled(terrain: Terrain) -> bool:
    return 0 < TOKENS_PER_LABEL * terrain.labels < terrain.tokens


def chosen_rate(subject: Subject, steps: int, batches_per_step: float | None = None) -> float:
    """The rate at which a step disturbs the loss as much as changing the weights by a fixed share would."""
    record, targets = subject.config.record, subject.targets
    terrain = record.terrain
    if terrain is None or record.report is None:
        if record.split and record.settings.get("scale") == "stable":  # a checkpoint of format 1
            scaling = median(target.scaling for target in targets)
            rule = lora_ga_rule(scaling=scaling, rank=_rank(subject), gamma=record.settings["gamma"])
            return rule * _for_length(steps, STEPS)
        raise LoraGAError("This run's statistics were not saved, so no rate can be chosen. Pass one as lr.")
    if not terrain.steepness:
        raise LoraGAError(
            "No rate can be chosen: no linear layer or convolution got a gradient, or their weights are all "
            "zero. Pass one as lr."
        )
    if record.split:  # it errs low on a classifier as it is, so every token counts
        share = _for_noise((terrain.tokens or NOISY_TOKENS) * (batches_per_step or terrain.ranks))
        return LORA_GA_STEP * _unit_rate(subject) * share * min(1, _for_length(steps, LORA_GA_STEPS))
    normed, ceiling = _under_batch_norm(subject, terrain), _ceiling(subject)
    rate = (normed or _whitened_rate(subject, terrain)) * _for_run(terrain, steps, batches_per_step)
    return min(rate, NORMED_CEILING * ceiling if normed else ceiling) * _for_evidence(subject)


def pace_of_a(subject: Subject, peak: float, steps: int, batches_per_step: float | None) -> float:
    """How many times higher A's rate is than B's `peak`.

    B's follows the loss, and on a steep one it would leave A nearly as it starts. A's follows its own length.
    Under a lower rate than the chosen one both slow down alike.
    """
    record = subject.config.record
    if not (record.terrain and record.terrain.steepness and record.report) or _training_norms(subject):
        return 1
    share = min(1, _for_run(record.terrain, steps, batches_per_step), math.sqrt(STEPS_OF_A / steps))
    of_a = _ceiling(subject) * share * _for_evidence(subject)
    return max(1, of_a / max(peak, chosen_rate(subject, steps, batches_per_step)))


def _unit_rate(subject: Subject) -> float:
    """The layers' effects add up."""
    return 1 / math.sqrt(len(subject.targets)) / subject.config.record.terrain.steepness


def _whitened_rate(subject: Subject, terrain: Terrain) -> float:
    rate = WHITENED_STEP * _unit_rate(subject)
    if terrain.feature_steepness:  # through a random head, the steepness says little of what a model bears
        least = LEAST_IN_A_SEGMENTER if _is_a_segmenter(subject, terrain) else LEAST_BEHIND_A_HEAD
        rate = max(FEATURE_STEP / terrain.feature_steepness, least * rate)
    return rate * min(1, RANK / _rank(subject)) ** 0.25 * math.sqrt(min(1, WIDTH / _width(subject)))


def _for_evidence(subject: Subject) -> float:
    record = subject.config.record
    seen = _counted_tokens(record.terrain) * record.report.batches_used
    return seen / (seen + FEW_TOKENS)


def _training_norms(subject: Subject) -> set[nn.Module]:
    after_the_factors = saved_with(find_head(subject.base_model, subject.adapter), subject.base_model)
    return norms.that_train(subject.runner) - after_the_factors


def _is_a_segmenter(subject: Subject, terrain: Terrain) -> bool:
    ends_in_pixels = not all(layer.is_linear for layer in find_head(subject.base_model, subject.adapter))
    return ends_in_pixels and not _is_sparsely_labelled(terrain)


def _under_batch_norm(subject: Subject, terrain: Terrain) -> float | None:
    """Norms that train hide the weights' scale from the loss, and make its gradients look far steeper than
    they are. So a step is sized by the weights' rows alone. None where that was not measured."""
    if not (training := _training_norms(subject)):
        return None
    samples = subject.config.record.fingerprint
    rates = [
        math.sqrt(fmean(v**2 for v in samples[t.name].values) * t.d_in / t.rank) / abs(t.scaling)
        for t in subject.targets
        if isinstance(t.base, nn.Conv2d) and t.name in samples and t.scaling
    ]
    if terrain.feature_steepness and min(len(training), len(rates)) > len(subject.targets) / 2:
        return NORMED_STEP * median(rates) / terrain.start_size
    warn(
        "Where BatchNorm trains, the chosen rate may be several times too high or too low. Give a rate, or "
        "put the norms alone in eval mode before the init, and keep them so."
    )
    return None


def most_rise(subject: Subject, peak: float) -> float:
    """How many times higher than the chosen `peak` the whitened step may go."""
    # While a classifier or a new module learns how common each class is, the gradients agree at any rate.
    # A rise then can leave an encoder with the same output for every input, and it does not recover.
    terrain = subject.config.record.terrain
    is_classifier = is_task_model(subject.base_model) or (terrain and _is_sparsely_labelled(terrain))
    if is_classifier or _trains_a_whole_matrix(subject):
        return 1
    return min(MOST_RISE, _ceiling(subject) / peak)


def _trains_a_whole_matrix(subject: Subject) -> bool:
    parameters = subject.runner.named_parameters()
    return any(p.requires_grad and p.ndim > 1 and "lora_" not in name for name, p in parameters)


def _counted_tokens(terrain: Terrain, worth: float = 1) -> float:
    """Of one batch."""
    return min(terrain.tokens or NOISY_TOKENS, worth * TOKENS_PER_LABEL * terrain.labels or math.inf)


def _for_run(terrain: Terrain, steps: int, batches_per_step: float | None) -> float:
    """The share of a whitened rate that the batch and the run's length leave."""
    tokens = _counted_tokens(terrain, max(1, NOISY_STEPS / steps)) * (batches_per_step or terrain.ranks)
    return _for_noise(tokens) * _for_length(steps, STEPS)


def _for_noise(tokens: float) -> float:
    return math.sqrt(tokens / (tokens + NOISY_TOKENS))


def _for_length(steps: int, usual: int) -> float:
    return ((usual + 8) / (steps + 8)) ** (1 / 3)


def _ceiling(subject: Subject) -> float:
    return MOST_CHANGE_OF_A * subject.config.record.terrain.start_size / math.sqrt(_width(subject))


def _rank(subject: Subject) -> float:
    return median(target.rank for target in subject.targets)


def _width(subject: Subject) -> float:
    return median(target.d_in for target in subject.targets)


def for_head(subject: Subject, peak: float, steps: int, batches_per_step: float | None) -> float:
    terrain = subject.config.record.terrain
    if terrain is None or not terrain.head_steepness:
        return for_other_parameters(peak)
    share = SHARE_FOR_A_SEGMENTER_S_HEAD if _is_a_segmenter(subject, terrain) else 1
    return share * HEAD_STEP * _for_run(terrain, steps, batches_per_step) / terrain.head_steepness


def for_other_parameters(peak: float) -> float:
    return min(peak, MOST_FOR_OTHER_PARAMETERS)


def lora_ga_rule(*, scaling: float, rank: float, gamma: float) -> float:
    """From the settings alone. An Adam step moves a weight as rate · scaling · sqrt(rank / gamma)."""
    return 2e-4 * math.sqrt(gamma / rank) / scaling
