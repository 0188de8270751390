"""A run's whole life on a simulated device, where a stray host tensor is an error."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import loraga
from tests import oracle, second_device, tiny

CASES = [
    {},
    {"offload": True, "offset": "weights"},
    {"estimator": "exact", "offload": True, "scale": "weightS"},
    {"recipe": "whitened"},
    {"recipe": "whitened", "offload": True},
]


def base(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(40, 24), nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 24)).to(device)


def life(device, options, folder):
    data = [batch["input_ids"] % 40 for batch in tiny.batches(10)]  # on the host
    targets = ["1", "3"] + ["0"] * ("offset" not in options)

    def loss_fn(model, ids):
        return (model(ids.to(device)) - 1).square().mean()

    model = tiny.initialised(
        base(device), data, tiny.lora(target_modules=targets), loss_fn=loss_fn, **options
    )
    optimizer, schedule = loraga.create_optimizer(model, 4, lr=1e-3)
    tiny.train_with(model, data[:2], optimizer, schedule, loss_fn=loss_fn).save_pretrained(folder)
    resumed = loraga.resume(base(device), folder)
    again = loraga.create_optimizer(resumed, 4, lr=1e-3)
    on_the_host = second_device.tree_map_only(torch.Tensor, torch.Tensor.cpu, optimizer.state_dict())
    again[0].load_state_dict(on_the_host)
    again[1].load_state_dict(schedule.state_dict())
    tiny.train_with(resumed, data[2:4], *again, loss_fn=loss_fn)
    with torch.no_grad():
        return resumed.merge_and_unload()(data[0].to(device)).cpu()


def on_both_devices(folder):
    second_device.start()
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(2, device=second_device.DEVICE) + torch.ones(2)
    for options in CASES:
        oracle.assert_close(life(second_device.DEVICE, options, folder), life("cpu", options, folder), 1e-4)


def test_init_train_save_resume_and_merge(tmp_path):
    """In a new process: autograd counts the devices at its first backward pass."""
    program = f"from tests.test_second_device import *; on_both_devices(Path({str(tmp_path)!r}))"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[1])
