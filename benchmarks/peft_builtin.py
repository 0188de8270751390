"""How PEFT's own LoRA-GA and loraga behave on a plain save, and on a 4-bit model."""

import tempfile
from dataclasses import replace

import torch
from peft import PeftModel

from benchmarks.contenders import loraga_init, peft_init
from benchmarks.workloads import Workload

if __name__ == "__main__":
    print(workload := Workload.of(Workload.parser(__doc__).parse_args()))
    batches = workload.batches()
    for name, contender in (("peft", peft_init), ("loraga", loraga_init)):
        model = contender(workload.load(), batches, workload)()
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model.save_pretrained(folder)
            reloaded = PeftModel.from_pretrained(workload.load(), folder)
            live, loaded = (each(**batches[0]).loss for each in (model, reloaded))
        print(f"{name}: loss {live:.3f} live, {loaded:.3f} after save_pretrained and from_pretrained")
        try:
            contender(replace(workload, nf4=True).load(), batches[:1], workload)()
            print(f"{name}: initialises nf4")
        except ValueError as error:
            print(f"{name}: refuses nf4: {error}")
