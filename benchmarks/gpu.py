"""The GPU tests, and then the time and memory benchmarks on a random bf16 model of Llama-2-7B's shape."""

import subprocess
import sys

import torch

WORKLOAD = "--model wide --device cuda --dtype bfloat16 --blocks 32 --vocabulary 32000 --tokens 512"
COMMANDS = [
    "pytest -q -m gpu",
    f"benchmarks.speed {WORKLOAD} --iters 64 --rounds 1 --against frozen lora",
    f"benchmarks.speed {WORKLOAD} --iters 8 --rounds 1 --against lora --recipe whitened",
    f"benchmarks.memory {WORKLOAD} --iters 2 --both --steps",
    # PEFT's own LoRA-GA holds every gradient whole, so it gets fewer blocks.
    f"benchmarks.speed {WORKLOAD} --blocks 4 --iters 4 --rounds 1 --against peft --steps 0",
    f"benchmarks.memory {WORKLOAD} --blocks 4 --iters 2 --peft",
]

if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA GPU. The speed benchmark holds three 7B models at once: 80 GiB.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failed = [
        command for command in COMMANDS if subprocess.run([sys.executable, "-m", *command.split()]).returncode
    ]
    raise SystemExit(f"These failed: {'; '.join(failed)}" if failed else 0)
