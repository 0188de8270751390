"""Every use of a name that transformers does not publish, except for its key conversion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss


def shifts_labels(model: Any) -> bool:
    """Whether the model's loss drops each row's first label, as a causal language model's does."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    if (loss := LOSS_MAPPING.get(getattr(model, "loss_type", None))) is not None:
        return loss is ForCausalLMLoss
    return hasattr(model, "can_generate") and model.can_generate()


def was_loaded(parameter: Any) -> bool:
    """Whether `from_pretrained` found this very Parameter in the checkpoint."""
    return getattr(parameter, "_is_hf_initialized", False)


def never_stored(model: Any) -> list[str]:
    """The keys of weights that the model computes as it is built, as Marian does its positions."""
    return list(getattr(model, "_keys_to_ignore_on_save", None) or [])


def has_stock_causal_loss(module: Any) -> bool:
    """`loss_function` itself is not read, since on a model without a loss that logs a warning."""
    return (
        isinstance(module, PreTrainedModel)
        and not hasattr(module, "_loss_function")
        and LOSS_MAPPING.get(getattr(module, "loss_type", None)) is ForCausalLMLoss
    )


@contextmanager
def causal_loss_replaced(model: Any, loss: Callable[..., Any]) -> Iterator[None]:
    model._loss_function = loss
    try:
        yield
    finally:
        del model._loss_function
