"""Comparing the result of several ranks with one process on all of their data."""

import pytest
import torch

import loraga
from tests import oracle, tiny

DATA = tiny.batches(8)
CASES = [
    {"estimator": "streaming", "offload": False, "offset": "adapter"},
    {"estimator": "exact", "offload": True, "offset": "adapter"},
    {"estimator": "streaming", "offload": True, "offset": "weights"},
    {"estimator": "exact", "offload": False, "offset": "weights", "scale": "weightS"},
]


def saved(folder):
    return oracle.read_save(folder)


def check_start(tensors, report, estimator, data=DATA):
    found = oracle.factors(tensors)
    exact = oracle.gradients(tiny.llama(), found, data)
    assert len(found) == 14 and report.batches_used == len(data)
    for layer in report.layers:
        gradient, (a, b) = exact[layer.name], found[layer.name]
        assert oracle.capture(gradient, a, b) >= 0.99
        if estimator == "exact":
            # The factors are the gradient's singular vectors, and the report has its singular values.
            values = torch.linalg.svdvals(gradient)[: 2 * tiny.RANK].tolist()
            assert layer.singular_values == pytest.approx(values, rel=1e-5)
            seen = (gradient @ a.T).norm(dim=0) / a.norm(dim=1), (b.T @ gradient).norm(dim=1) / b.norm(dim=0)
            assert torch.cat(seen).tolist() == pytest.approx(values, rel=1e-5)


def check_run(folder, steps):
    """`folder` has start, trained and continued: the ranks' saves after 0, 1 and 2 passes over `steps`."""
    alone = tiny.train(loraga.resume(tiny.llama(), folder / "start"), steps)
    oracle.assert_same_tensors(saved(folder / "trained"), alone, 1e-5)
    oracle.assert_close(tiny.logits(oracle.stock_load(tiny.llama(), folder / "trained")), tiny.logits(alone))
    oracle.assert_same_tensors(saved(folder / "continued"), tiny.train(alone, steps), 1e-5)
