"""The time and memory benchmarks on a GPU, with a random bf16 model of Llama-2-7B's shape."""

from dataclasses import replace
from itertools import product

import torch

from benchmarks import memory, speed
from benchmarks.workloads import Workload

LLAMA = Workload(model="wide", device="cuda", dtype="bfloat16", blocks=32, vocabulary=32000, tokens=512)


def announced(workload: Workload, **changes: object) -> Workload:
    print(f"\n{', '.join(f'{name}={value}' for name, value in changes.items())}", flush=True)
    return replace(workload, **changes)


def measure_all(llama: Workload) -> None:
    short, long = {"tokens": llama.tokens}, {"tokens": 2 * llama.tokens}
    checkpointed = long | {"checkpointing": True}
    # The first init in a process also loads the GPU's kernels, so it is timed apart.
    speed.time_phases(announced(llama, recipe="whitened", iters=2))
    for rows in (short, long, checkpointed):
        speed.time_inits(announced(llama, recipe="whitened", iters=8, **rows), 1, ["lora"])
        rivals = ["frozen", "peft"] if rows is short else ["frozen"]
        speed.time_inits(announced(llama, recipe="lora-ga", iters=64, **rows), 1, rivals)
    for rows, recipe in product((short, long), ("whitened", "lora-ga")):
        speed.time_steps(announced(llama, recipe=recipe, **rows), 10)
    for rows in (checkpointed, short):
        lora_ga = announced(llama, iters=2, **rows)
        runs = [(name, lora_ga, 1) for name in ("lora", "loraga", "peft")]
        memory.compare(
            runs + [(name, replace(lora_ga, recipe="whitened"), 1) for name in ("loraga", "loraga steps")]
        )
    for recipe in ("lora-ga", "whitened"):
        speed.time_phases(announced(llama, recipe=recipe, iters=10, **long))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA GPU with 80 GiB: it holds three 7B models at once.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n{LLAMA}", flush=True)
    measure_all(LLAMA)
