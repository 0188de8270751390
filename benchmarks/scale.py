"""One init of a randomly initialised Llama-2-7B in nf4: its peak memory beside the size of its gradient."""

import time

import bitsandbytes as bnb
import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import LlamaForCausalLM

import loraga
from benchmarks.meters import MIB, in_new_process, peak_above_now, resident
from benchmarks.workloads import PROJECTIONS, Workload, import_backends, llama_7b


def quantised_llama(workload: Workload) -> LlamaForCausalLM:
    """Built a layer at a time, since in full precision it would not fit. Layers of one shape hold the same
    random values, each in its own memory, because quantising is slow on a CPU."""
    dtype, made = getattr(torch, workload.dtype), {}
    with init_empty_weights():
        model = LlamaForCausalLM(llama_7b(workload.blocks, workload.vocabulary))
    for name, module in list(model.named_modules()):
        if name.rpartition(".")[2] in PROJECTIONS:
            if (shape := module.weight.shape) not in made:
                weight = 0.02 * torch.randn(shape, dtype=dtype, device=workload.device)
                made[shape] = bnb.functional.quantize_4bit(weight, quant_type="nf4")
            packed, state = made[shape]
            layer = bnb.nn.Linear4bit(*reversed(shape), False, dtype, quant_type="nf4", device="meta")
            statistics = {key: value.clone() for key, value in state.as_dict(packed=True).items()}
            layer.weight = bnb.nn.Params4bit.from_prequantized(
                packed.clone(), statistics, device=workload.device, module=layer
            )
            model.set_submodule(name, layer)
        elif hasattr(module, "weight"):
            weight = torch.ones(module.weight.shape, dtype=dtype, device=workload.device)
            module.weight = nn.Parameter(weight.normal_(std=0.02) if weight.ndim == 2 else weight)
    model.model.rotary_emb.to(workload.device)
    model.is_loaded_in_4bit, model.config.use_cache = True, False
    return model


def measure(workload: Workload) -> str:
    import_backends()
    model, batches = quantised_llama(workload), workload.batches()
    layers = [module for module in model.modules() if isinstance(module, bnb.nn.Linear4bit)]
    gradient = sum(4 * layer.in_features * layer.out_features for layer in layers) / MIB
    started, done = time.perf_counter(), []
    peak = peak_above_now(
        lambda: done.append(loraga.init(model, batches, len(batches), lora_config=workload.lora())),
        workload.device,
    )
    return (
        f"{loraga.report(done[0]).summary()}\n"
        f"{peak:.0f} MiB above the model; the process's peak is {resident('VmHWM'):.0f} MiB; "
        f"the full fp32 gradient would be {gradient:.0f} MiB; {time.perf_counter() - started:.0f} s"
    )


if __name__ == "__main__":
    parser = Workload.parser(__doc__)
    parser.set_defaults(model="wide", nf4=True, blocks=32, vocabulary=32000, iters=3, tokens=16)
    print(workload := Workload.of(parser.parse_args()))
    print(in_new_process(measure, workload))
