"""The ways to spread the tiny Llama over ranks. Each gives a fresh adapter, distributed."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaForCausalLM
from transformers.distributed import DistributedConfig

from tests import tiny


def fresh():
    return get_peft_model(tiny.llama(), tiny.lora())


def blocks(model):
    return model.get_base_model().model.layers


def shard(model, **options):
    for block in blocks(model):
        fully_shard(block, **options)
    return fully_shard(model, **options)


def parallelise(model, mesh):
    plan = {}
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        plan |= {f"{name}.{part}": ColwiseParallel() for part in ("base_layer", "lora_B.default")}
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        plan |= {f"{name}.{part}": RowwiseParallel() for part in ("base_layer", "lora_A.default")}
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)  # the factors that are not sharded must agree too
    for block in blocks(model):
        parallelize_module(block, mesh, plan)
    return model


def transformers_tp(folder):
    base = LlamaForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    torch.manual_seed(0)
    return get_peft_model(base, tiny.lora())


def two_by_two(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    return shard(parallelise(fresh(), mesh["tensor"]), mesh=mesh["data"])


@dataclass(frozen=True)
class Engine:
    build: object  # takes the base model's folder
    ranks: int = 2
    tensor_ranks: int = 1  # how many ranks in a row share their batches

    def share_of(self, data):
        return data[dist.get_rank() // self.tensor_ranks :: self.ranks // self.tensor_ranks]

    def steps_of(self, data):
        """The single-process batches that make the same training steps."""
        width = self.ranks // self.tensor_ranks
        groups = [data[first : first + width] for first in range(0, len(data), width)]
        return [{key: torch.cat([batch[key] for batch in group]) for key in data[0]} for group in groups]


ENGINES = {
    "ddp": Engine(lambda _: DistributedDataParallel(fresh())),
    "fsdp2": Engine(lambda _: shard(fresh())),
    "parallelize_module": Engine(
        lambda _: parallelise(fresh(), init_device_mesh("cpu", (2,))), tensor_ranks=2
    ),
    "transformers_tp": Engine(transformers_tp, tensor_ranks=2),
    "2x2": Engine(two_by_two, ranks=4, tensor_ranks=2),
}


def inner(model):
    return model.module if hasattr(model, "module") else model


def save(model, folder):
    inner(model).save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
