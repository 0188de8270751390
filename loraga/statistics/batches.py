"""Reading batches, and turning one into a loss."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from numbers import Number
from typing import Any

import torch
from accelerate.utils import send_to_device
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader

from loraga.compat.transformers_private import shifts_labels
from loraga.errors import LoraGAError

LossFn = Callable[[Any, Any], Tensor]
IGNORED_LABEL = -100


@contextmanager
def first_batches(dataloader: Iterable[Any], count: int) -> Iterator[Iterator[Any]]:
    if isinstance(dataloader, Mapping | Tensor | str) or not (
        hasattr(dataloader, "__iter__") or hasattr(dataloader, "__getitem__")
    ):
        raise LoraGAError(
            f"dataloader must yield batches, and a {type(dataloader).__name__} does not. To use one batch, "
            "pass [batch]."
        )
    try:
        yield islice(dataloader, count)
    finally:
        # A loader from accelerate that is left midway stays registered as the one being trained on.
        state = getattr(dataloader, "gradient_state", None)
        if state is not None and state.active_dataloader is dataloader:
            dataloader.end()


def moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, MutableMapping):
        # BatchEncoding.to would move the caller's own object, and a list of them would fill the device.
        batch = copy.copy(batch)
        batch.update({key: moved(value, device) for key, value in batch.items()})
        return batch
    return send_to_device(batch, device)


def has_no_supervised_token(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, Tensor) and bool((labels == IGNORED_LABEL).all())


def supervised_tokens(model: nn.Module, batch: Any) -> int | None:
    """What the model's own loss is a mean over, as Trainer counts it."""
    if not isinstance(batch, Mapping):
        return None
    labels, starts = batch.get("shift_labels", batch.get("labels")), batch.get("start_positions")
    if not isinstance(labels, Tensor):
        return 2 * starts.numel() if isinstance(starts, Tensor) else None  # an answer's start and its end
    if labels.is_floating_point() and labels.ndim > 1:  # soft labels, or several to an example
        return int((labels != IGNORED_LABEL).any(-1).sum())
    if labels.ndim and "shift_labels" not in batch and shifts_labels(inner_model(model)):
        labels = labels[..., 1:]
    return int((labels != IGNORED_LABEL).sum())


@dataclass(frozen=True)
class TokenMean:
    """A loss that is known to be a mean over the supervised tokens. Its batches are weighed by those."""

    loss_fn: LossFn

    def __call__(self, model: nn.Module, batch: Any) -> Tensor:
        return self.loss_fn(model, batch)


def inner_model(model: nn.Module) -> nn.Module:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _default_loss(model: nn.Module, batch: Any) -> Tensor:
    if not isinstance(batch, Mapping):
        raise LoraGAError(
            f"A batch is a {type(batch).__name__}, not a mapping of the model's arguments. Pass "
            "loss_fn(model, batch)."
        )
    output = model(**_accepted_columns(model, batch))
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise LoraGAError(
            f"The model returned no loss for a batch with {list(batch)}. Add labels to the batches "
            "(for CLIP, return_loss=True), or pass loss_fn(model, batch)."
        )
    return loss


DEFAULT_LOSS = TokenMean(_default_loss)


def checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise LoraGAError(f"The loss must be a scalar tensor; got {found}.")
    return loss.reshape(())


def _accepted_columns(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(inner_model(model).forward).parameters
    # Through **kwargs a model may take tensors that it does not name, but not raw text or ids.
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {
        key: value
        for key, value in batch.items()
        if key in parameters or (takes_any and isinstance(value, Tensor | Number | Mapping))
    }


def batch_size_of(dataloader: Any) -> int:
    """Zero if it does not say. One may mean that the data set's items are whole batches."""
    size = dataloader.batch_size if isinstance(dataloader, DataLoader) else None
    return size if size and size > 1 else 0


def length_of(dataloader: Any) -> int:
    """Zero if it does not say."""
    try:
        return len(dataloader)
    except TypeError:  # a generator, or a DataLoader over an iterable data set
        return 0
