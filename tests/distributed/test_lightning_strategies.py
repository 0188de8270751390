"""Lightning's and Fabric's own ways to run several processes."""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from peft import get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import loraga
from tests import oracle, tiny
from tests.integrations.test_lightning import Module, fitted
from tests.ranks import run_ranks
from tests.trainers import ROWS

RECIPES = [{"recipe": "whitened"}, {"recipe": "lora-ga"}, {"recipe": "lora-ga", "offset": "weights"}]


class Leaving(Module):
    """The worker's outputs, for its parent to be compared with."""

    def state_dict(self, *args, **kwargs):
        """A common way to keep checkpoints small."""
        state = super().state_dict(*args, **kwargs)
        return {key: tensor.cpu() for key, tensor in state.items() if "lora_" in key}

    def on_train_end(self):
        if self.global_rank == 0:
            torch.save(tiny.logits(self.model), self.folder / "outputs.pt")


def fit_in_workers(options, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    module = Leaving()
    module.folder, module.loraga_options = folder, options | {"iters": 2}
    for _ in range(2):  # the second carries on from what the first has handed back
        model = fitted(module, DataLoader(ROWS, 2), strategy="ddp_fork", devices=2)
    model.save_pretrained(folder / "run")
    return tiny.logits(model), "loraga" in module.state_dict()


@pytest.mark.parametrize("options", RECIPES, ids=str)
def test_a_parent_that_started_its_own_workers_gets_the_whole_run_back(options, tmp_path):
    [(logits, has_the_record)] = run_ranks(1, fit_in_workers, options, tmp_path)
    assert (logits - tiny.logits(tiny.llama())).abs().max() > 1e-3 and not has_the_record
    oracle.assert_close(logits, torch.load(tmp_path / "outputs.pt"))
    oracle.assert_close(tiny.logits(oracle.stock_load(tiny.llama(), tmp_path / "run")), logits)
    resumed = loraga.resume(tiny.llama(), tmp_path / "run")
    assert loraga.report(resumed).batches_used == 4 and loraga.create_optimizer(resumed, 4)


def in_true_bf16(recipe):
    model = fitted(Module(recipe), DataLoader(ROWS, 1), devices=2, precision="bf16-true")
    return oracle.saved_tensors(model)


@pytest.mark.parametrize("recipe", ["whitened", "lora-ga"])
def test_true_bf16_under_ddp(recipe):
    oracle.assert_same_tensors(*run_ranks(2, in_true_bf16, recipe))


class Sharded(Module):
    def configure_model(self):
        for part in (*self.model.get_base_model().model.layers, self.model):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def whole_and_resumed(recipe, in_shards, folder):
    def run(checkpoint):
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=in_shards)
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        options = {"devices": 2, "strategy": strategy, "callbacks": [saver]}
        model = fitted(Sharded(recipe), DataLoader(ROWS, 1), checkpoint, **options)
        dist.barrier()
        return tiny.logits(model)

    return run(None), run(folder / "epoch=0.ckpt")


@pytest.mark.parametrize("in_shards", [True, False])
@pytest.mark.parametrize("recipe", ["whitened", "lora-ga"])
def test_a_sharded_run_resumes_from_either_kind_of_checkpoint(recipe, in_shards, tmp_path):
    assert torch.equal(*run_ranks(2, whole_and_resumed, recipe, in_shards, tmp_path)[0])


def test_fabric_s_mixed_precision_is_autocast_and_keeps_its_check(batches):
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    wrapped = loraga.init(fabric.setup_module(get_peft_model(tiny.llama(), tiny.lora())), batches, 4)
    with torch.autocast("cpu"):
        oracle.assert_same_tensors(wrapped.module, tiny.initialised(data=batches))
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        wrapped(**batches[0]).loss.backward()
