"""Every use of a name that transformers does not publish, except for its key conversion."""

from typing import Any

from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss


def shifts_labels(model: Any) -> bool:
    """Whether the model's loss drops each row's first label, as a causal language model's does."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    if (loss := LOSS_MAPPING.get(getattr(model, "loss_type", None))) is not None:
        return loss is ForCausalLMLoss
    return hasattr(model, "can_generate") and model.can_generate()
