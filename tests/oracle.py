"""What the tests compare with: plain autograd, `torch.linalg.svd` and stock PEFT. No loraga code."""

import copy
import random
import warnings
from contextlib import contextmanager

import numpy as np
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from tests import tiny


def saved_tensors(model, adapter="default"):
    state = get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    return {key: tensor.detach().clone() for key, tensor in state.items()}


def factors(model, adapter="default"):
    """The trained A [r, d_in] and B [d_out, r] of each layer, read as a save would hold them."""
    state = model if isinstance(model, dict) else saved_tensors(model, adapter)
    found = {}
    for key, a in state.items():
        if key.endswith(("lora_A.weight", "lora_embedding_A")):
            b = state[key.replace("lora_A", "lora_B").replace("embedding_A", "embedding_B")]
            name, rank = key.removeprefix("base_model.model.").partition(".lora_")[0], len(a) // 2
            found[name] = a[:rank].flatten(1).double().cpu(), b[:, :rank].flatten(1).double().cpu()
    return found


def gradients(base, names, data, loss_fn=tiny.default_loss):
    """The mean gradient of each named module's weight, as [d_out, d_in]. Tied weights are parted first."""
    base = copy.deepcopy(base).train()
    modules = {name: base.get_submodule(name) for name in names}
    for module in modules.values():
        module.weight = torch.nn.Parameter(module.weight.detach().clone())
    for batch in data:
        (loss_fn(base, batch) / len(data)).backward()
    return {
        name: (
            m.weight.grad.T if isinstance(m, Conv1D | torch.nn.Embedding) else m.weight.grad.flatten(1)
        ).double()
        for name, m in modules.items()
    }


def projector(columns):
    basis = torch.linalg.qr(columns).Q
    return basis @ basis.T


def capture(gradient, a, b):
    """The share of the gradient that A's rows and B's columns take, over the exact SVD's share."""
    rest = gradient - gradient @ projector(a.T) - projector(b) @ gradient
    best = torch.linalg.svdvals(gradient)[: 2 * len(a)].square().sum()
    return float((gradient.square().sum() - rest.square().sum()) / best)


def overlap(first, second):
    return float((projector(first) * projector(second)).sum() / first.shape[1])


def worst_capture(model, base, data, loss_fn=tiny.default_loss, skip=()):
    found = {name: pair for name, pair in factors(model).items() if name not in skip}
    exact = gradients(base, found, data, loss_fn)
    return min(capture(exact[name], *found[name]) for name in found)


def assert_same_tensors(first, second, tolerance=0):
    first, second = (each if isinstance(each, dict) else saved_tensors(each) for each in (first, second))
    assert first
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def assert_same_subspaces(first, second, least=0.999):
    first, second = factors(first), factors(second)
    assert first and first.keys() == second.keys()
    for name, (a, b) in first.items():
        assert min(overlap(a.T, second[name][0].T), overlap(b, second[name][1])) >= least, name
        torch.testing.assert_close(
            (a.norm(), b.norm()), tuple(f.norm() for f in second[name]), rtol=1e-3, atol=0
        )


def assert_close(first, second, tolerance=2e-5):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def stock_load(base, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        # PEFT says these of the layers that a config targets, whatever the adapter.
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings=True`|.*ConvNd layer with groups")
        return PeftModel.from_pretrained(base, folder).eval()


def everything_about(model):
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks")
    return {
        "modules": [
            (name, type(m), m.training, sorted(vars(m)), [len(getattr(m, kind)) for kind in hooks])
            for name, m in model.named_modules()
        ],
        "tensors": [
            (name, id(t), t.requires_grad, t.detach().tolist(), None if t.grad is None else t.grad.tolist())
            for name, t in (*model.named_parameters(), *model.named_buffers())
        ],
        "configs": repr(getattr(model, "peft_config", None)),
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
    }


@contextmanager
def unchanged(model):
    before = everything_about(model)
    yield
    after = everything_about(model)
    assert [part for part in before if before[part] != after[part]] == []


def read_save(folder):
    """A save's tensors as `get_peft_model_state_dict` gives them, worked out from docs/format.md."""
    tensors, extras = (load_file(folder / name) for name in ("adapter_model.safetensors", "loraga.tensors"))
    for key, half in extras.items():
        name, _, part = key.rpartition(".")
        if part == "A":
            a = tensors[key := f"base_model.model.{name}.lora_A.weight"]
            assert torch.equal(a[: len(half)], half - a[len(half) :])
            tensors[key] = torch.cat([half, a[len(half) :]])
        elif part == "B0":
            b, change = tensors[key := f"base_model.model.{name}.lora_B.weight"].chunk(2, dim=1)
            assert torch.equal(change, b - half)
            tensors[key] = torch.cat([b, -half], 1)
    return tensors
