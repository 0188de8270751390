"""Peak resident memory of `loraga merge`, beside PEFT's merge_and_unload plus save, at two model sizes.

Each figure is the whole process's, with Python and its imports.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification

import loraga
from benchmarks.meters import MIB
from benchmarks.workloads import Workload

SAVED = {"projections only": None, "a saved head": ["lm_head"], "a classifier": ["score"]}
PROGRAMS = {
    "loraga": "import loraga; loraga.merge('base', 'run', 'loraga')",
    "peft": (
        "from peft import PeftModel; import transformers, json;"
        "Model = getattr(transformers, json.load(open('base/config.json'))['architectures'][0]);"
        "PeftModel.from_pretrained(Model.from_pretrained('base'), 'run')"
        ".merge_and_unload().save_pretrained('peft')"
    ),
}


def peak_of(program: str, folder: Path) -> float:
    report = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    done = subprocess.run(
        [sys.executable, "-c", program + report], cwd=folder, check=True, capture_output=True
    )
    return int(done.stdout.split()[-1]) / 1024


def compare(blocks: int, case: str, folder: Path) -> None:
    config = LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=8,
        num_hidden_layers=blocks,
        vocab_size=4096,
    )
    base = (LlamaForSequenceClassification if case == "a classifier" else LlamaForCausalLM)(config)
    sizes = [parameter.nbytes / MIB for parameter in base.parameters()]
    base.save_pretrained(folder / "base", max_shard_size="1GB")
    tokens = torch.randint(4096, (1, 32))
    lora = Workload().lora(modules_to_save=SAVED[case])
    model = loraga.init(
        base,
        [{"input_ids": tokens, "labels": tokens[:, 0] % 2 if case == "a classifier" else tokens}],
        1,
        lora_config=lora,
    )
    model.save_pretrained(folder / "run")
    peaks = ", ".join(f"{name} {peak_of(program, folder):.0f} MiB" for name, program in PROGRAMS.items())
    print(f"model {sum(sizes):.0f} MiB, {case}: bound {3 * max(sizes) + 100:.0f} MiB, {peaks}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, nargs="+", default=[4, 46])
    for blocks in parser.parse_args().blocks:
        for case in SAVED:
            with tempfile.TemporaryDirectory() as folder:
                compare(blocks, case, Path(folder))
