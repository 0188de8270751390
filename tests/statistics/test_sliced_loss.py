"""The loss in slices, against the model's own."""

import pytest
import torch
from torch import nn

from loraga.statistics.sliced_loss import sliced_loss
from tests import oracle, tiny


def loss_and_gradient(model, batch):
    loss = model(**batch).loss
    return loss, *torch.autograd.grad(loss, model.lm_head.weight)


def masked_batch(length):
    ids = torch.randint(tiny.VOCABULARY, (3, length), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[0], labels[1, : length // 2] = -100, -100  # so that some slices have no label at all
    return {"input_ids": ids, "labels": labels}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [2, 17])
@pytest.mark.parametrize("given", ["labels", "num_items_in_batch", "shift_labels"])
def test_the_loss_and_its_gradient_are_the_model_s_own(given, length, dtype):
    model, batch = tiny.llama().to(dtype), masked_batch(length)
    batch[given] = torch.tensor(100) if given == "num_items_in_batch" else batch["labels"]
    with oracle.unchanged(model), sliced_loss(model):
        sliced = loss_and_gradient(model, batch)
    torch.testing.assert_close(sliced, loss_and_gradient(model, batch))


def test_the_init_keeps_no_softmax_of_all_tokens_at_once(batches):
    kept = []

    def keep(tensor):
        if tensor.requires_grad and tensor.shape[-1:] == (tiny.VOCABULARY,):
            kept.append(tensor.numel() // tiny.VOCABULARY)
        return tensor.detach()

    def loss_fn(model, batch):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            return model(**batch).loss

    tiny.initialised(tiny.llama(intermediate_size=80), loss_fn=loss_fn)
    assert max(kept) == batches[0]["labels"].numel() // 8


def test_a_loss_function_of_the_user_s_own_is_used(batches):
    def make():
        model = tiny.llama()
        model.loss_function = lambda logits, **_: nn.functional.softplus(logits).mean()
        return model

    assert oracle.worst_capture(tiny.initialised(make()), make(), batches) >= 0.99


def test_labels_of_another_length_are_refused():
    model, batch = tiny.llama(), masked_batch(16)
    with sliced_loss(model), pytest.raises(ValueError, match="48 tokens, and there are 24 labels"):
        model(batch["input_ids"], labels=batch["labels"][:, :8])
