"""A run's whole life on a simulated device, where a stray host tensor is an error."""

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import loraga
from tests import oracle, second_device, tiny
from tests.ranks import run_ranks

CASES = [
    {},
    {"direction": "random"},
    {"offload": True, "offset": "weights"},
    {"estimator": "exact", "offload": True, "scale": "weightS"},
    {"recipe": "whitened"},
    {"recipe": "whitened", "offload": True},
]


def base(device):
    torch.manual_seed(0)
    with torch.device("cpu"):
        return nn.Sequential(nn.Embedding(40, 24), nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 24)).to(device)


def life(device, data, options, folder):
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
    data = [batch["input_ids"] % 40 for batch in tiny.batches(10)]  # on the host
    for options in CASES:
        expected = life("cpu", data, options, folder)
        for default in ("cpu", second_device.DEVICE):
            with torch.device(default):
                oracle.assert_close(life(second_device.DEVICE, data, options, folder), expected, 1e-4)


def test_init_train_save_resume_and_merge(tmp_path):
    run_ranks(1, on_both_devices, tmp_path, fresh=True)


def sharded_life(device, policy, options, folder):
    data, mesh = [batch["input_ids"] % 40 for batch in tiny.batches(6)], init_device_mesh(device, (2,))
    data = data[dist.get_rank() :: 2]

    def loss_fn(model, ids):
        return (model(ids.to(device)) - 1).square().mean()

    def sharded():
        model = get_peft_model(base("cpu"), tiny.lora(target_modules=["1", "3"])).to(device)
        return fully_shard(model, mesh=mesh, offload_policy=policy)

    model = loraga.init(sharded(), data, len(data), loss_fn=loss_fn, **options)
    tiny.train_with(model, data, *loraga.create_optimizer(model, 12), loss_fn=loss_fn)
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    resumed = loraga.resume(sharded(), folder)
    tiny.train_with(resumed, data, *loraga.create_optimizer(resumed, 3), loss_fn=loss_fn)
    with torch.no_grad():
        return resumed(data[0].to(device)).cpu()


def sharded_on_both_devices(folder):
    second_device.start()
    for options in ({}, {"offset": "weights", "scale": "weightS"}, {"recipe": "whitened"}):
        expected = sharded_life("cpu", OffloadPolicy(), options, folder)
        for policy in (OffloadPolicy(), CPUOffloadPolicy(pin_memory=False)):
            oracle.assert_close(sharded_life(second_device.TYPE, policy, options, folder), expected, 1e-4)


def test_fsdp2_with_its_shards_on_the_device_or_on_the_host(tmp_path):
    run_ranks(2, sharded_on_both_devices, tmp_path, fresh=True)
